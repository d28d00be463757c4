// transaction/flow.h on a data source. Timers are gathered call by call, as sends are, and written
// when the outer transaction commits: first the claims, and then the changes.
#pragma once

#include "transaction/flow.h"
#include "transaction/postgres/identity.h"

extern const flow_store postgres_flow;

// Adds the call's timers to the outer transaction's, as its work is kept.
void flow_keep(transaction *t);
// Whether the delivery is of a timer that an earlier call of the outer transaction has withdrawn.
// It must then wait until that is committed or undone.
bool flow_awaits_withdrawal(const transaction *t, const delivery *d);
// Counts withdrawn timers' messages among their members' repeats. Call it with no transaction open.
bool flow_look(data_source *source, member *members, size_t count, pg_error *e);
// Queues the deletion of the steps of the members, which have taken effect.
void flow_finish(transaction *t, const member *members, size_t count);
