// Turns each frame that a client sends into calls to its session. It runs on the loop's thread.
#pragma once

#include "protocols/stomp/stomp_connection.h"

// Carries out a frame, and arranges its receipt. The first must be CONNECT, which opens the
// session.
bool stomp_command_run(stomp_connection *c, const frame *fr, fault *f);
