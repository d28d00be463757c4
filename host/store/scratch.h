// Ordered sets of integers, in bounded memory: what does not fit goes to a file beside the
// database. They last only as long as the process. A set is named by an owner and a hash. The
// caller locks it.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct scratch scratch;

scratch *scratch_open(const char *database_path);
void scratch_close(scratch *s);
// A positive number that no set has had as its owner.
int64_t scratch_new_owner(scratch *s);
// These two return whether the set changed.
bool scratch_add(scratch *s, int64_t owner, int64_t name, int64_t member);
bool scratch_remove(scratch *s, int64_t owner, int64_t name, int64_t member);
// The lowest member, or -1. Asking about an empty set is nearly free.
int64_t scratch_first(scratch *s, int64_t owner, int64_t name);
// The owner is finished with its sets, which scratch_sweep then deletes.
void scratch_discard(scratch *s, int64_t owner);
// Does a bounded part of that, and returns whether more is left.
bool scratch_sweep(scratch *s);
// Keeps everything in memory while the disk is nearly full.
void scratch_spare_disk(scratch *s, bool spare);
