#include "store/outbox_schema.h"

// Ids only rise, so a reader can resume after the last one that it saw. The trigger keeps it so,
// and keeps INSERT OR REPLACE from overwriting a waiting row: SQLite shows it -1 for an id that is
// yet to be assigned.
const char outbox_schema[] =
    "CREATE TABLE IF NOT EXISTS " OUTBOX_TABLE " (\n"
    "  id INTEGER PRIMARY KEY AUTOINCREMENT CHECK (id > 0), -- the order of sending; leave it out\n"
    "  destination TEXT, -- 'orders', '/queue/orders' or '/topic/prices'\n"
    "  body,             -- text or a blob, sent byte for byte\n"
    "  headers TEXT      -- optional JSON: {\"priority\": 7, \"JMSXGroupID\": \"a\", \"region\": "
    "\"EU\"}\n"
    ");\n"
    "CREATE TRIGGER IF NOT EXISTS " OUTBOX_TABLE "_id BEFORE INSERT ON " OUTBOX_TABLE
    " WHEN NEW.id <> -1 BEGIN\n"
    "  SELECT RAISE(ABORT, '" OUTBOX_TABLE " numbers its own rows: leave out the id');\n"
    "END;\n"
    "-- A row that is past the host's limits is moved here, and its dead letter gives the id.\n"
    "CREATE TABLE IF NOT EXISTS " OUTBOX_OVERSIZE_TABLE
    " (id INTEGER, destination TEXT, body, headers TEXT);\n";
