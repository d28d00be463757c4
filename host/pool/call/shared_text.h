// Copies of text, one for each content. Every listener has all of lib/, which may be large.
#pragma once

#include "base/bytes.h"

// A NUL-terminated copy, which must not be changed. Any thread may call these.
char *shared_text_take(bytes text);
void shared_text_drop(char *copy);
