// A deployed listener's use of a PostgreSQL server. Its workers share it.
#pragma once

#include "transaction/postgres/options.h"
#include "transaction/types.h"

// It connects to nothing.
data_source *data_source_open(broker *b, const data_source_options *options);
// No transaction may be running on it. Accepts NULL.
void data_source_close(data_source *source);
