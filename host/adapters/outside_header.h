// What a header from an outside system means here. Anyone may have used a name such as `expires`
// for something else, so a header sets a field only if its whole value suits that field.
#pragma once

#include "message/draft.h"

// Sets a field, or else adds a text property. An `ordered` message keeps its group and priority.
void outside_header_put(draft *d, bytes name, bytes text, bool ordered);
// The caller's copy of a name or a value that is going out, with a space for each NUL.
char *outside_header_copy(bytes text);
