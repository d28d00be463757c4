// uthash's tables and utlist's lists, with a hash that is quick on long keys.
#pragma once

#define XXH_INLINE_ALL
#include <xxhash.h>

#define HASH_FUNCTION(key, length, hash) ((hash) = (unsigned)XXH3_64bits(key, length))
#include <uthash.h>
#include <utlist.h>
