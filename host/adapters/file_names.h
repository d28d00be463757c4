// Which names in a watched directory are messages.
#pragma once

#include <stdbool.h>

// `include` is shell patterns joined by slashes, or NULL for any name. Letter case does not matter.
bool file_names_wanted(const char *name, const char *include);
