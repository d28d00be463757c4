#include "store/file_check.h"

#include "base/restart.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

// For the signal handler. The -shm file never shrinks while it is in use.
static atomic_int index_fd = -1;
static _Atomic uint64_t index_bytes;
static struct sigaction previous_action;

static void restart_if_index_was_cut(void) {
    static const char line[] =
        "moonbean: restarting, because the database's -shm file was truncated\n";
    uint64_t known_bytes = index_bytes;
    struct stat file;
    if (fstat(index_fd, &file) != 0 || (uint64_t)file.st_size >= known_bytes)
        return;
    (void)!write(STDERR_FILENO, line, sizeof line - 1);
    restart_now();
}

static void on_bus_error(int number) {
    restart_if_index_was_cut();
    sigaction(number, &previous_action, NULL);
    raise(number);
}

static void catch_bus_errors(void) {
    static atomic_flag catching = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&catching))
        sigaction(SIGBUS, &(struct sigaction){.sa_handler = on_bus_error}, &previous_action);
}

// Asking for the WAL's times would make the kernel keep them more finely, at a cost to each commit.
static bool describe(int directory, const char *path, guarded_file file, struct statx *out) {
    unsigned wanted = STATX_INO | STATX_SIZE | (file == FILE_DATABASE ? STATX_MTIME : 0);
    return statx(directory, path, AT_EMPTY_PATH, wanted, out) == 0;
}

static bool same_file(const struct statx *a, const struct statx *b) {
    return a->stx_ino == b->stx_ino && a->stx_dev_major == b->stx_dev_major &&
           a->stx_dev_minor == b->stx_dev_minor;
}

// Describes the open file, wherever it is. Other errors, such as a directory's changed permissions,
// don't show that it has moved.
static struct statx locate(file_check *c, guarded_file file) {
    struct statx now;
    bool named = describe(AT_FDCWD, c->guard->paths[file], file, &now);
    c->found.moved[file] =
        named ? !same_file(&now, &c->files[file]) : errno == ENOENT || errno == ENOTDIR;
    if ((named && !c->found.moved[file]) || describe(c->guard->fds[file], "", file, &now))
        return now;
    return c->files[file];
}

static bool is_whole(const wal_index *index) {
    return index->header.ready &&
           memcmp(&index->header, &index->header_copy, sizeof index->header) == 0;
}

// Whether the WAL has the last commit that the index knows of, unless it has started again since.
static bool wal_matches(const file_check *c, const wal_index *index, uint64_t size) {
    const wal_header *header = &index->header;
    if (!is_whole(index) || header->frames == 0)
        return true;
    wal_frame last;
    ssize_t got = pread(c->guard->fds[FILE_WAL], &last, sizeof last,
                        wal_end(header) - wal_frame_bytes(header));
    // A disk that fails is SQLite's to report.
    if (got < 0 || (got == sizeof last && size >= (uint64_t)wal_end(header) && last.commit &&
                    last.salt == header->salt))
        return true;
    return guard_read_index(c->guard).header.salt != header->salt;
}

static bool may_have_checkpointed(const wal_index *then, const wal_index *now) {
    return !is_whole(then) || then->copying != then->copied || now->copying != then->copying ||
           now->copied != then->copied || now->header.salt != then->header.salt;
}

// Only a checkpoint may change the database file. A new time alone is no change.
static bool database_altered(file_check *c, const wal_index *index, const struct statx *now) {
    const struct statx *then = &c->files[FILE_DATABASE];
    bool resized = now->stx_size != then->stx_size;
    if (!resized && now->stx_mtime.tv_sec == then->stx_mtime.tv_sec &&
        now->stx_mtime.tv_nsec == then->stx_mtime.tv_nsec &&
        !may_have_checkpointed(&c->index, index))
        return false;
    char header[DATABASE_HEADER_BYTES] = {0};
    if (pread(c->guard->fds[FILE_DATABASE], header, sizeof header, 0) < 0)
        return false;
    bool changed = resized || memcmp(header, c->header, sizeof header) != 0;
    memcpy(c->header, header, sizeof header);
    wal_index afterwards = guard_read_index(c->guard);
    return header[0] == 0 || (changed && !may_have_checkpointed(&c->index, &afterwards));
}

static bool report(const file_check *c, fault *f) {
    for (guarded_file file = 0; file < FILE_LOCK; file++) {
        const char *path = c->guard->paths[file];
        if (c->found.moved[file] || c->found.altered[file])
            return fault_set(f, FAULT_SYSTEM, "%s was %s while the host ran", path,
                             !c->found.moved[file]     ? "truncated or overwritten"
                             : access(path, F_OK) == 0 ? "replaced"
                                                       : "deleted or renamed");
    }
    return true;
}

bool file_check_run(file_check *c, fault *f) {
    file_findings *found = &c->found;
    // The index comes first, since the files are never behind it.
    wal_index index = guard_read_index(c->guard);
    struct statx now[FILE_LOCK];
    for (guarded_file file = 0; file < FILE_LOCK; file++)
        now[file] = locate(c, file);
    found->altered[FILE_DATABASE] |= database_altered(c, &index, &now[FILE_DATABASE]);
    found->wal_matches_index = wal_matches(c, &index, now[FILE_WAL].stx_size);
    // Once it has moved, another program can add to the index through a new WAL.
    found->altered[FILE_WAL] |= !found->wal_matches_index && !found->moved[FILE_WAL];
    c->index = index;
    memcpy(c->files, now, sizeof now);
    bool sound = report(c, f);
    if (now[FILE_INDEX].stx_size >= index_bytes)
        index_bytes = now[FILE_INDEX].stx_size;
    else if (sound)
        restart_if_index_was_cut();
    return sound;
}

bool file_check_start(file_check *c, const guard *g, fault *f) {
    *c = (file_check){.guard = g};
    c->index = guard_read_index(c->guard);
    for (guarded_file file = 0; file < FILE_LOCK; file++)
        if (!describe(g->fds[file], "", file, &c->files[file]))
            return fault_set(f, FAULT_SYSTEM, "%s: %s", g->paths[file], strerror(errno));
    if (pread(g->fds[FILE_DATABASE], c->header, sizeof c->header, 0) < 0)
        return fault_set(f, FAULT_SYSTEM, "%s", strerror(errno));
    index_bytes = c->files[FILE_INDEX].stx_size;
    index_fd = g->fds[FILE_INDEX];
    catch_bus_errors();
    return true;
}

void file_check_stop(file_check *c) {
    if (c->guard && index_fd == c->guard->fds[FILE_INDEX])
        index_fd = -1;
}
