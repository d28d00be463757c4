// Shows a client what a queue holds now, in order, and takes nothing from it.
#pragma once

#include "broker/types.h"

typedef struct browser browser;

typedef enum {
    BROWSER_MESSAGE,
    BROWSER_AGAIN, // it has looked through many messages, and other work should have a turn
    BROWSER_END,
    BROWSER_FAILED,
} browser_result;

// `queue` is canonical, and need not exist. The selector may be absent.
browser *browser_open(broker *b, const char *queue, bytes selector_text, fault *f);
// Accepts NULL.
void browser_close(browser *self);
// `*out` lasts until the next call. It may read the disk, but never waits for the writer.
browser_result browser_next(browser *self, const delivery **out, fault *f);
