// The broker's own thread. It commits what nobody else does, runs the timers, and watches the disk
// and the clock. Call these without the lock.
#pragma once

#include "broker/state.h"

// Sets the steady clock to carry on from where the database last saw it.
bool keeper_restore_clock(broker *b, fault *f);
bool keeper_start(broker *b, fault *f);
void keeper_stop(broker *b);
