#include "broker/delivery/key_table.h"

#include "base/memory.h"

#include <sys/param.h>

#define SHARD_COUNT 256
#define SPARE_SLOTS 8
#define TIDIED_SLOTS 16384
#define PREFETCH_BYTES 512
#define CACHED_BYTES ((size_t)1 << 20)

// Open addressing, with the entries in order of their keys, so that a search is short even in a
// crowded shard. It is rebuilt four fifths full when it is nine tenths full. Entries may run on
// past the last home, but the last slot stays empty.
typedef struct {
    char *slots;
    uint32_t homes, capacity, count;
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
        memory_refit(t->shards[i].slots, t->shards[i].capacity * t->entry_size, 0);
    free(t);
}

static size_t shard_of(int64_t key) {
    return ((uint64_t)key >> 8) % SHARD_COUNT;
}

static size_t home_of(const shard *s, int64_t key) {
    return ((uint64_t)key >> 32) * s->homes >> 32;
}

static int64_t *slot_at(const key_table *t, const shard *s, size_t index) {
    return (int64_t *)(s->slots + index * t->entry_size);
}

// The index of the key's entry, or of the slot where it belongs.
static size_t probe(const key_table *t, const shard *s, int64_t key) {
    size_t index = home_of(s, key);
    while (*slot_at(t, s, index) && (uint64_t)*slot_at(t, s, index) < (uint64_t)key)
        index++;
    return index;
}

// Entries are a few words long, which is too short to be worth a call.
static void move_entry(const key_table *t, int64_t *to, int64_t *from) {
    for (size_t at = 0; at < t->entry_size; at += sizeof *to) {
        memcpy((char *)to + at, (char *)from + at, sizeof *to);
        memset((char *)from + at, 0, sizeof *from);
    }
}

static void rebuild(key_table *t, shard *s, uint32_t most_homes) {
    shard kept = {.slots = memory_alloc(s->count * t->entry_size)};
    for (size_t i = 0; i < s->capacity; i++)
        if (*slot_at(t, s, i) && t->in_use(slot_at(t, s, i), t->user))
            move_entry(t, slot_at(t, &kept, kept.count++), slot_at(t, s, i));
    s->count = kept.count;
    s->homes = MIN(s->count + s->count / 4 + SPARE_SLOTS, most_homes);
    size_t end = 0;
    for (size_t i = 0; i < kept.count; i++)
        end = MAX(end, home_of(s, *slot_at(t, &kept, i))) + 1;
    size_t capacity = MAX(end, s->homes) + SPARE_SLOTS;
    s->slots = memory_refit(s->slots, s->capacity * t->entry_size, capacity * t->entry_size);
    s->capacity = (uint32_t)capacity;
    memset(s->slots, 0, capacity * t->entry_size);
    for (size_t i = 0, index = 0; i < kept.count; i++, index++) {
        index = MAX(index, home_of(s, *slot_at(t, &kept, i)));
        move_entry(t, slot_at(t, s, index), slot_at(t, &kept, i));
    }
    free(kept.slots);
}

void *key_table_find(const key_table *t, int64_t key) {
    const shard *s = &t->shards[shard_of(key)];
    int64_t *entry = s->count ? slot_at(t, s, probe(t, s, key)) : NULL;
    return entry && *entry && *entry == key ? entry : NULL;
}

bool key_table_is_large(const key_table *t) {
    return t->shards[0].capacity * t->entry_size * SHARD_COUNT > CACHED_BYTES;
}

void key_table_prefetch(const key_table *t, int64_t key) {
    const shard *s = &t->shards[shard_of(key)];
    if (s->count)
        memory_prefetch(slot_at(t, s, home_of(s, key)), PREFETCH_BYTES);
}

// The slot for a new key, or NULL if the shard must be rebuilt first.
static int64_t *make_room(const key_table *t, shard *s, int64_t key) {
    if (s->count >= s->homes - s->homes / 10)
        return NULL;
    size_t index = probe(t, s, key), gap = index;
    while (*slot_at(t, s, gap))
        gap++;
    if (gap + 1 == s->capacity)
        return NULL;
    memmove(slot_at(t, s, index + 1), slot_at(t, s, index), (gap - index) * t->entry_size);
    return slot_at(t, s, index);
}

void *key_table_ensure(key_table *t, int64_t key) {
    int64_t *entry = key_table_find(t, key);
    if (entry)
        return entry;
    shard *s = &t->shards[shard_of(key)];
    while (!(entry = make_room(t, s, key)))
        rebuild(t, s, UINT32_MAX);
    memset(entry, 0, t->entry_size);
    *entry = key;
    s->count++;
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
        if (s->homes > 2 * SPARE_SLOTS)
            rebuild(t, s, s->homes);
    }
}
