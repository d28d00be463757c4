// A link's lease on one queue in PostgreSQL. It reports on the messages that it holds and takes
// more in one exchange, which it puts off until there is enough to say or to ask for.
//
// It reads these settings of the link: holder, host, lease, and for a subscription topic and
// transient. With `strict`, the listener holds messages on one host at a time. With `unhurried`,
// other hosts' and programs' sends are noticed only once a second.
#pragma once

#include "adapters/link.h"
#include "postgres/record.h"

typedef struct holder holder;

holder *holder_open(adapter_link *l, const char *queue, fault *f);
// Reports, and gives up the lease. After a failure it leaves the lease to the link's next session.
void holder_close(holder *h);
pg_server *holder_server(const holder *h);
// Whether it goes on with an earlier session's lease. Its first rows are then what that one held.
bool holder_resumed(const holder *h);

// Each of these is reported by a later holder_pump.
void holder_finish(holder *h, int64_t place);
void holder_pass_over(holder *h, int64_t place);
void holder_retrying(holder *h, int64_t place, unsigned attempts);
// Makes the next holder_pump take, for one who has just added to the queue.
void holder_stir(holder *h);

// Exchanges if that is due, and otherwise waits as a driver's `pump` does. `*rows` is NULL, or the
// caller's to free, with PG_RECORD_COLUMNS for each message taken.
bool holder_pump(holder *h, const demand *d, int timeout_ms, pg_rows **rows, fault *f);
