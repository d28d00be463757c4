// A connection that reads committed data, which threads take turns with. Each turn must be short.
#pragma once

#include "store/queue_tables.h"

typedef struct reader reader;

reader *reader_open(store *s, fault *f);
// Accepts NULL.
void reader_close(reader *r);
queue_tables *reader_take(reader *r);
void reader_give_back(reader *r);

// Each of these takes a turn of its own.

// store_room, counting the file's free pages.
uint64_t reader_room(reader *r);
// The size of the committed database, or 0 if that cannot be read.
int64_t reader_file_bytes(reader *r);
bool reader_each_step(reader *r, step_owner owner, step_visitor *visit, void *user, fault *f);
