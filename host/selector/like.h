// LIKE patterns. Matching never goes back past a %, so it takes at most the pattern's length times
// the text's, and only their sum where no _ lies between two %.
#pragma once

#include "base/bytes.h"

// Rewrites a UTF-8 pattern in place, and returns what like_matches takes. `escape` is one character
// or absent; it is an ordinary character unless %, _ or itself follows.
bytes like_compile(char *pattern, size_t length, bytes escape);
bool like_matches(bytes compiled, bytes text);
