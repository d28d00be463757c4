// Our tables and functions in PostgreSQL, in the schema `moonbean`. The files of schema/N/, in the
// order of their names, take it from version N - 1 to N. A released version's files never change.
#pragma once

#include "postgres/connection.h"

// Creates the schema or brings it up to date, once however many hosts race to. A newer one is
// refused. Call it with no transaction open; after a success it costs nothing until the server's
// generation changes. The failure is PG_LOST or PG_DENIED, and never a handler's fault.
bool pg_schema_ensure(pg_connection *c, pg_error *e);
// Appends the script that does so. It is one transaction, and harmless to run again.
void pg_schema_script(buffer *out);
