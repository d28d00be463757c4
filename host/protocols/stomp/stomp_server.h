// The STOMP port.
#pragma once

#include "net/server.h"

// Its context is the broker.
extern const server_protocol stomp_server_protocol;
