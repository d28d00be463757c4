// Shares out the process's file descriptors, so that no use of them can starve another.
//
//   reserve   the database, adapters and the API; peeks; a few connections on each port; a few
//   calls the rest  more connections and more of handlers' HTTP calls, which leave an eighth for
//   the ports
//
// The limit is read on first use. Any thread may call these, and none of them waits.
#pragma once

#include <stdbool.h>
#include <stddef.h>

// All but the reserve.
size_t descriptors_shared(void);
// How many of them are not in use.
size_t descriptors_spare(void);
// How many connections to the database peeks may have open.
size_t descriptors_readers(void);

// A port counts what it has accepted already.
void descriptors_count_connections(int change);
bool descriptors_take_for_calls(size_t count);
void descriptors_count_for_calls(ptrdiff_t change);
