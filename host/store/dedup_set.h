// The two in-memory forms of a generation of dedup ids: an exact set, and a Bloom filter. Both
// place an id by the first word of its hash, so both are in hash order and can be written out in
// slices.
#pragma once

#include "base/buffer.h"

#include <stdint.h>

// Stamps from STAMP_START on count milliseconds from the start of the generation.
enum { STAMP_EMPTY, STAMP_FORGOTTEN, STAMP_START };

// The same in memory and on disk.
typedef struct {
    uint32_t hash[4];
    uint32_t stamp;
} dedup_entry;

// Zero-initialise it.
typedef struct {
    dedup_entry *slots;
    size_t slot_count, count;
} dedup_set;

typedef struct {
    uint32_t words[8];
} dedup_block;

typedef struct {
    dedup_block *blocks;
    size_t block_count;
} dedup_filter;

// Which of so many equal parts of the hash space holds the entry.
static inline size_t dedup_part(const dedup_entry *e, size_t parts) {
    return (size_t)((uint64_t)e->hash[0] * parts >> 32);
}

// Makes room for `count` entries in all.
void dedup_set_reserve(dedup_set *set, size_t count);
void dedup_set_free(dedup_set *set);
// The stamp of the entry with this hash, or STAMP_EMPTY.
uint32_t dedup_set_find(const dedup_set *set, const dedup_entry *e);
// Adds the entry, or replaces its stamp.
void dedup_set_put(dedup_set *set, const dedup_entry *e);
// Appends the entries in one part of the hash space to `out`.
void dedup_set_collect(const dedup_set *set, size_t part, size_t parts, buffer *out);

dedup_filter dedup_filter_new(size_t block_count);
void dedup_filter_free(dedup_filter *filter);
// The bits that stand for the entry in its block of any filter.
dedup_block dedup_block_of(const dedup_entry *e);

static inline dedup_block *dedup_filter_block(const dedup_filter *filter, const dedup_entry *e) {
    return &filter->blocks[dedup_part(e, filter->block_count)];
}

static inline void dedup_block_add(dedup_block *block, const dedup_block *bits) {
    for (int i = 0; i < 8; i++)
        block->words[i] |= bits->words[i];
}

static inline bool dedup_block_has(const dedup_block *block, const dedup_block *bits) {
    uint32_t missing = 0;
    for (int i = 0; i < 8; i++)
        missing |= bits->words[i] & ~block->words[i];
    return !missing;
}
