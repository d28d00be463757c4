#include "pool/call/shared_text.h"

#include "base/hash_table.h"
#include "base/lock.h"
#include "base/memory.h"

typedef struct {
    UT_hash_handle hh;
    size_t holders;
    char text[];
} entry;

static ranked_lock mutex = RANKED_LOCK(LOCK_LEAF); // protects `entries` and their `holders`
static entry *entries;

char *shared_text_take(bytes text) {
    entry *e;
    lock_take(&mutex);
    HASH_FIND(hh, entries, text.ptr, text.len, e);
    if (!e) {
        e = memory_zeroed(sizeof *e + text.len + 1);
        memcpy(e->text, text.ptr, text.len);
        HASH_ADD_KEYPTR(hh, entries, e->text, text.len, e);
    }
    e->holders++;
    lock_drop(&mutex);
    return e->text;
}

void shared_text_drop(char *copy) {
    entry *e = CONTAINER_OF(copy, entry, text);
    lock_take(&mutex);
    if (--e->holders == 0) {
        HASH_DEL(entries, e);
        free(e);
    }
    lock_drop(&mutex);
}
