#include "store/compact.h"

#include "base/clock.h"
#include "base/memory.h"
#include "store/query.h"
#include "store/space.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/param.h>
#include <unistd.h>

// For what is committed meanwhile.
#define MARGIN_BYTES (16 << 20)
// A smaller part of the file is not worth a stall.
#define WORTHWHILE_PERCENT 2
#define TRIES_WITH_WRITER 5
#define SHRINK_WAIT_NS (5000 * NS_PER_MS)
#define POLL_NS (10 * NS_PER_MS)
#define STEPS_BETWEEN_CHECKS 10000

enum { ALL_BYTES, USED_BYTES, DATA_VERSION, COPY };

static const char *const statements[] = {
    [ALL_BYTES] = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size",
    [USED_BYTES] = ("SELECT (page_count - freelist_count) * page_size"
                    " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"),
    [DATA_VERSION] = "PRAGMA data_version",
    [COPY] = "VACUUM INTO ?",
};

typedef struct {
    store *store;
    sqlite3 *reader;
    query_set *reads;
    char path[PATH_MAX];
    // The copy, and the reader's data_version from before it was made.
    sqlite3 *copy;
    int64_t copy_bytes, version;
} job;

static void drop_copy(job *j) {
    sqlite3_close(j->copy);
    j->copy = NULL;
    space_delete_copy(store_path(j->store));
}

static bool check_room(job *j, fault *f) {
    int64_t used_bytes = 0;
    if (!query_integer(j->reads, USED_BYTES, NULL, &used_bytes, f))
        return false;
    // Once in the copy, and once in the WAL with a header for each page.
    uint64_t needed = (uint64_t)(2 * used_bytes + used_bytes / 64) + MARGIN_BYTES;
    uint64_t room = store_room(j->store, NULL);
    return room >= needed ||
           fault_set(f, FAULT_NO_SPACE,
                     "it needs %" PRIu64 " MiB of free disk space, for two copies of the data in "
                     "use, and there is %" PRIu64 " MiB",
                     (needed >> 20) + 1, room >> 20);
}

static bool make_copy(job *j, fault *f) {
    drop_copy(j);
    int file = open(j->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (file < 0)
        return fault_set(f, FAULT_SYSTEM, "cannot write %s: %s", j->path, strerror(errno));
    close(file);
    if (!query_integer(j->reads, DATA_VERSION, NULL, &j->version, f) ||
        !query_run(j->reads, COPY, Q_ARGS(Q_TEXT(bytes_of(j->path))), f))
        return false;
    if (sqlite3_open_v2(j->path, &j->copy, SQLITE_OPEN_READONLY, NULL) != SQLITE_OK)
        return query_fault(j->copy, f);
    query_set *queries = query_open(j->copy, statements, COUNT_OF(statements));
    j->copy_bytes = 0;
    bool measured = query_integer(queries, ALL_BYTES, NULL, &j->copy_bytes, f);
    query_close(queries);
    // An empty copy would replace the database before anything had been checked.
    return measured &&
           (j->copy_bytes > 0 || fault_set(f, FAULT_SYSTEM, "%s has vanished", j->path));
}

static bool copy_is_current(void *user, fault *f) {
    job *j = user;
    int64_t version = 0;
    return query_integer(j->reads, DATA_VERSION, NULL, &version, f) &&
           (version == j->version ||
            fault_set(f, FAULT_CONFLICT, "another program keeps writing to the database"));
}

// The transaction keeps other programs from writing, except for a moment after it.
static bool copy_again(job *j, fault *f) {
    bool copied = store_begin(j->store, f) && make_copy(j, f);
    store_rollback(j->store);
    return copied;
}

static bool put_in_place(job *j, compaction *c, fault *f) {
    c->take_writer(c->user);
    int64_t since_ns = clock_monotonic_ns();
    bool replaced = store_replace(j->store, j->copy, copy_is_current, j, f);
    for (int tries = 0; !replaced && f->code == FAULT_CONFLICT && tries < TRIES_WITH_WRITER;
         tries++)
        replaced = copy_again(j, f) && store_replace(j->store, j->copy, copy_is_current, j, f);
    c->stalled_ns = clock_monotonic_ns() - since_ns;
    store_release(j->store);
    return replaced;
}

static uint64_t file_bytes(store *s) {
    store_status status = {0};
    store_read_status(s, &status);
    return status.file_bytes;
}

// The file shrinks when the whole WAL has been copied into it.
static void await_shrinking(job *j, compaction *c) {
    int64_t deadline_ns = clock_monotonic_ns() + SHRINK_WAIT_NS, wanted_bytes = j->copy_bytes;
    for (;; clock_sleep_ns(POLL_NS)) {
        uint64_t now_bytes = file_bytes(j->store);
        query_integer(j->reads, ALL_BYTES, NULL, &wanted_bytes, &(fault){0});
        c->after_bytes = (uint64_t)wanted_bytes;
        c->pending_bytes = now_bytes - MIN(now_bytes, c->after_bytes);
        if (!c->pending_bytes || clock_monotonic_ns() > deadline_ns || store_stopping(j->store))
            return;
    }
}

static int should_stop(void *user) {
    return store_stopping(user);
}

static bool compact(job *j, compaction *c, fault *f) {
    int64_t all_bytes = 0;
    sqlite3_progress_handler(j->reader, STEPS_BETWEEN_CHECKS, should_stop, j->store);
    // The copy is worth nothing after a power cut.
    if (!query_script(j->reader, "PRAGMA synchronous = OFF; PRAGMA temp_store = FILE", f) ||
        !check_room(j, f) || !make_copy(j, f) ||
        !query_integer(j->reads, ALL_BYTES, NULL, &all_bytes, f))
        return false;
    c->before_bytes = MAX(file_bytes(j->store), (uint64_t)all_bytes);
    bool worthwhile = j->copy_bytes < all_bytes - all_bytes / 100 * WORTHWHILE_PERCENT;
    if (worthwhile && !put_in_place(j, c, f))
        return false;
    drop_copy(j);
    await_shrinking(j, c);
    return true;
}

bool compact_run(store *s, compaction *c, fault *f) {
    static atomic_flag running = ATOMIC_FLAG_INIT;
    if (atomic_flag_test_and_set(&running))
        return fault_set(f, FAULT_CONFLICT, "the database is being compacted already");
    fault cause = {0};
    job j = {.store = s, .reader = store_connect(s, &cause)};
    snprintf(j.path, sizeof j.path, "%s" COPY_SUFFIX, store_path(s));
    j.reads = query_open(j.reader, statements, COUNT_OF(statements));
    bool done = j.reader && compact(&j, c, &cause);
    drop_copy(&j);
    query_close(j.reads);
    sqlite3_close(j.reader);
    atomic_flag_clear(&running);
    return done || fault_set(f, cause.code, "cannot compact the database: %s", cause.text);
}
