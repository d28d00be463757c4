// What a failure on PostgreSQL means.
#pragma once

#include "base/fault.h"

#include <stdint.h>

struct pg_result;

typedef enum {
    PG_FINE,
    PG_OWN,      // the statement's own fault
    PG_CONFLICT, // it met another transaction, or a changed table: run the transaction again
    PG_DENIED,   // the account lacks a privilege
    // The server is unreachable, silent, read-only or short of something. Whether a COMMIT that was
    // under way took effect is unknown.
    PG_LOST,
    PG_STOPPED, // `stop` was set, and the server confirmed that it cancelled the statement
} pg_error_kind;

typedef struct {
    pg_error_kind kind;
    const char *code; // as listeners see it: the name that SQLite has for the same thing
    char sqlstate[6]; // empty unless the server gave one
    uint64_t tag;     // the connection's, when the failed statement was queued
    char text[512];
    char schema[64], constraint[64]; // of a broken constraint
} pg_error;

// These return false.
bool pg_error_set(pg_error *e, pg_error_kind kind, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
bool pg_error_read(pg_error *e, const struct pg_result *failed);
// FAULT_INVALID for PG_OWN and PG_STOPPED, FAULT_CONFLICT, FAULT_DENIED, or FAULT_UNAVAILABLE.
bool pg_error_fault(const pg_error *e, fault *f);
