#include "store/dedup_set.h"

#include <stdlib.h>
#include <sys/mman.h>

// From the heap, sets that come and go between long-lived filters would leave it twice the size.
static void *map_zeroed(size_t size) {
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED)
        abort();
    // Lookups land anywhere, and with small pages each would miss the TLB as well as the cache.
    madvise(pages, size, MADV_HUGEPAGE);
    madvise(pages, size, MADV_POPULATE_WRITE);
    return pages;
}

// Linear probing, at most three quarters full.
static size_t slots_for(size_t count) {
    return count + count / 3 + 1;
}

static dedup_entry *slot_of(const dedup_set *set, const dedup_entry *e) {
    dedup_entry *slot = set->slots + dedup_part(e, set->slot_count);
    while (slot->stamp != STAMP_EMPTY && memcmp(slot->hash, e->hash, sizeof e->hash) != 0)
        if (++slot == set->slots + set->slot_count)
            slot = set->slots;
    return slot;
}

void dedup_set_reserve(dedup_set *set, size_t count) {
    dedup_set old = *set;
    set->slot_count = slots_for(count);
    set->slots = map_zeroed(set->slot_count * sizeof(dedup_entry));
    for (size_t i = 0; i < old.slot_count; i++)
        if (old.slots[i].stamp != STAMP_EMPTY)
            *slot_of(set, &old.slots[i]) = old.slots[i];
    dedup_set_free(&old);
}

void dedup_set_free(dedup_set *set) {
    if (set->slots)
        munmap(set->slots, set->slot_count * sizeof(dedup_entry));
    *set = (dedup_set){0};
}

uint32_t dedup_set_find(const dedup_set *set, const dedup_entry *e) {
    return set->slots ? slot_of(set, e)->stamp : STAMP_EMPTY;
}

void dedup_set_put(dedup_set *set, const dedup_entry *e) {
    if (slots_for(set->count + 1) > set->slot_count)
        dedup_set_reserve(set, set->count ? set->count * 2 : 64);
    dedup_entry *slot = slot_of(set, e);
    set->count += slot->stamp == STAMP_EMPTY;
    *slot = *e;
}

void dedup_set_collect(const dedup_set *set, size_t part, size_t parts, buffer *out) {
    // An entry lies at or after its home slot, with no empty slot between.
    size_t first = part * set->slot_count / parts;
    size_t homes = (part + 1) * set->slot_count / parts - first;
    for (size_t i = 0, at = first; i < set->slot_count; i++) {
        const dedup_entry *e = &set->slots[at];
        if (e->stamp == STAMP_EMPTY && i >= homes)
            break;
        if (e->stamp >= STAMP_START && dedup_part(e, parts) == part)
            buffer_append(out, (bytes){(const char *)e, sizeof *e});
        if (++at == set->slot_count)
            at = 0;
    }
}

dedup_filter dedup_filter_new(size_t block_count) {
    return (dedup_filter){map_zeroed(block_count * sizeof(dedup_block)), block_count};
}

void dedup_filter_free(dedup_filter *filter) {
    if (filter->blocks)
        munmap(filter->blocks, filter->block_count * sizeof(dedup_block));
}

dedup_block dedup_block_of(const dedup_entry *e) {
    uint64_t choices = (uint64_t)e->hash[1] << 32 | e->hash[2];
    dedup_block bits;
    for (int i = 0; i < 8; i++)
        bits.words[i] = UINT32_C(1) << (choices >> (5 * i) & 31);
    return bits;
}
