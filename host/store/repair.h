// Getting the host's own tables fit for use: upgraded, and mended if they were found damaged.
// Mending needs the broker's memory to be empty, so it is asked for with a file beside the
// database, and happens as the next broker opens.
#pragma once

#include "store/store.h"

// Returns whether the request could be recorded.
bool repair_request(store *s);
// Call it before anything else uses the store. `*futile` is set if a repair was asked for, and
// failed or found nothing that it could mend, so that asking again would not help.
bool repair_prepare(store *s, bool *futile, fault *f);
