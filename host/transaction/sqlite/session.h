// What the files of the SQLite transaction share.
#pragma once

#include "store/store.h"
#include "transaction/flow.h"
#include "transaction/sqlite/footprint.h"

// A connection that is borrowed for one read of committed data.
typedef struct {
    sql *reader;
    gated_read read;
    bool gated;
} peek;

// The message of a fired timer that the transaction has withdrawn.
typedef struct {
    timer_spot spot;
    bytes key; // the timer_change's
} withdrawal;

typedef struct database_session {
    footprint footprint; // while it holds the writer
    peek peek;           // in progress
    bool on_writer;      // the statement in progress is
    ARRAY(withdrawal) withdrawals;
} database_session;

static inline store *store_of(const transaction *t) {
    return broker_store(t->broker);
}
