// What listeners' SQL may do: the rules behind sql.c's authorizer.
#pragma once

#include "store/sql_error.h"

typedef enum { FENCE_OPEN, FENCE_HANDLER, FENCE_MIGRATION } fence_mode;

// Takes an authorizer's arguments and returns its answer. With SQLITE_DENY, `why` is filled in.
int sql_fence_judge(fence_mode mode, int action, const char *first, const char *second,
                    sql_error *why);
