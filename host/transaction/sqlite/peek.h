// Reads of committed data, without the writer.
#pragma once

#include "transaction/sqlite/session.h"

bool peek_open(store *s, peek *p, bytes text, bool holds_writer, fault *f);
// Does nothing if it is not open.
void peek_close(store *s, peek *p);
// flow_store's open_cursor.
row_cursor *peek_open_cursor(transaction *t, statement *s);
