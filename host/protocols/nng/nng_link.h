// A blocking REQ connection to a host's NNG port, with one request in flight. If the connection
// ends, it dials again and repeats the request. libnng 1.5 can miss a reset that comes in
// mid-write, and then waits for ever on a connection that is gone. One thread at a time may use it.
#pragma once

#include "base/bytes.h"
#include "base/fault.h"

typedef struct nng_link nng_link;

// `ca_path` may be NULL. `timeout_ms` bounds each silence, and the wait for a host to come back.
nng_link *nng_link_open(const char *url, const char *ca_path, int timeout_ms, fault *f);
void nng_link_close(nng_link *link);
// Sends the two parts as one request. Any trouble is reported by nng_link_await.
void nng_link_request(nng_link *link, bytes start, bytes rest);
// The reply lasts until the next call. `repeated` says that the host may have had the request
// twice.
bool nng_link_await(nng_link *link, bytes *reply, bool *repeated, fault *f);
