// The ledger holds the messages of the host's own store that have taken effect on a server, from
// that commit until the store has committed their acknowledgements. Only this host can deliver them
// again, so one entry serves a whole transaction, and the entries are read only after a doubt: at
// the start, after a commit whose outcome is unknown, or after the store has refused one of its
// own.
//
// A transaction locks its entry's number and shares the store's before it can commit. Waiting for
// those locks is waiting for its outcome. Any thread may call these.
#pragma once

#include "broker/broker.h"
#include "postgres/server.h"

typedef struct ledger ledger;

// Names a message in one queue.
typedef struct {
    uint64_t halves[2];
} ledger_key;

// It lasts as long as the server does.
ledger *ledger_of(pg_server *server);
ledger_key ledger_key_of(const delivery *d);
// What the store is called, or 0 before the first ledger_resolve.
int64_t ledger_store(const ledger *l);

// That entry's transaction may have committed, or may yet. 0 only has the server asked again.
void ledger_doubt(ledger *l, int64_t entry);
bool ledger_in_doubt(const ledger *l);
// Waits for the transactions in doubt, and reads the entries. No transaction may be open.
bool ledger_resolve(ledger *l, broker *b, pg_connection *c, pg_error *e);
// Whether the message has taken effect. The ledger must not have been in doubt since it was taken.
bool ledger_holds(ledger *l, const delivery *d);

// Queues an entry's insertion.
void ledger_record(ledger *l, pg_connection *c, int64_t entry, int64_t queue, bytes keys);
// Submit this along with the acknowledgements of the entry's messages.
confirm *ledger_await_store(ledger *l, int64_t entry);
bool ledger_has_spent_entries(ledger *l);
// Deletes the entries whose messages cannot come again. No transaction may be open.
bool ledger_prune(ledger *l, broker *b, pg_connection *c, pg_error *e);
