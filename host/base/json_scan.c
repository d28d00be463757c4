#include "base/json_scan.h"

#include "base/limit.h"
#include "base/utf8.h"

#include <ctype.h>
#include <pthread.h>
#include <stdio.h>
#include <yajl/yajl_parse.h>

// yajl keeps its largest buffer, so it is not used again after a longer text.
#define REUSE_MAX_BYTES ((size_t)64 << 10)
#define BLOCK JSON_SCAN_PADDING

// Making a yajl handle costs as much as a short text does, and it has no reset. So each thread
// feeds one handle a stream of values, and drops it after an error.
typedef struct {
    yajl_handle yajl;
    char *text;
    size_t text_len, value_end;
    json_token *first, *next;
    size_t depth, nesting;
    uint32_t innermost; // the open container, whose `offset` links to the one around it
    char error[96];
} reader;

static _Thread_local reader thread_reader;
static pthread_key_t thread_handle; // only so that the handle is freed with its thread
static pthread_once_t thread_handle_once = PTHREAD_ONCE_INIT;

// A callback returns 0 to stop: at a second value, or past the nesting limit.
static int add(reader *r, uint32_t kind, size_t offset, size_t length) {
    if (r->depth > 0)
        r->first[r->innermost].length++;
    else if (r->next != r->first)
        return 0;
    else if (kind < JSON_ARRAY)
        r->value_end = yajl_get_bytes_consumed(r->yajl);
    *r->next++ = (json_token){(uint32_t)offset, kind, (uint32_t)length};
    return 1;
}

static int on_null(void *r) {
    return add(r, JSON_NULL, 0, 0);
}

static int on_boolean(void *r, int truth) {
    return add(r, truth ? JSON_TRUE : JSON_FALSE, 0, 0);
}

static int add_text(reader *r, uint32_t kind, const void *start, size_t length) {
    size_t offset = (uintptr_t)start - (uintptr_t)r->text;
    if (offset > r->text_len) {
        // It is in yajl's own buffer. Unescaping never lengthens it, so it fits where it came from.
        offset = yajl_get_bytes_consumed(r->yajl) - length;
        memcpy(r->text + offset, start, length);
    }
    return add(r, kind, offset, length);
}

static int on_number(void *r, const char *start, size_t length) {
    return add_text(r, JSON_NUMBER, start, length);
}

static int on_string(void *r, const unsigned char *start, size_t length) {
    return add_text(r, JSON_STRING, start, length);
}

static int open_container(reader *r, uint32_t kind) {
    if (r->depth == r->nesting || !add(r, kind, r->innermost, 0))
        return 0;
    r->depth++;
    r->innermost = (uint32_t)(r->next - 1 - r->first);
    return 1;
}

static int on_object(void *r) {
    return open_container(r, JSON_OBJECT);
}

static int on_array(void *r) {
    return open_container(r, JSON_ARRAY);
}

static int on_close(void *context) {
    reader *r = context;
    json_token *container = &r->first[r->innermost];
    if (container->kind == JSON_OBJECT)
        container->length /= 2; // names were counted too
    r->innermost = container->offset;
    if (--r->depth == 0)
        r->value_end = yajl_get_bytes_consumed(r->yajl);
    return 1;
}

static void free_handle(void *yajl) {
    yajl_free(yajl);
}

static void create_key(void) {
    pthread_key_create(&thread_handle, free_handle);
}

static void open_handle(reader *r) {
    static const yajl_callbacks callbacks = {
        .yajl_null = on_null,
        .yajl_boolean = on_boolean,
        .yajl_number = on_number,
        .yajl_string = on_string,
        .yajl_map_key = on_string,
        .yajl_start_map = on_object,
        .yajl_start_array = on_array,
        .yajl_end_map = on_close,
        .yajl_end_array = on_close,
    };
    r->yajl = yajl_alloc(&callbacks, NULL, r);
    yajl_config(r->yajl, yajl_allow_multiple_values, 1);
    yajl_config(r->yajl, yajl_dont_validate_strings, 1);
    pthread_once(&thread_handle_once, create_key);
    pthread_setspecific(thread_handle, r->yajl);
}

static void close_handle(reader *r) {
    pthread_setspecific(thread_handle, NULL);
    yajl_free(r->yajl);
    r->yajl = NULL;
}

static bool fail(json_scan *scan, const char *error, size_t offset) {
    scan->error = error;
    scan->error_offset = offset;
    return false;
}

static inline bool is_stray_control(unsigned char byte) {
    return (byte < ' ') & (byte != '\t') & (byte != '\n') & (byte != '\r');
}

// A fixed length and no branches, so that the compiler vectorises it.
static bool block_needs_check(const char *block) {
    unsigned char any = 0;
    for (size_t i = 0; i < BLOCK; i++)
        any |= ((signed char)block[i] < ' ') | (block[i] == '\\');
    return any;
}

