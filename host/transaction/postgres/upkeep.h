// Prunes our tables. Whoever adds rows removes them, a little faster, so they stay bounded.
#pragma once

#include "transaction/postgres/outer.h"

// For a worker between its bundles. It does nothing unless it is time to.
void upkeep_if_due(data_source *source);
// Leaves as little as it can for the next start to read.
void upkeep_finish(data_source *source);
