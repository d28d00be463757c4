// The loops of ctx.db:each that a call has open, latest first. They end with the call.
#pragma once

#include "transaction/row_stream.h"

typedef struct row_loop {
    row_stream *rows;
    const void *iterator; // the Lua function's address
    // It drives a `for` of the instance's main thread, so it is over once no variable there has it.
    bool followed;
    struct row_loop *next;
} row_loop;

// Closes the loop that `link` points at, and takes it out of its list.
static inline void row_loop_close(row_loop **link) {
    row_loop *loop = *link;
    *link = loop->next;
    row_stream_close(loop->rows);
    free(loop);
}
