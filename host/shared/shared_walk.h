// broker/walk.h, for a queue in PostgreSQL. A message that any host holds counts as in flight.
#pragma once

#include "broker/walk.h"

// `connection` names the server. A queue that it lacks is empty.
bool shared_walk_step(const char *connection, walk *w, fault *f);
