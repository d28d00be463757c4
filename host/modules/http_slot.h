// The right to make one HTTP request: a libcurl handle, with the connections that it keeps open,
// and the descriptors that it may need. All threads draw on one stock of them.
#pragma once

#include <stddef.h>

typedef struct http_slot {
    // These are for whoever has the slot. A new one has no handle.
    void *handle;
    void (*close_handle)(void *handle);
    size_t sockets; // that the handle has open
    // Private.
    size_t descriptors;
    struct http_slot *prev, *next;
} http_slot;

// Waits, in turn, until there are descriptors enough to connect.
http_slot *http_slot_take(void);
// Gives back those that only connecting needs.
void http_slot_connected(http_slot *slot);
void http_slot_return(http_slot *slot);
// Closes the slot that has been idle for longest, if there is one.
void http_slot_close_oldest(void);
