// The one table of what a message's headers are called: as text in a frame or on an outside broker,
// in Lua, and in selectors.
#pragma once

#include "message/message.h"

// Every field is a header too, under its own number. These are the others.
typedef enum {
    HEADER_PERSISTENT = FIELD_COUNT,
    HEADER_PRIORITY,
    HEADER_EXPIRATION,
    HEADER_TTL,
    HEADER_DELAY,
    // These belong to the frame that carries a message.
    HEADER_RECEIPT,
    HEADER_CONTENT_LENGTH,
    HEADER_TRANSACTION,
    // The host gives the rest. A producer's header of such a name is a property.
    HEADER_MESSAGE_ID,
    HEADER_TIMESTAMP,
    HEADER_DELIVERY_TIME,
    HEADER_REDELIVERED,
    HEADER_DELIVERY_COUNT,
    HEADER_SUBSCRIPTION,
    HEADER_ACK,
    HEADER_COUNT,
    HEADER_NONE = -1,
} header_id;

// The fields before this one are those that a producer's header can set.
#define FIELD_FIRST_OF_HOST FIELD_ROUTE

// A name is empty where the header has none.
typedef struct {
    bytes text;
    char lua[16]; // an array, so that it can initialise a static table
    char selector[20];
    bool reserved; // a property of this name would steer a frame's reader, so it is never written
} header_name;

extern const header_name header_names[HEADER_COUNT];

#define HEADER_TEXT(id) (header_names[id].text)
#define HEADER_LUA(id) (header_names[id].lua)

// The field or header that a producer means by this name, or by another broker's name for it. It is
// HEADER_NONE for a property.
int header_find(bytes name);
// A header that steers a message on another broker. Here it is a property as well.
typedef struct {
    bytes text;
    int id;              // what it sets, or HEADER_NONE if nothing here does the same
    const char *instead; // then, what to tell its sender
} foreign_header;

// NULL for any other name.
const foreign_header *header_find_foreign(bytes name);
// The field or header that a selector means by this identifier, or HEADER_NONE.
int header_find_in_selector(bytes identifier);

// Steps through the headers that would send a message again: the producer's fields, the mode,
// priority and expiry, and then the properties, less any whose name is reserved or a field's.
// Set the first two members, and zero the rest.
typedef struct {
    const message *message;
    unsigned omitted; // a bit for each field to leave out
    bytes name, text; // they last until the next step
    int id;           // HEADER_NONE for a property
    // Private.
    int next;
    size_t property;
    char scratch[VALUE_TEXT_SIZE];
} header_cursor;

bool header_next(header_cursor *c);
