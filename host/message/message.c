#include "message/message.h"

#include "base/decimal.h"
#include "base/memory.h"

#include <math.h>

_Static_assert(sizeof(message) == 72 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "the stored format is this struct, little-endian");

#define LENGTH_SIZE sizeof(uint32_t)
#define VALUE_TYPE_MASK ((1U << MESSAGE_DECLARED_SHIFT) - 1)

typedef struct {
    uint8_t tag;
    bytes content, name;
} entry;

static bytes read_string(const message *m, size_t *cursor) {
    uint32_t length;
    memcpy(&length, m->data + *cursor, LENGTH_SIZE);
    bytes text = {m->data + *cursor + LENGTH_SIZE, length};
    *cursor += LENGTH_SIZE + length;
    return text;
}

static entry read_entry(const message *m, size_t *cursor) {
    entry e = {.tag = (uint8_t)m->data[(*cursor)++]};
    e.content = read_string(m, cursor);
    if (e.tag & MESSAGE_PROPERTY_TAG)
        e.name = read_string(m, cursor);
    return e;
}

static value entry_value(entry e) {
    value v = {.type = e.tag & VALUE_TYPE_MASK,
               .declared = (e.tag - MESSAGE_PROPERTY_TAG) >> MESSAGE_DECLARED_SHIFT};
    if (v.type == VALUE_TEXT || v.type == VALUE_STRING)
        v.text = e.content;
    else if (v.type == VALUE_BOOLEAN)
        v.boolean = e.content.ptr[0] != 0;
    else
        memcpy(&v.integer, e.content.ptr, sizeof v.integer);
    return v;
}

bytes message_field(const message *m, field id) {
    for (size_t cursor = 0; message_has(m, id) && cursor < m->fields_len;) {
        entry e = read_entry(m, &cursor);
        if (e.tag == id)
            return e.content;
    }
    return NO_BYTES;
}

value message_property(const message *m, bytes name) {
    for (size_t cursor = 0; cursor < m->fields_len;) {
        entry e = read_entry(m, &cursor);
        if (e.name.ptr && bytes_equal(e.name, name))
            return entry_value(e);
    }
    return (value){.type = VALUE_NULL};
}

bool message_next_property(const message *m, size_t *cursor, bytes *name, value *v) {
    while (*cursor < m->fields_len) {
        entry e = read_entry(m, cursor);
        if (e.name.ptr) {
            *name = e.name;
            *v = entry_value(e);
            return true;
        }
    }
    return false;
}

static char *write_hex(char *out, uint64_t number, int digits) {
    while (digits-- > 0)
        *out++ = "0123456789abcdef"[number >> (4 * digits) & 15];
    return out;
}

static bytes id_text(const char *prefix, message_id id, char out[MESSAGE_ID_SIZE]) {
    char *end = write_hex(stpcpy(out, prefix), id.process, 16);
    *end++ = '-';
    end = write_hex(end, id.serial, (67 - __builtin_clzll(id.serial | 1)) / 4);
    *end = '\0';
    return (bytes){out, (size_t)(end - out)};
}

bytes message_id_text(const message *m, char out[MESSAGE_ID_SIZE]) {
    return id_text("ID:", m->id, out);
}

bytes message_letter_id_text(const message *m, char out[MESSAGE_ID_SIZE]) {
    message_id id;
    bytes stored = message_field(m, FIELD_LETTER_ID);
    if (stored.len != sizeof id)
        return NO_BYTES;
    memcpy(&id, stored.ptr, sizeof id);
    return id_text("DL:", id, out);
}

static bool string_fits(const message *m, size_t *cursor, bytes *text) {
    if (m->fields_len - *cursor < LENGTH_SIZE)
        return false;
    *text = read_string(m, cursor);
    return *cursor <= m->fields_len;
}

static bool property_valid(uint8_t tag, bytes content) {
    unsigned type = tag & MESSAGE_PROPERTY_TAG ? tag & VALUE_TYPE_MASK : VALUE_NULL;
    if (type == VALUE_INTEGER || type == VALUE_DOUBLE)
        return content.len == sizeof(int64_t);
    return type == VALUE_TEXT || type == VALUE_STRING ||
           (type == VALUE_BOOLEAN && content.len == 1);
}

bool message_valid(const void *block, size_t size) {
    const message *m = block;
    if (size < sizeof *m || m->size > size || m->size % 8 != 0 || m->priority >= PRIORITY_COUNT ||
        m->body_type >= BODY_TYPE_COUNT || sizeof *m + m->fields_len + m->body_len > m->size)
        return false;
    unsigned present = 0;
    for (size_t cursor = 0; cursor < m->fields_len;) {
        uint8_t tag = (uint8_t)m->data[cursor++];
        bytes content, name;
        if (!string_fits(m, &cursor, &content))
            return false;
        if (tag < FIELD_COUNT)
            present |= 1U << tag;
        else if (!property_valid(tag, content) || !string_fits(m, &cursor, &name))
            return false;
    }
    return present == m->fields_present && message_has(m, FIELD_DESTINATION);
}

_Static_assert(VALUE_TEXT_SIZE >= DECIMAL_SIZE, "numbers are written into the scratch");

static bytes integer_text(int64_t integer, char *scratch) {
    bytes text =
        decimal_write_digits(integer < 0 ? 0 - (uint64_t)integer : (uint64_t)integer, scratch);
    if (integer >= 0)
        return text;
    scratch[text.ptr - scratch - 1] = '-';
    return (bytes){text.ptr - 1, text.len + 1};
}

bytes value_text(value v, char scratch[VALUE_TEXT_SIZE]) {
    switch (v.type) {
    case VALUE_NULL:
        return NO_BYTES;
    case VALUE_BOOLEAN:
        return v.boolean ? BYTES("true") : BYTES("false");
    case VALUE_INTEGER:
        return integer_text(v.integer, scratch);
    case VALUE_DOUBLE:
        if (isfinite(v.real))
            return decimal_write_double(v.real, scratch);
        return isnan(v.real) ? BYTES("NaN") : v.real > 0 ? BYTES("Infinity") : BYTES("-Infinity");
    default:
        return v.text;
    }
}

message *message_from_record(bytes record) {
    message *m = (message *)memory_text(record);
    if (m && message_valid(m, record.len))
        return m;
    free(m);
    return NULL;
}

void message_restamp(message *m, int64_t sent_ms, int64_t skew_ms) {
    if (m->expiration_ms) {
        m->expiration_ms += sent_ms - m->timestamp_ms;
        m->skew_ms = skew_ms;
    }
    m->timestamp_ms = m->delivery_time_ms = sent_ms;
}
