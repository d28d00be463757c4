#include "base/descriptors.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/param.h>
#include <sys/resource.h>

#define RESERVED 256
#define RESERVED_FOR_CALLS 16
// A reader has the database, the WAL and now and then temporary files.
#define LIMIT_PER_READER 64
#define FEWEST_READERS 2
#define MOST_READERS 64

static size_t limit;
static atomic_size_t used, used_by_calls;

static void read_limit(void) {
    struct rlimit found;
    getrlimit(RLIMIT_NOFILE, &found);
    limit = found.rlim_cur;
}

size_t descriptors_shared(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_limit);
    return limit - MIN(limit / 2, RESERVED);
}

size_t descriptors_spare(void) {
    size_t shared = descriptors_shared(), now = used;
    return shared - MIN(shared, now);
}

size_t descriptors_readers(void) {
    descriptors_shared();
    return MIN(MAX(limit / LIMIT_PER_READER, FEWEST_READERS), MOST_READERS);
}

void descriptors_count_connections(int change) {
    used += (size_t)change;
}

bool descriptors_take_for_calls(size_t count) {
    bool taken = used_by_calls + count <= RESERVED_FOR_CALLS ||
                 descriptors_spare() >= descriptors_shared() / 8 + count;
    if (taken)
        descriptors_count_for_calls((ptrdiff_t)count);
    return taken;
}

void descriptors_count_for_calls(ptrdiff_t change) {
    used += (size_t)change;
    used_by_calls += (size_t)change;
}
