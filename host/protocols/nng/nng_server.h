// The NNG port, which answers as a REP socket would. libnng itself cannot serve it: that reads a
// whole request, of any sender, before its token can be seen.
#pragma once

#include "net/server.h"

// Its context is the broker.
extern const server_protocol nng_server_protocol;
