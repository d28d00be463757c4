// An instance: one Lua state that has run a script. One runner at a time uses it.
#pragma once

#include "base/buffer.h"
#include "pool/call/runner.h"

// Runs the script's top level. `description` is optional, and gets what it returned: see marshal.h.
instance *instance_load(runner *r, const script *s, buffer *description, fault *f);
// Applies the deployment's settings, runs onStart, and commits its work.
bool instance_start(runner *r, instance *in, fault *f);
// Calls onMessage. The caller settles the runner's transaction with the verdict.
const verdict *instance_handle(runner *r, instance *in, delivery *d, bool on_trial);
// Runs onStop if the instance has started and is not spoiled. Accepts NULL.
void instance_close(runner *r, instance *in);
