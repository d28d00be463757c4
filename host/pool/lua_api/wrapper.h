// Goes around a handler that takes a batch, or whose result is sent on. That work can raise, so it
// is done inside the protected call.
#pragma once

#include "pool/call/script.h"

#include <lua.h>

static inline bool wrapper_is_needed(const script *s) {
    return s->consumer.batch.size || s->outgoing;
}

// Its arguments are the handler, `message` and `ctx`.
int wrapper_call(lua_State *L);
