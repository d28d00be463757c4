// Whether migrations leave more broken foreign keys than they found. It follows what each statement
// does, and reads only the rows that may have lost their parents, so that the cost goes with the
// migration and not with the database.
#pragma once

#include "base/fault.h"
#include "store/sql.h"

typedef struct key_check key_check;

// `db` is in the migrations' transaction. `before` is another connection, which still sees what
// they found.
key_check *key_check_open(sqlite3 *db, sqlite3 *before);
// For sql_migrate. It lasts as long as the check.
const sql_observer *key_check_observer(key_check *k);
// After the last statement. FAULT_INVALID blames the migrations.
bool key_check_pass(key_check *k, fault *f);
void key_check_close(key_check *k);
