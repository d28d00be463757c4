// What listeners' SQL may not do on PostgreSQL, judged from its text. It guards against mistakes:
// what a function does is out of its sight, and the account's privileges are the real limit.
#pragma once

#include "postgres/error.h"

// `*lingers` says whether it leaves something in its transaction that a later handler would meet.
bool pg_fence_statement(bytes text, bool *lingers, pg_error *e);
bool pg_fence_migration(bytes text, pg_error *e);
