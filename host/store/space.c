#include "store/space.h"

#include "base/buffer.h"
#include "base/clock.h"
#include "base/log.h"
#include "store/query.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

uint64_t space_used(const guard *g, guarded_file file) {
    struct stat status;
    return fstat(g->fds[file], &status) == 0 ? (uint64_t)status.st_size : 0;
}

// 0 if it cannot be read.
static int64_t measure(sqlite3 *db, const char *query) {
    int64_t size_bytes = 0;
    query_set *queries = query_open(db, &query, 1);
    query_integer(queries, 0, NULL, &size_bytes, &(fault){0});
    query_close(queries);
    return size_bytes;
}

static uint64_t free_page_bytes(sqlite3 *db) {
    return (uint64_t)measure(
        db, "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size");
}

int64_t space_file_bytes(sqlite3 *db) {
    return measure(db, "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size");
}

uint64_t space_left(const guard *g, uint64_t committed_bytes, sqlite3 *reader) {
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    struct statvfs disk;
    if (statvfs(g->paths[FILE_DATABASE], &disk) != 0 &&
        fstatvfs(g->fds[FILE_DATABASE], &disk) != 0) {
        if (!atomic_flag_test_and_set(&warned))
            log_warn("diskReserve has no effect while free space cannot be measured: %s",
                     strerror(errno));
        return UINT64_MAX;
    }
    uint64_t free_bytes = disk.f_bavail * disk.f_frsize + (reader ? free_page_bytes(reader) : 0);
    uint64_t owed_bytes = committed_bytes - MIN(committed_bytes, space_used(g, FILE_DATABASE));
    return free_bytes - MIN(free_bytes, owed_bytes);
}

static void explain_reader(pid_t pid, buffer *text) {
    if (pid == 0) {
        buffer_printf(text, "a backup or a ctx.db:peek is reading it, or it is still being copied");
        return;
    }
    char path[sizeof "/proc/-2147483648/comm"], name[32] = "";
    snprintf(path, sizeof path, "/proc/%d/comm", pid);
    FILE *file = fopen(path, "re");
    if (file && fgets(name, sizeof name, file))
        buffer_printf(text, "process %d (%.*s)", pid, (int)strcspn(name, "\n"), name);
    else
        buffer_printf(text, "another program");
    buffer_printf(text, " has a read transaction open");
    if (file)
        fclose(file);
}

// The last reader's lock is the host's own pin.
void space_explain_wal(const guard *g, int64_t held_ns, const char *failure, fault *why) {
    buffer cause = {0};
    if (failure)
        buffer_printf(&cause, "%s", failure);
    else
        explain_reader(guard_find_holder(g, WAL_FIRST_READ_LOCK, WAL_READ_LOCKS - 1), &cause);
    fault_set(
        why, FAULT_UNAVAILABLE,
        "the WAL has reached %" PRIu64 " MiB, and for %" PRId64 " s it could not be emptied: %.*s",
        space_used(g, FILE_WAL) >> 20, held_ns / (1000 * NS_PER_MS), (int)cause.len, cause.ptr);
    buffer_free(&cause);
}

void space_delete_copy(const char *database) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s" COPY_SUFFIX, database);
    unlink(path);
    snprintf(path, sizeof path, "%s" COPY_SUFFIX "-journal", database);
    unlink(path);
}
