// The connections that listeners peek through. A statement borrows one, so that their memory and
// descriptors go with the statements that are running and not with the sessions.
#pragma once

#include "base/fault.h"
#include "store/sql.h"

typedef struct peek_pool peek_pool;

// Each kind leaves some connections to the next.
typedef enum {
    READ_SLOW,
    READ_QUICK,
    READ_HOLDING_WRITER, // never waits
} read_kind;

// Any thread may call `connect`.
peek_pool *peek_pool_open(sqlite3 *(*connect)(void *user, fault *f), void *user);
// Every connection must have been returned.
void peek_pool_close(peek_pool *p);
// Waits for a connection, or opens one. A failure is no fault of the statement's.
sql *peek_pool_borrow(peek_pool *p, read_kind kind, fault *f);
void peek_pool_return(peek_pool *p, sql *reader);
