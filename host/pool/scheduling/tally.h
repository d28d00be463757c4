#pragma once

#include "base/histogram.h"

// What has become of a listener's messages.
typedef struct {
    uint64_t acknowledged, failed, dead_lettered, snoozed;
    histogram handler_time;
} tally;
