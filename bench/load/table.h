// The database at the path in the options, as a hand-written consumer fills it: WAL,
// synchronous=FULL, prepared statements, and the same JSON parser as the host.
#pragma once

#include "base/bytes.h"

#include <stdint.h>

// Also makes the orders table.
void table_open(void);
// Parses an order and inserts its row, in the open transaction or a new one.
void table_insert(bytes body);
// Records in the open transaction how far the consumer has read.
void table_set_offset(const char *offset);
void table_commit(void);
// Opens a database that the host fills, and waits until an order's row can be read in it.
void table_watch(void);
void table_await(int64_t id);
