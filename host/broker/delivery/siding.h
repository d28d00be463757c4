// A siding remembers the places of messages that a cursor has set aside, in a line for each value
// of a property. The messages stay where they are, and nothing is written.
#pragma once

#include "message/message.h"

typedef struct siding siding;

// Its keys are those of key_reader.h.
siding *siding_new(const char *name, uint64_t seed);
// Accepts NULL.
void siding_free(siding *s);
int64_t siding_key(const siding *s, const message *m);

// A place is in a line at most once.
void siding_add(siding *s, int64_t key, int64_t place);
void siding_remove(siding *s, int64_t key, int64_t place);
// The lowest place in the key's line, or -1.
int64_t siding_first(const siding *s, int64_t key);
// Of all the lines.
size_t siding_count(const siding *s);
// Whether it takes as much memory as it may.
bool siding_is_full(const siding *s);
void siding_tidy(siding *s);
