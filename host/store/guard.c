#include "store/guard.h"

#include "base/buffer.h"

#include <errno.h>
#include <fcntl.h>
#include <stddef.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

// Every open WAL connection has a read lock on SQLite's 510 shared bytes. Ours covers the first
// half, so a lock on the second half is somebody else's.
#define SHARED_START 0x40000002
#define SHARED_HALF 255
// A host also locks the byte after those, which nobody can take away by deleting a file.
#define HOST_BYTE (SHARED_START + 2 * SHARED_HALF)
// The byte of the -shm file that its users lock.
#define INDEX_IN_USE 128
#define READ_LOCKS_START (offsetof(wal_index, locks) + WAL_FIRST_READ_LOCK)

#define LOCK_FILE_FLAGS (O_RDWR | O_CREAT | O_CLOEXEC)
#define LOCK_FILE_MODE 0644

static bool open_file(guard *g, guarded_file file, const char *path, int flags, fault *f) {
    static const char *const suffixes[] = {
        [FILE_DATABASE] = "", [FILE_WAL] = "-wal", [FILE_INDEX] = "-shm", [FILE_LOCK] = "-lock"};
    buffer name = {0};
    buffer_printf(&name, "%s%s%c", path, suffixes[file], 0);
    g->fds[file] = open(name.ptr, flags | O_CLOEXEC, LOCK_FILE_MODE);
    if (g->fds[file] < 0) {
        fault_set(f, FAULT_SYSTEM, "%s: %s", name.ptr, strerror(errno));
        buffer_free(&name);
        return false;
    }
    g->paths[file] = name.ptr;
    return true;
}

static struct flock range(short type, off_t start, off_t length) {
    return (struct flock){.l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = length};
}

static bool set_lock(int fd, short type, off_t start, off_t length) {
    struct flock lock = range(type, start, length);
    return fcntl(fd, F_OFD_SETLKW, &lock) == 0;
}

bool guard_claim(guard *g, const char *path, fault *f) {
    if (!open_file(g, FILE_LOCK, path, LOCK_FILE_FLAGS, f) ||
        !open_file(g, FILE_DATABASE, path, O_RDWR, f))
        return false;
    struct flock host = range(F_WRLCK, HOST_BYTE, 1);
    if (flock(g->fds[FILE_LOCK], LOCK_EX | LOCK_NB) == 0 &&
        fcntl(g->fds[FILE_DATABASE], F_OFD_SETLK, &host) == 0)
        return true;
    return errno == EWOULDBLOCK ? fault_set(f, FAULT_CONFLICT, "another host is using it")
                                : fault_set(f, FAULT_SYSTEM, "%s", strerror(errno));
}

bool guard_hold(guard *g, fault *f) {
    const char *path = g->paths[FILE_DATABASE];
    if (!open_file(g, FILE_WAL, path, O_RDONLY, f) || !open_file(g, FILE_INDEX, path, O_RDWR, f))
        return false;
    return (set_lock(g->fds[FILE_DATABASE], F_RDLCK, SHARED_START, SHARED_HALF) &&
            set_lock(g->fds[FILE_INDEX], F_RDLCK, INDEX_IN_USE, 1)) ||
           fault_set(f, FAULT_SYSTEM, "cannot lock it: %s", strerror(errno));
}

bool guard_renew_lock(guard *g) {
    struct stat held, named;
    if (fstat(g->fds[FILE_LOCK], &held) != 0 ||
        (stat(g->paths[FILE_LOCK], &named) == 0 && named.st_ino == held.st_ino))
        return false;
    int fd = open(g->paths[FILE_LOCK], LOCK_FILE_FLAGS, LOCK_FILE_MODE);
    if (fd < 0)
        return false;
    bool locked = flock(fd, LOCK_EX | LOCK_NB) == 0;
    close(locked ? g->fds[FILE_LOCK] : fd);
    if (locked)
        g->fds[FILE_LOCK] = fd;
    return locked;
}

bool guard_shared_with_others(const guard *g) {
    struct flock probe = range(F_WRLCK, SHARED_START + SHARED_HALF, SHARED_HALF);
    return fcntl(g->fds[FILE_DATABASE], F_GETLK, &probe) != 0 || probe.l_type != F_UNLCK;
}

pid_t guard_find_holder(const guard *g, int first, int count) {
    struct flock probe = range(F_WRLCK, (off_t)offsetof(wal_index, locks) + first, count);
    if (fcntl(g->fds[FILE_INDEX], F_GETLK, &probe) != 0 || probe.l_type == F_UNLCK)
        return 0;
    return probe.l_pid > 0 ? probe.l_pid : -1;
}

wal_index guard_read_index(const guard *g) {
    wal_index index;
    if (pread(g->fds[FILE_INDEX], &index, sizeof index, 0) != sizeof index)
        return (wal_index){0};
    return index;
}

bool guard_freeze(const guard *g, bool frozen) {
    return set_lock(g->fds[FILE_INDEX], frozen ? F_RDLCK : F_UNLCK, READ_LOCKS_START,
                    WAL_READ_LOCKS);
}

void guard_let_go(guard *g) {
    if (g->paths[FILE_DATABASE])
        set_lock(g->fds[FILE_DATABASE], F_UNLCK, SHARED_START, SHARED_HALF);
}

void guard_close(guard *g) {
    for (int file = 0; file < FILE_COUNT; file++) {
        if (g->paths[file])
            close(g->fds[file]);
        free(g->paths[file]);
    }
    *g = (guard){0};
}
