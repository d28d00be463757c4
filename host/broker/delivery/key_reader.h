// Tells messages apart by the value of one property.
#pragma once

#include "message/message.h"

typedef struct {
    char *name; // free it
    size_t name_length;
    int field; // HEADER_NONE for a property
    uint64_t seed;
} key_reader;

// The name is a property's, or that of a header that is text, such as JMSXGroupID.
key_reader key_reader_of(const char *name, uint64_t seed);
// A hash of the message's value, which is even and not 0. Those with no value share one.
int64_t key_reader_read(const key_reader *r, const message *m);
