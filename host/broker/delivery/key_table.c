#include "broker/delivery/key_table.h"

#include "base/memory.h"

#define SHARD_COUNT 256
#define SPARE_SLOTS 16
#define TIDIED_SLOTS 16384

// Open addressing. It is rebuilt two thirds full when it is five sixths full.
typedef struct {
    char *slots;
    uint32_t capacity, count;
} shard;

struct key_table {
    size_t entry_size;
    key_visitor *in_use;
    void *user;
    unsigned last_tidied;
    shard shards[SHARD_COUNT];
};

key_table *key_table_new(size_t entry_size, key_visitor *in_use, void *user) {
    key_table *t = NEW(key_table);
    t->entry_size = entry_size;
    t->in_use = in_use;
    t->user = user;
    return t;
}

void key_table_free(key_table *t) {
    for (size_t i = 0; t && i < SHARD_COUNT; i++)
        free(t->shards[i].slots);
    free(t);
}

static size_t shard_of(int64_t key) {
    return ((uint64_t)key >> 8) % SHARD_COUNT;
}

static int64_t *slot_at(const key_table *t, const shard *s, size_t index) {
    return (int64_t *)(s->slots + index * t->entry_size);
}

// The key's entry, or the empty slot where it belongs.
static int64_t *probe(const key_table *t, const shard *s, int64_t key) {
    for (size_t index = ((uint64_t)key >> 32) * s->capacity >> 32;;) {
        int64_t *slot = slot_at(t, s, index);
        if (*slot == key || !*slot)
            return slot;
        index = index + 1 < s->capacity ? index + 1 : 0;
    }
}

static void rebuild(key_table *t, shard *s) {
    shard old = *s;
    s->count = 0;
    for (size_t i = 0; i < old.capacity; i++) {
        int64_t *entry = slot_at(t, &old, i);
        if (*entry && t->in_use(entry, t->user))
            s->count++;
        else
            *entry = 0;
    }
    s->capacity = s->count + s->count / 2 + SPARE_SLOTS;
    s->slots = memory_zeroed(s->capacity * t->entry_size);
    for (size_t i = 0; i < old.capacity; i++) {
        const int64_t *entry = slot_at(t, &old, i);
        if (*entry)
            memcpy(probe(t, s, *entry), entry, t->entry_size);
    }
    free(old.slots);
}

void *key_table_find(const key_table *t, int64_t key) {
    const shard *s = &t->shards[shard_of(key)];
    int64_t *entry = s->count ? probe(t, s, key) : NULL;
    return entry && *entry ? entry : NULL;
}

void *key_table_ensure(key_table *t, int64_t key) {
    shard *s = &t->shards[shard_of(key)];
    if (s->count >= s->capacity - s->capacity / 6)
        rebuild(t, s);
    int64_t *entry = probe(t, s, key);
    s->count += !*entry;
    *entry = key;
    return entry;
}

void key_table_each(const key_table *t, key_visitor *visit, void *user) {
    for (const shard *s = t->shards; s < t->shards + SHARD_COUNT; s++)
        for (size_t i = 0; i < s->capacity; i++)
            if (*slot_at(t, s, i) && !visit(slot_at(t, s, i), user))
                return;
}

void key_table_tidy(key_table *t) {
    for (size_t shards = 0, slots = 0; shards < SHARD_COUNT && slots < TIDIED_SLOTS; shards++) {
        shard *s = &t->shards[++t->last_tidied % SHARD_COUNT];
        slots += s->capacity;
        if (s->capacity > 2 * SPARE_SLOTS)
            rebuild(t, s);
    }
}
