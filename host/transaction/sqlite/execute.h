// Runs a listener's statement on a SQLite connection.
#pragma once

#include "store/sql.h"
#include "transaction/statement.h"

// Follow it with sql_finish, also if a callback has jumped out.
bool execute_statement(sql *connection, statement *s);
