// A message: one immutable block, laid out in memory as it is on disk. Release it with free().
//
//   | struct message | fields ... | body | padding to 8 bytes |
//   a field:    | field id u8 | value length u32 | value |
//   a property: | tag u8      | value length u32 | value | name length u32 | name |
//   its tag:    | 1 | declared_type, 4 bits | value_type, 3 bits |
//
// The layout and the numbers of these enums are the database's format: changing one takes a new
// FORMAT_VERSION and a step in store/upgrade.c.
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
    // The rest belong to the host, and no header can set them.
    FIELD_ROUTE,       // the queue that takes the message, where the destination does not say
    FIELD_ORIGIN,      // of a dead letter: the queue or subscription that a retry goes to
    FIELD_TTL,         // of a dead letter: the time to live that a retry gets, as an int64_t
    FIELD_SOURCE,      // of a message on loan from an outside broker: see broker/loan.h
    FIELD_IDENTITY,    // what that broker calls it
    FIELD_LETTER_ID,   // of a dead letter: a message_id that no other letter has
    FIELD_QUOTA,       // the name under which it counts against a bound on disk space
    FIELD_PRODUCER_ID, // the id that its producer gave it, spelt as JMSMessageID spells each type
    FIELD_PARENT_ID,   // the message_id of the message whose handler sent it
    FIELD_TRACE_ID,    // the message_id of the first in that chain
    FIELD_REPLAYED_TO, // of a message from history: the one listener that gets it
    FIELD_TIMER_KEY,   // of a timer's message: the key that can withdraw it
    FIELD_ENVELOPE,    // what its protocol sent that has no other place here, in that encoding
    FIELD_COUNT,
} field;

// The fields that say where one copy of a message is. The others stay with it wherever it goes.
#define FIELDS_OF_A_COPY                                                                           \
    (1U << FIELD_DESTINATION | 1U << FIELD_ROUTE | 1U << FIELD_ORIGIN | 1U << FIELD_TTL |          \
     1U << FIELD_SOURCE | 1U << FIELD_IDENTITY | 1U << FIELD_LETTER_ID | 1U << FIELD_TIMER_KEY)

typedef enum {
    BODY_UNSTATED, // its way in has only one kind of body
    BODY_TEXT,
    BODY_BYTES,
    BODY_MAP,
    BODY_STREAM,
    BODY_OBJECT, // serialised, and never deserialised here
    BODY_NONE,   // which is not the same as an empty one
    BODY_TYPE_COUNT,
} body_type;

typedef enum {
    VALUE_NULL, // no such property
    VALUE_TEXT, // arrived as header text: a string that selectors may read as a number or boolean
    VALUE_STRING,
    VALUE_INTEGER,
    VALUE_DOUBLE,
    VALUE_BOOLEAN,
} value_type;

// The exact type that a producer gave a property. The value is kept in the nearest value_type, for
// selectors and Lua, and this restores it for a consumer that can tell them apart.
typedef enum {
    DECLARED_NOTHING,
    DECLARED_INT8, // these are VALUE_INTEGER
    DECLARED_INT16,
    DECLARED_INT32,
    DECLARED_UINT8,
    DECLARED_UINT16,
    DECLARED_UINT32,
    DECLARED_UINT64,
    DECLARED_TIMESTAMP,
    DECLARED_FLOAT, // VALUE_DOUBLE
    DECLARED_CHAR,  // these are VALUE_STRING
    DECLARED_SYMBOL,
    DECLARED_UUID,
    DECLARED_BINARY,
    DECLARED_ENCODED, // any other type, in its protocol's encoding
} declared_type;

typedef struct {
    value_type type;
    declared_type declared;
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
    uint32_t fields_present; // a bit for each field
    message_id id;
    int64_t timestamp_ms;     // these three are on the wall clock
    int64_t expiration_ms;    // 0 for never
    int64_t delivery_time_ms; // the timestamp, unless the message is delayed
    int64_t skew_ms;          // the steady clock less the wall clock, if it expires or is delayed
    uint8_t priority;
    uint8_t persistent;
    uint8_t body_type;
    uint8_t padding[5];
    char data[];
} message;

#define MESSAGE_PROPERTY_TAG 0x80
#define MESSAGE_DECLARED_SHIFT 3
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
// The same for a dead letter's own id, "DL:...". It is absent for any other message.
bytes message_letter_id_text(const message *m, char out[MESSAGE_ID_SIZE]);
// Checks that `size` bytes, aligned to 8, start with a well-formed message.
bool message_valid(const void *block, size_t size);
// The caller's copy of a stored record, which need not be aligned; or NULL if it is malformed.
message *message_from_record(bytes record);
// Makes one that nobody has seen yet, and that has no delay, as if it had been sent at this time.
void message_restamp(message *m, int64_t sent_ms, int64_t skew_ms);
// The value as header text, which reads back as the same value. It may point into `scratch`.
bytes value_text(value v, char scratch[VALUE_TEXT_SIZE]);
