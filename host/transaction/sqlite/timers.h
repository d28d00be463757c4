// A transaction's timers in the host's own file.
#pragma once

#include "transaction/sqlite/session.h"

// As the transaction begins. `*withdrawn` says that one of its deliveries must not be handled.
bool timers_claim(transaction *t, bool *withdrawn, fault *f);
// flow_store's write_timers.
bool timers_write(transaction *t, fault *f);
// Once what timers_write wrote has been kept: tells the broker.
void timers_announce(transaction *t);
