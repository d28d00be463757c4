// The database at the path in the options, as a hand-written consumer fills it: WAL,
// synchronous=FULL, prepared statements, and the same JSON parser as the host.
#pragma once

#include "base/bytes.h"

// Also makes the orders table.
void table_open(void);
// Parses an order and inserts its row, in the open transaction or a new one.
void table_insert(bytes body);
// Records in the open transaction how far the consumer has read.
void table_set_offset(const char *offset);
void table_commit(void);
