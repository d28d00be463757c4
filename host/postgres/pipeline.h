// The inside of a connection: the answers that it is owed, in order, and the waiting for them.
#pragma once

#include "base/memory.h"
#include "postgres/answers.h"
#include "postgres/libpq.h"
#include "postgres/value.h"

#define ROW_TOO_LARGE "a row is larger than memoryLimit allows"

typedef struct {
    enum {
        OWED_OUTCOME, // only whether it failed
        OWED_RESULT,  // for `result`
        OWED_FLAG,    // `*succeeds` is cleared unless it succeeds
        OWED_ROWS,    // for pipeline_next
        OWED_SYNC,
    } kind;
    bool dated; // it rests on what the server said of its types in an earlier transaction
    uint64_t tag;
    union {
        PGresult **result;
        bool *succeeds;
    };
} owed_answer;

typedef struct pipeline {
    pg_connection public;
    PGconn *conn; // NULL once it is lost
    ARRAY(owed_answer) owed;
    size_t answered;       // how many of `owed`
    bool begun;            // libpq has been told how to give the next answer
    bool unsynced;         // something has been queued since the last sync
    size_t unsent_bytes;   // roughly
    PGresult *row;         // the one that pipeline_next gives
    size_t most_row_bytes; // a larger row is not waited for
    pg_error failure;      // the first since the last pg_await
    bool heard;            // from the server, since it was taken from the pool
    bool unreplicated;     // the server has stopped waiting for its standby

    // prepared.c's.
    struct prepared *statements;
    const struct prepared *unnamed; // what the server has parsed without a name, if that is sure
    unsigned names_used;
    bool statements_stale;
    buffer scratch;
    // connection.c's.
    uint64_t transactions;
    bool read_only;
    // listener_sql.c's.
    bool in_statement, saved;
    ARRAY(pg_value) values;
    buffer value_room, table_room;
    ARRAY(buffer) column_rooms;
    // dial.c's: what each transaction must start with.
    ARRAY(char *) preamble;
    // server.c's.
    pg_use use;
    uint64_t tables_version;
    struct pipeline *next_idle;
} pipeline;

static inline pipeline *pipeline_of(const pg_connection *c) {
    return (pipeline *)c;
}

// Follows each of libpq's calls that queue a command, with what that returned.
void pipeline_owe(pipeline *p, int queued, owed_answer answer);
// Waits for the server to catch up, if much is outstanding.
void pipeline_pace(pipeline *p);
// The next row of the statement that was queued with OWED_ROWS, or after them its result, which has
// no rows. NULL after that, or after a failure. It lasts until the next call or wait.
PGresult *pipeline_next(pipeline *p);
// Closes the connection, and cancels whatever it is running. It does not wait.
void pipeline_abandon(pipeline *p, const pg_error *why);
