// Tells a file of lines from what people send in its place. A problem is a phrase that follows the
// file's name, such as "is compressed with gzip; ...", or NULL.
#pragma once

#include "base/bytes.h"

// No format needs more of its start to be recognised.
#define TEXT_LINES_SIGNATURE_BYTES 512

// Looks at the start of the file, as much of it as is at hand.
const char *text_lines_file_problem(bytes start);
// Looks at the first line that is not blank, less its ending.
const char *text_lines_first_problem(bytes line);
