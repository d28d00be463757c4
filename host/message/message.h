// A message: one immutable block, laid out in memory as it is on disk. Release it with free().
//
//   | struct message | fields ... | body | padding to 8 bytes |
//   a field:    | field id u8           | value length u32 | value |
//   a property: | 0x80 + value_type  u8 | value length u32 | value | name length u32 | name |
#pragma once

#include "base/bytes.h"

#include <stdint.h>

typedef enum {
    FIELD_DESTINATION, // canonical; see destination.h
    FIELD_CONTENT_TYPE,
    FIELD_CORRELATION_ID,
    FIELD_REPLY_TO,
    FIELD_TYPE,
    FIELD_GROUP_ID,
    FIELD_DEDUP_ID,
    // The rest belong to the host, and no producer can set them.
    FIELD_ROUTE,    // the queue that takes the message, where the destination does not say
    FIELD_ORIGIN,   // of a dead letter: the queue or subscription that a retry goes to
    FIELD_TTL,      // of a dead letter: the time to live that a retry gets, as an int64_t
    FIELD_SOURCE,   // of a message on loan from an outside broker: see feed.h
    FIELD_IDENTITY, // what that broker calls it
    FIELD_COUNT,
} field;

typedef enum {
    VALUE_NULL, // no such property
    VALUE_TEXT, // arrived as header text: a string that selectors may read as a number or boolean
    VALUE_STRING,
    VALUE_INTEGER,
    VALUE_DOUBLE,
    VALUE_BOOLEAN,
} value_type;

typedef struct {
    value_type type;
    union {
        bytes text; // VALUE_TEXT and VALUE_STRING
        int64_t integer;
        double real;
        bool boolean;
    };
} value;

#define PRIORITY_COUNT 10
#define PRIORITY_DEFAULT 4

typedef struct {
    uint64_t process; // random, drawn by the process that made the message
    uint64_t serial;
} message_id;

typedef struct {
    uint32_t size; // of the whole block, padding included
    uint32_t fields_len;
    uint32_t body_len;
    uint16_t fields_present; // a bit for each field
    uint8_t priority;
    uint8_t persistent;
    message_id id;
    int64_t timestamp_ms;     // these three are on the wall clock
    int64_t expiration_ms;    // 0 for never
    int64_t delivery_time_ms; // the timestamp, unless the message is delayed
    int64_t skew_ms;          // the steady clock less the wall clock, if it expires or is delayed
    char data[];
} message;

#define MESSAGE_PROPERTY_TAG 0x80
#define MESSAGE_ID_SIZE 37
#define VALUE_TEXT_SIZE 32

static inline bytes message_body(const message *m) {
    return (bytes){m->data + m->fields_len, m->body_len};
}

static inline bool message_has(const message *m, field id) {
    return m->fields_present >> id & 1;
}

// The field's value, absent if the message has none.
bytes message_field(const message *m, field id);
// Where a name is repeated, the first value counts.
value message_property(const message *m, bytes name);
// Steps through the properties in order, repeats included. Start with `*cursor` at 0.
bool message_next_property(const message *m, size_t *cursor, bytes *name, value *v);
// Writes "ID:..." into `out`, NUL-terminated.
bytes message_id_text(const message *m, char out[MESSAGE_ID_SIZE]);
// Checks that `size` bytes, aligned to 8, start with a well-formed message.
bool message_valid(const void *block, size_t size);
// The value as header text, which reads back as the same value. It may point into `scratch`.
bytes value_text(value v, char scratch[VALUE_TEXT_SIZE]);
