// Notices what a stream discards before its consumer has delivered it: by its limits, a purge or a
// deletion. The server tells nobody, so this compares how far the stream and the consumer have got.
// The last comparison is kept in the database, for the time that the link or the host is down.
#pragma once

#include "adapters/nats/nats_library.h"

typedef struct nats_watch nats_watch;

// Takes the first look. It borrows `js` and the names.
nats_watch *nats_watch_open(adapter_link *l, jsCtx *js, const char *stream, const char *consumer);
// Looks again if it is time, or `now`. That takes two requests.
void nats_watch_look(nats_watch *w, bool now);
// Notes a message that goes back unfinished, after the last look.
void nats_watch_hand_back(nats_watch *w, uint64_t sequence);
void nats_watch_close(nats_watch *w);
