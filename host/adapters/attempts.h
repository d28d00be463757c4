// The attempts that messages had used up when they were handed back, so that the count goes on when
// they come again. It keeps the latest 32,768.
#pragma once

#include <xxhash.h>

typedef struct attempt_count attempt_count;

// Zero-initialise it.
typedef struct {
    attempt_count *by_key;
} attempts;

void attempts_put(attempts *a, XXH128_hash_t key, unsigned count);
// Forgets the message, and returns its count, or 0 if it is not known.
unsigned attempts_take(attempts *a, XXH128_hash_t key);
void attempts_free(attempts *a);
