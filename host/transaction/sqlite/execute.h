// Runs a listener's statement on a SQLite connection.
#pragma once

#include "store/sql.h"
#include "transaction/statement.h"

// Follow it with sql_finish, also if a callback has jumped out.
bool execute_statement(sql *connection, statement *s);
// The same, a row at a time. The first copies the parameters, and returns NULL for an error. The
// second returns false at the end too, and then leaves the statement's error alone.
sqlite3_stmt *execute_start(sql *connection, statement *s);
bool execute_next_row(sql *connection, statement *s, sqlite3_stmt *prepared, bool first);
