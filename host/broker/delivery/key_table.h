// A hash table for very many small entries, each of which starts with an int64_t key: a hash that
// is not 0. Nothing is deleted. An entry that is no longer in use is left out when its shard is
// next rebuilt, and shards are small, so no call takes long.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct key_table key_table;
typedef bool key_visitor(void *entry, void *user);

// `entry_size` is a multiple of 8.
key_table *key_table_new(size_t entry_size, key_visitor *in_use, void *user);
// Accepts NULL.
void key_table_free(key_table *t);
// NULL if there is none. Entries move at the next key_table_ensure or key_table_tidy.
void *key_table_find(const key_table *t, int64_t key);
// Whether it has outgrown the nearer caches.
bool key_table_is_large(const key_table *t);
// Starts to bring the key's part of the table into the cache.
void key_table_prefetch(const key_table *t, int64_t key);
// A new entry is zero but for its key.
void *key_table_ensure(key_table *t, int64_t key);
// Stops when `visit` returns false.
void key_table_each(const key_table *t, key_visitor *visit, void *user);
// Rebuilds the next few shards, which gives back the memory of entries that are not in use.
void key_table_tidy(key_table *t);
