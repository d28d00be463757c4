// The data that this folder's files share.
//
//   bundle.c      runs several messages in one transaction, and decides who pays for a failure
//   outer.c      the transaction that they share: opening it, and committing it with its sends
//   identity.c   finds and records the messages that have taken effect
//   ledger.c     the same for those of the host's own store, and commits whose outcome is unknown
//   turns.c      lets transactions that keep conflicting take turns
//   handover.c   lets calls that have run steps share a commit
//   flow.c       timers and steps
//   upkeep.c     prunes our tables
#pragma once

#include "postgres/steps.h"
#include "transaction/postgres/handover.h"
#include "transaction/postgres/ledger.h"
#include "transaction/postgres/options.h"
#include "transaction/postgres/turns.h"
#include "transaction/types.h"

struct data_source {
    data_source_options options;
    broker *broker;
    int64_t listener; // see postgres/inbox.h
    ledger *ledger;
    turns *turns;
    handover *handover;
    pg_steps *steps;
    _Atomic size_t bundle_size;    // how many messages the next bundle may take
    _Atomic int64_t round_trip_ns; // about the least that opening a transaction takes
    // Since the last upkeep.
    _Atomic int64_t upkeep_ns, inbox_rows, ledger_keys, expiring_keys;
};
