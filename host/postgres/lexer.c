#include "postgres/lexer.h"

static bool is_digit(char byte) {
    return byte >= '0' && byte <= '9';
}

static char lower(char byte) {
    return byte >= 'A' && byte <= 'Z' ? (char)(byte - 'A' + 'a') : byte;
}

bool sql_is_name_byte(char byte) {
    return (lower(byte) >= 'a' && lower(byte) <= 'z') || is_digit(byte) || byte == '_' ||
           byte & 0x80;
}

static bool has_at(bytes text, size_t at, bytes wanted) {
    return at <= text.len && bytes_start_with(bytes_after(text, at), wanted);
}

// These take the place where something starts, and return where it ends.

static size_t past_block_comment(bytes text, size_t at) {
    size_t depth = 0;
    do {
        bool opens = has_at(text, at, BYTES("/*")), closes = has_at(text, at, BYTES("*/"));
        depth = depth + opens - closes;
        at += opens || closes ? 2 : 1;
    } while (depth && at < text.len);
    return at;
}

static size_t past_space(bytes text, size_t at) {
    while (at < text.len) {
        if (has_at(text, at, BYTES("--"))) {
            while (at < text.len && text.ptr[at] != '\n' && text.ptr[at] != '\r')
                at++;
        } else if (has_at(text, at, BYTES("/*"))) {
            at = past_block_comment(text, at);
        } else if (text.ptr[at] == ' ' || (text.ptr[at] >= '\t' && text.ptr[at] <= '\r')) {
            at++;
        } else {
            break;
        }
    }
    return at;
}

static size_t past_quotes(bytes text, size_t at, bool escapes) {
    bytes quote = {text.ptr + at, 1};
    for (at++; at < text.len; at++) {
        if (escapes && text.ptr[at] == '\\') {
            at++;
        } else if (text.ptr[at] == *quote.ptr) {
            // A doubled quote goes on, and so does a string on the next line, with its escapes.
            size_t next = escapes ? past_space(text, at + 1) : at + 1;
            if (!has_at(text, next, quote))
                return at + 1;
            at = next;
        }
    }
    return text.len;
}

static size_t past_name(bytes text, size_t at, bool with_dollars) {
    while (at < text.len &&
           (sql_is_name_byte(text.ptr[at]) || (with_dollars && text.ptr[at] == '$')))
        at++;
    return at;
}

// The text starts with a dollar. Returns 0 if that opens no string.
static size_t past_dollar_quotes(bytes text) {
    size_t tag = past_name(text, 1, false) + 1;
    if (!has_at(text, tag - 1, BYTES("$")) || is_digit(text.ptr[1]))
        return 0;
    const char *end = memmem(text.ptr + tag, text.len - tag, text.ptr, tag);
    return end ? (size_t)(end - text.ptr) + tag : text.len;
}

static sql_token first_token(bytes text) {
    char first = text.ptr[0];
    if (first == '"')
        return (sql_token){SQL_QUOTED_NAME, {text.ptr, past_quotes(text, 0, false)}};
    if (first == '\'')
        return (sql_token){SQL_STRING, {text.ptr, past_quotes(text, 0, false)}};
    if (lower(first) == 'e' && has_at(text, 1, BYTES("'")))
        return (sql_token){SQL_STRING, {text.ptr, past_quotes(text, 1, true)}};
    size_t length = first == '$' ? past_dollar_quotes(text) : 0;
    if (length)
        return (sql_token){SQL_STRING, {text.ptr, length}};
    while (length < text.len && is_digit(text.ptr[length]))
        length++;
    if (length)
        return (sql_token){SQL_NUMBER, {text.ptr, length}};
    if (sql_is_name_byte(first))
        return (sql_token){SQL_WORD, {text.ptr, past_name(text, 0, true)}};
    bool doubled = has_at(text, 0, BYTES("::")) || has_at(text, 0, BYTES("??"));
    return (sql_token){SQL_SIGN, {text.ptr, doubled ? 2 : 1}};
}

sql_token sql_next(bytes *rest) {
    *rest = bytes_after(*rest, past_space(*rest, 0));
    sql_token token = rest->len ? first_token(*rest) : (sql_token){SQL_END, *rest};
    *rest = bytes_after(*rest, token.text.len);
    return token;
}

static bool is_among(bytes text, const char *choices) {
    for (size_t length; *choices; choices += length + (choices[length] == ' ')) {
        length = strcspn(choices, " ");
        size_t same = 0;
        while (length == text.len && same < length && lower(text.ptr[same]) == choices[same])
            same++;
        if (same == length)
            return true;
    }
    return false;
}

bool sql_is(sql_token token, const char *choices) {
    return (token.kind == SQL_WORD || token.kind == SQL_SIGN) && is_among(token.text, choices);
}

bool sql_names(sql_token token, const char *choices) {
    if (token.kind == SQL_QUOTED_NAME && token.text.len > 2)
        return is_among((bytes){token.text.ptr + 1, token.text.len - 2}, choices);
    return token.kind == SQL_WORD && is_among(token.text, choices);
}
