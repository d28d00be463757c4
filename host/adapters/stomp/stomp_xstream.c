#include "adapters/stomp/stomp_xstream.h"

#include "base/memory.h"

#include <ctype.h>
#include <stdint.h>

#define MOST_NESTING 64

// XStream writes elements and text, and nothing else of XML.
typedef struct {
    bytes rest;
    buffer *json;
} reader;

static bool take(reader *r, bytes expected) {
    if (!bytes_start_with(r->rest, expected))
        return false;
    r->rest = bytes_after(r->rest, expected.len);
    return true;
}

static void skip_space(reader *r) {
    while (take(r, BYTES(" ")) || take(r, BYTES("\n"))) {
    }
}

static bytes take_until(reader *r, const char *stops) {
    size_t length = 0;
    while (length < r->rest.len && (!r->rest.ptr[length] || !strchr(stops, r->rest.ptr[length])))
        length++;
    bytes taken = {r->rest.ptr, length};
    r->rest = bytes_after(r->rest, length);
    return taken;
}

// An attribute would be a reference or a class, so it fails.
static bool open_element(reader *r, bytes *name, bool *empty) {
    skip_space(r);
    if (!take(r, BYTES("<")))
        return false;
    *name = take_until(r, " />");
    *empty = take(r, BYTES("/"));
    return name->len && take(r, BYTES(">"));
}

static bool close_element(reader *r, bytes name) {
    return take(r, BYTES("</")) && take(r, name) && take(r, BYTES(">"));
}

static bool at_end_tag(reader *r) {
    skip_space(r);
    return bytes_start_with(r->rest, BYTES("</"));
}

// A reference holds one UTF-16 unit, as an escape in JSON does.
static bool copy_entity(reader *r) {
    static const char *const entities[][2] = {
        {"lt;", "<"}, {"gt;", ">"}, {"amp;", "&"}, {"quot;", "\\\""}, {"apos;", "'"}};
    for (size_t i = 0; i < COUNT_OF(entities); i++) {
        if (take(r, bytes_of(entities[i][0]))) {
            buffer_append(r->json, bytes_of(entities[i][1]));
            return true;
        }
    }
    bytes digits = take(r, BYTES("#x")) ? take_until(r, ";") : NO_BYTES;
    if (digits.len == 0 || digits.len > 4)
        return false;
    for (size_t i = 0; i < digits.len; i++)
        if (!isxdigit((unsigned char)digits.ptr[i]))
            return false;
    buffer_printf(r->json, "\\u%.*s%.*s", (int)(4 - digits.len), "000", BYTES_QUOTE(digits));
    return take(r, BYTES(";"));
}

// Some versions break base64 into lines.
static bool copy_text(reader *r, bool base64) {
    while (r->rest.len && r->rest.ptr[0] != '<') {
        char byte = r->rest.ptr[0];
        r->rest = bytes_after(r->rest, 1);
        if (byte == '&') {
            if (!copy_entity(r))
                return false;
        } else if ((unsigned char)byte >= ' ' && byte != '"' && byte != '\\') {
            buffer_put(r->json, byte);
        } else if (!base64) {
            buffer_printf(r->json, "\\u%04x", (unsigned)byte);
        }
    }
    return true;
}

// Java's numbers and booleans are JSON's, but for the ones that are no number.
static bool copy_literal(reader *r) {
    bytes text = take_until(r, "<");
    bool named = memchr(text.ptr, 'N', text.len) || memchr(text.ptr, 'I', text.len);
    buffer_printf(r->json, named ? "\"%.*s\"" : "%.*s", BYTES_QUOTE(text));
    return text.len > 0;
}

static bool is_one_of(bytes name, const char *names) {
    for (reader r = {.rest = bytes_of(names)}; r.rest.len; skip_space(&r))
        if (bytes_equal(take_until(&r, " "), name))
            return true;
    return false;
}

static bool copy_value(reader *r, int depth);

// NOLINTBEGIN(misc-no-recursion): MOST_NESTING bounds it
static bool copy_entry(reader *r, int depth) {
    if (!take(r, BYTES("<entry>")))
        return false;
    skip_space(r);
    if (!bytes_start_with(r->rest, BYTES("<string")) || !copy_value(r, depth))
        return false;
    buffer_put(r->json, ':');
    return copy_value(r, depth) && at_end_tag(r) && close_element(r, BYTES("entry"));
}

static bool copy_members(reader *r, bool (*copy)(reader *, int), int depth) {
    for (bool first = true; !at_end_tag(r); first = false) {
        if (!first)
            buffer_put(r->json, ',');
        if (!copy(r, depth + 1))
            return false;
    }
    return true;
}

static bool copy_value(reader *r, int depth) {
    bytes name;
    bool empty, copied;
    if (depth > MOST_NESTING || !open_element(r, &name, &empty))
        return false;
    bool map = is_one_of(name, "map linked-hash-map");
    if (map || is_one_of(name, "list")) {
        buffer_put(r->json, map ? '{' : '[');
        copied = empty || copy_members(r, map ? copy_entry : copy_value, depth);
        buffer_put(r->json, map ? '}' : ']');
    } else if (is_one_of(name, "string char byte-array")) {
        buffer_put(r->json, '"');
        copied = empty || copy_text(r, is_one_of(name, "byte-array"));
        buffer_put(r->json, '"');
    } else if (is_one_of(name, "null")) {
        buffer_append(r->json, name);
        copied = empty;
    } else {
        copied = is_one_of(name, "boolean byte short int long float double") && !empty &&
                 copy_literal(r);
    }
    return copied && (empty || close_element(r, name));
}
// NOLINTEND(misc-no-recursion)

bool xstream_map_to_json(bytes xml, buffer *json) {
    reader r = {xml, json};
    json->len = 0;
    return copy_value(&r, 0) && json->ptr[0] == '{' && r.rest.len == 0;
}

// The ten bits of a surrogate whose second byte starts with `half`, or -1.
static int surrogate_bits(bytes text, size_t at, unsigned half) {
    const unsigned char *p = (const unsigned char *)text.ptr + at;
    bool found = at + 3 <= text.len && p[0] == 0xED && (p[1] & 0xF0U) == half && p[2] >> 6 == 2;
    return found ? (p[1] & 0x0F) << 6 | (p[2] & 0x3F) : -1;
}

bool java_text_to_utf8(bytes text, buffer *utf8) {
    if (!text.len || (!memchr(text.ptr, 0xED, text.len) && !memchr(text.ptr, 0xC0, text.len)))
        return false;
    utf8->len = 0;
    for (size_t i = 0; i < text.len; i++) {
        int high = surrogate_bits(text, i, 0xA0);
        int low = high < 0 ? -1 : surrogate_bits(text, i + 3, 0xB0);
        if (low >= 0) {
            uint32_t point = 0x10000 + ((uint32_t)high << 10 | (uint32_t)low);
            buffer_put(utf8, (char)(0xF0 | point >> 18));
            for (int shift = 12; shift >= 0; shift -= 6)
                buffer_put(utf8, (char)(0x80 | (point >> shift & 0x3F)));
            i += 5;
        } else if (bytes_start_with(bytes_after(text, i), BYTES("\xC0\x80"))) {
            buffer_put(utf8, '\0');
            i++;
        } else {
            buffer_put(utf8, text.ptr[i]);
        }
    }
    return utf8->len != text.len;
}
