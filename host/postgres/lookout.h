// Tells the holders of a server's queues when there may be something to take.
//
// Nobody uses NOTIFY: it serialises senders' commits, cannot be in a prepared transaction, and does
// not pass a pooler. One thread asks each server instead, every few milliseconds and for all of the
// host's listeners at once. While no transaction commits there, the answer reads no table.
#pragma once

#include "base/buffer.h"
#include "postgres/connection.h"

// Its owner sets the first five members, and zeroes the rest.
typedef struct pg_watch {
    pg_server *server;
    const char *queue;
    int64_t holder;           // 0 if only this host's own sends are of interest
    void (*wake)(void *user); // under a lock, so it only signals
    void *user;
    // Set before a wake. The owner clears it just before it next takes.
    atomic_bool stirred;
    // Private.
    bool expecting;
    uint64_t looked; // the latest look that asked about it
    int64_t due_ns;
    struct pg_watch *next;
} pg_watch;

bool pg_lookout_add(pg_watch *w, fault *f);
void pg_lookout_remove(pg_watch *w);
// This host sends to the queue, so from now on pg_lookout_ring stirs its watch.
void pg_lookout_expect(const pg_server *s, bytes queue);
void pg_lookout_ring(const pg_server *s);