static bool is_surrogate_escape(const char *p, const char *second_digits) {
    return p[0] == '\\' && p[1] == 'u' && (p[2] == 'd' || p[2] == 'D') && p[3] &&
           strchr(second_digits, p[3]) && isxdigit((unsigned char)p[4]) &&
           isxdigit((unsigned char)p[5]);
}

// Returns how far to step over an escape. JavaScript leaves half of a surrogate pair where it cuts
// a string, which becomes U+FFFD here: yajl would join it to whatever follows.
static size_t mend_escape(char *p) {
    bool first_half = is_surrogate_escape(p, "89abAB");
    if (first_half && is_surrogate_escape(p + 6, "cdefCDEF"))
        return 12;
    if (first_half || is_surrogate_escape(p, "cdefCDEF"))
        memcpy(p + 2, (char[]){'F', 'F', 'F', 'D'}, 4);
    return p[1] == '\\' ? 2 : 1;
}

// Refuses what yajl would let through: malformed UTF-8, and form feeds as white space.
static bool check_characters(json_scan *scan, size_t length) {
    char *text = scan->text;
    for (size_t at = 0, block_end = 0, step; at < length; at += step) {
        if (at >= block_end) {
            block_end = at + (step = BLOCK);
            if (!block_needs_check(text + at))
                continue;
        }
        step = utf8_length((bytes){text + at, length - at});
        if (step == 0)
            return fail(scan, "the text is not UTF-8", at);
        if (is_stray_control(text[at]))
            return fail(scan, "unexpected control character", at);
        if (text[at] == '\\')
            step = mend_escape(text + at);
    }
    return true;
}

// yajl words it as "lexical error: invalid char in json text.\n".
static bool fail_as_yajl(json_scan *scan, reader *r, size_t offset) {
    unsigned char *words = yajl_get_error(r->yajl, 0, NULL, 0);
    const char *cause = strchr((char *)words, ':');
    cause = cause ? cause + 2 : (char *)words;
    int length = (int)strcspn(cause, "\n");
    length -= length > 0 && cause[length - 1] == '.';
    snprintf(r->error, sizeof r->error, "%.*s", length, cause);
    yajl_free_error(r->yajl, words);
    return fail(scan, r->error, offset);
}

static bool parse(json_scan *scan, reader *r, bytes source) {
    // One space of the padding ends a number that ends the text.
    yajl_status status = yajl_parse(r->yajl, (unsigned char *)scan->text, source.len + 1);
    if (r->value_end) {
        size_t at = r->value_end;
        while (at < source.len && (unsigned char)source.ptr[at] <= ' ')
            at++;
        return at >= source.len || fail(scan, "more text follows the value", at);
    }
    size_t consumed = yajl_get_bytes_consumed(r->yajl), last = consumed ? consumed - 1 : 0;
    if (status == yajl_status_client_canceled)
        return fail(scan, NULL, last);
    if (status == yajl_status_ok || last >= source.len)
        return fail(scan, "the text ends too soon", source.len);
    return fail_as_yajl(scan, r, last);
}

bool json_scan_text(json_scan *scan, bytes source) {
    memcpy(scan->text, source.ptr, source.len);
    memset(scan->text + source.len, ' ', JSON_SCAN_PADDING);
    if (!check_characters(scan, source.len))
        return false;
    reader *r = &thread_reader;
    if (!r->yajl)
        open_handle(r);
    r->text = scan->text;
    r->text_len = source.len;
    r->first = r->next = scan->tokens;
    r->nesting = scan->nesting;
    r->value_end = r->depth = 0;
    bool parsed = parse(scan, r, source);
    scan->token_count = (size_t)(r->next - r->first);
    if (!parsed || source.len > REUSE_MAX_BYTES)
        close_handle(r);
    return parsed;
}

static void pack(const json_scan *scan, size_t text_len, buffer *out) {
    size_t token_bytes = scan->token_count * sizeof(json_token);
    // At least one space of the padding comes along, to end a number that ends the text.
    size_t text_bytes = (text_len / _Alignof(json_packed) + 1) * _Alignof(json_packed);
    json_packed *packed = (void *)buffer_extend(out, sizeof *packed + token_bytes + text_bytes);
    packed->token_count = (uint32_t)scan->token_count;
    memcpy(packed->tokens, scan->tokens, token_bytes);
    memcpy(packed->tokens + packed->token_count, scan->text, text_bytes);
}

void json_scan_ahead(bytes source, buffer *scratch, buffer *out) {
    scratch->len = 0;
    void *room = buffer_extend(scratch, json_scan_room(source.len, limits.nesting));
    json_scan scan = json_scan_in(room, source.len, limits.nesting);
    if (json_scan_text(&scan, source))
        pack(&scan, source.len, out);
}
