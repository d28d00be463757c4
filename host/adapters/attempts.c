#include "adapters/attempts.h"

#include "base/memory.h"

#include <uthash.h>

#define MOST_KEPT 32768

struct attempt_count {
    UT_hash_handle hh;
    XXH128_hash_t key;
    unsigned count;
};

void attempts_put(attempts *a, XXH128_hash_t key, unsigned count) {
    attempts_take(a, key);
    if (HASH_COUNT(a->by_key) == MOST_KEPT)
        attempts_take(a, a->by_key->key);
    attempt_count *entry = NEW(attempt_count);
    entry->key = key;
    entry->count = count;
    HASH_ADD(hh, a->by_key, key, sizeof key, entry);
}

unsigned attempts_take(attempts *a, XXH128_hash_t key) {
    attempt_count *entry;
    HASH_FIND(hh, a->by_key, &key, sizeof key, entry);
    if (!entry)
        return 0;
    unsigned count = entry->count;
    HASH_DELETE(hh, a->by_key, entry);
    free(entry);
    return count;
}

void attempts_free(attempts *a) {
    while (a->by_key)
        attempts_take(a, a->by_key->key);
}
