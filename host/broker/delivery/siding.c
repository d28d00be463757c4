#include "broker/delivery/siding.h"

#include "broker/delivery/key_reader.h"
#include "broker/delivery/key_table.h"
#include "broker/queues/queue.h"

// A key costs about 20 bytes, and so does each further claim in its line.
#define MOST_STRETCHES (8 << 20)

// Some slots of one claim.
typedef struct {
    int64_t claim;
    uint64_t slots;
} stretch;

// In order, with room at both ends.
typedef struct {
    uint32_t first, count, capacity;
    stretch stretches[];
} long_line;

// A line of one message, which is the usual kind when keys are many, needs no block of its own.
typedef struct {
    int64_t key;
    union {
        int64_t tagged_place; // the place, doubled, plus 1; or 0 for an empty line
        long_line *block;
    };
} line;

struct siding {
    key_reader key;
    key_table *lines;
    size_t count, stretches;
};

static bool is_in_use(void *entry, void *unused) {
    (void)unused;
    return ((line *)entry)->tagged_place;
}

static bool is_long(const line *l) {
    return l->tagged_place && !(l->tagged_place & 1);
}

siding *siding_new(const char *name, uint64_t seed) {
    siding *s = NEW(siding);
    *s = (siding){key_reader_of(name, seed), .lines = key_table_new(sizeof(line), is_in_use, NULL)};
    return s;
}

static bool free_line(void *entry, void *unused) {
    (void)unused;
    if (is_long(entry))
        free(((line *)entry)->block);
    return true;
}

void siding_free(siding *s) {
    if (!s)
        return;
    key_table_each(s->lines, free_line, NULL);
    key_table_free(s->lines);
    free(s->key.name);
    free(s);
}

int64_t siding_key(const siding *s, const message *m) {
    return key_reader_read(&s->key, m);
}

// The index of the first stretch at or after the claim.
static uint32_t find(const long_line *block, int64_t claim) {
    const stretch *all = block->stretches + block->first;
    if (!block->count || all[block->count - 1].claim < claim)
        return block->count;
    uint32_t low = 0, high = block->count - 1;
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (all[middle].claim < claim)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static long_line *make_room(long_line *block, bool in_front) {
    uint32_t count = block ? block->count : 0, spare = count / 2 + 2;
    long_line *larger = memory_alloc(sizeof *larger + (count + spare) * sizeof(stretch));
    *larger = (long_line){in_front ? spare / 2 : 0, count, count + spare};
    if (block)
        memcpy(larger->stretches + larger->first, block->stretches + block->first,
               count * sizeof(stretch));
    free(block);
    return larger;
}

// Moves whichever side is the shorter.
static void insert(line *l, uint32_t index, stretch added) {
    long_line *block = l->block;
    bool in_front = index < block->count / 2;
    if (in_front ? block->first == 0 : block->first + block->count == block->capacity)
        block = l->block = make_room(block, in_front);
    stretch *all = block->stretches + block->first;
    if (in_front)
        memmove(all - 1, all, index * sizeof *all);
    else
        memmove(all + index + 1, all + index, (block->count - index) * sizeof *all);
    block->first -= in_front;
    block->count++;
    block->stretches[block->first + index] = added;
}

static void erase(long_line *block, uint32_t index) {
    stretch *all = block->stretches + block->first;
    bool in_front = index < --block->count / 2;
    if (in_front)
        memmove(all + 1, all, index * sizeof *all);
    else
        memmove(all + index, all + index + 1, (block->count - index) * sizeof *all);
    block->first += in_front;
}

static stretch stretch_of(int64_t place) {
    return (stretch){KEY_OF(place), BIT(SLOT_OF(place))};
}

void siding_add(siding *s, int64_t key, int64_t place) {
    line *l = key_table_ensure(s->lines, key);
    if (!l->tagged_place) {
        l->tagged_place = 2 * place + 1;
        s->count++;
        s->stretches++;
        return;
    }
    if (!is_long(l)) {
        int64_t only = l->tagged_place / 2;
        l->block = make_room(NULL, false);
        insert(l, 0, stretch_of(only));
    }
    stretch added = stretch_of(place);
    uint32_t index = find(l->block, added.claim);
    stretch *found = &l->block->stretches[l->block->first + index];
    if (index < l->block->count && found->claim == added.claim) {
        s->count += !(found->slots & added.slots);
        found->slots |= added.slots;
    } else {
        insert(l, index, added);
        s->count++;
        s->stretches++;
    }
}

void siding_remove(siding *s, int64_t key, int64_t place) {
    line *l = key_table_find(s->lines, key);
    if (l && l->tagged_place == 2 * place + 1) {
        l->tagged_place = 0;
        s->count--;
        s->stretches--;
    }
    if (!l || !is_long(l))
        return;
    stretch removed = stretch_of(place);
    uint32_t index = find(l->block, removed.claim);
    stretch *found = &l->block->stretches[l->block->first + index];
    if (index == l->block->count || found->claim != removed.claim ||
        !(found->slots & removed.slots))
        return;
    s->count--;
    if ((found->slots &= ~removed.slots))
        return;
    s->stretches--;
    erase(l->block, index);
    if (!l->block->count) {
        free(l->block);
        l->tagged_place = 0;
    }
}

int64_t siding_first(const siding *s, int64_t key) {
    const line *l = s->count ? key_table_find(s->lines, key) : NULL;
    if (!l || !l->tagged_place)
        return -1;
    if (!is_long(l))
        return l->tagged_place / 2;
    const stretch *first = &l->block->stretches[l->block->first];
    return PLACE(first->claim, FIRST_SLOT(first->slots));
}

size_t siding_count(const siding *s) {
    return s->count;
}

bool siding_is_full(const siding *s) {
    return s->stretches >= MOST_STRETCHES;
}

void siding_tidy(siding *s) {
    key_table_tidy(s->lines);
}
