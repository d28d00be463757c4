#pragma once

#include "base/histogram.h"

// What has become of a listener's messages.
typedef struct {
    uint64_t acknowledged, failed, dead_lettered, snoozed;
    // On PostgreSQL: redeliveries that had taken effect, and transactions.
    uint64_t repeats, commits, conflicts;
    histogram handler_time;
} tally;
