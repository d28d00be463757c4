// Whether the files that the host has open are still the ones that their names lead to, and hold
// what SQLite put there. SQLite itself never looks: it goes on writing to a file that is gone.
#pragma once

#include "store/guard.h"
#include "store/wal_index.h"

#include <sys/stat.h>

#define DATABASE_HEADER_BYTES 100

typedef struct {
    bool moved[FILE_LOCK];   // the name leads to another file, or to none
    bool altered[FILE_LOCK]; // it was truncated or overwritten. This stays set
    bool wal_matches_index;
} file_findings;

// One thread at a time may use it.
typedef struct {
    const guard *guard;
    file_findings found;
    struct statx files[FILE_LOCK]; // these three are as they were at the last look
    wal_index index;
    char header[DATABASE_HEADER_BYTES];
} file_check;

// The guard must hold its files. From now on, touching the memory of a truncated -shm file
// restarts the host, which builds it again.
bool file_check_start(file_check *c, const guard *g, fault *f);
void file_check_stop(file_check *c);
// Brings `found` up to date with five system calls. Fails with what has happened, if anything has.
bool file_check_run(file_check *c, fault *f);
