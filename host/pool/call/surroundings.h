// Stands in for the world outside the host, wherever a listener would wait for it.
#pragma once

#include "base/buffer.h"

#include <stdint.h>

// The first two run on the thread of the listener's call.
typedef struct surroundings {
    // For ctx.http. The reply is a table, or the text of a failure. Both are marshal.h's encodings.
    void (*request)(struct surroundings *self, bytes request, buffer *reply);
    void (*sleep)(struct surroundings *self, int64_t duration_ms);
    // The deploying thread begins, or ends, a wait for listeners in which its Lua state is unused.
    void (*deployer_waits)(struct surroundings *self, bool waits);
} surroundings;
