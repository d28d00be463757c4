#include "selector/like.h"

// In a compiled pattern the wildcards are bytes that UTF-8 never uses.
#define ANY_ONE '\xFE'
#define ANY_RUN '\xFF'

bytes like_compile(char *pattern, size_t length, bytes escape) {
    size_t written = 0;
    for (bytes rest = {pattern, length}; rest.len;) {
        size_t literal = 0;
        if (escape.ptr && bytes_start_with(rest, escape)) {
            bytes next = bytes_after(rest, escape.len);
            if (bytes_start_with(next, escape))
                literal = escape.len;
            else
                literal = bytes_start_with(next, BYTES("%")) || bytes_start_with(next, BYTES("_"));
            rest = literal ? next : rest;
        }
        if (literal) {
            memmove(pattern + written, rest.ptr, literal);
        } else {
            literal = 1;
            pattern[written] = *rest.ptr == '%' ? ANY_RUN : *rest.ptr == '_' ? ANY_ONE : *rest.ptr;
        }
        written += literal;
        rest = bytes_after(rest, literal);
    }
    return (bytes){pattern, written};
}

static bool is_continuation(char byte) {
    return (byte & 0xC0) == 0x80;
}

// These three take a piece with no ANY_RUN, and on a match remove it from the text.
static bool take_prefix(bytes piece, bytes *text) {
    size_t at = 0;
    for (size_t i = 0; i < piece.len; i++) {
        if (at == text->len || (piece.ptr[i] != ANY_ONE && piece.ptr[i] != text->ptr[at]))
            return false;
        at++;
        while (piece.ptr[i] == ANY_ONE && at < text->len && is_continuation(text->ptr[at]))
            at++;
    }
    *text = bytes_after(*text, at);
    return true;
}

static bool take_suffix(bytes piece, bytes *text) {
    for (size_t i = piece.len; i-- > 0;) {
        if (text->len == 0)
            return false;
        text->len--;
        if (piece.ptr[i] != ANY_ONE && piece.ptr[i] != text->ptr[text->len])
            return false;
        while (piece.ptr[i] == ANY_ONE && text->len && is_continuation(text->ptr[text->len]))
            text->len--;
    }
    return true;
}

// The earliest match leaves the most for later pieces, so no other need ever be tried.
static bool take_through(bytes piece, bytes *text) {
    size_t skipped = 0;
    while (skipped < piece.len && piece.ptr[skipped] == ANY_ONE)
        skipped++;
    if (!take_prefix((bytes){piece.ptr, skipped}, text))
        return false;
    piece = bytes_after(piece, skipped);
    const char *wildcard = memchr(piece.ptr, ANY_ONE, piece.len);
    size_t literal = wildcard ? (size_t)(wildcard - piece.ptr) : piece.len;
    for (const char *found; text->len >= piece.len; *text = bytes_after(*text, 1)) {
        if (!(found = memmem(text->ptr, text->len, piece.ptr, literal)))
            break;
        *text = bytes_after(*text, found - text->ptr);
        if (take_prefix(piece, text))
            return true;
    }
    return false;
}

bool like_matches(bytes compiled, bytes text) {
    const char *end = compiled.ptr + compiled.len;
    const char *run = memchr(compiled.ptr, ANY_RUN, compiled.len);
    if (!run)
        return take_prefix(compiled, &text) && text.len == 0;
    if (!take_prefix((bytes){compiled.ptr, run - compiled.ptr}, &text))
        return false;
    for (const char *next; (next = memchr(run + 1, ANY_RUN, end - run - 1)); run = next)
        if (!take_through((bytes){run + 1, next - run - 1}, &text))
            return false;
    return take_suffix((bytes){run + 1, end - run - 1}, &text);
}
