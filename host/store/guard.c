#include "store/guard.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

// Every open WAL connection has a read lock on SQLite's 510 shared bytes. Ours covers the first
// half, so a lock on the second half is somebody else's.
#define SHARED_START 0x40000002
#define SHARED_HALF 255
// The byte of the -shm file that its users lock.
#define INDEX_IN_USE 128

static int open_beside(const char *path, const char *suffix, int flags, fault *f) {
    char name[PATH_MAX + 8];
    snprintf(name, sizeof name, "%s%s", path, suffix);
    int fd = open(name, flags | O_CLOEXEC, 0644);
    if (fd < 0)
        fault_set(f, FAULT_SYSTEM, "%s: %s", name, strerror(errno));
    return fd;
}

static bool set_lock(int fd, short type, off_t start, off_t length) {
    struct flock lock = {.l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = length};
    return fcntl(fd, F_OFD_SETLKW, &lock) == 0;
}

bool guard_claim(guard *g, const char *path, fault *f) {
    g->host_fd = open_beside(path, "-lock", O_RDWR | O_CREAT, f);
    if (g->host_fd < 0)
        return false;
    if (flock(g->host_fd, LOCK_EX | LOCK_NB) == 0)
        return true;
    return errno == EWOULDBLOCK ? fault_set(f, FAULT_CONFLICT, "another host is using it")
                                : fault_set(f, FAULT_SYSTEM, "%s", strerror(errno));
}

bool guard_hold(guard *g, const char *path, fault *f) {
    g->database_fd = open_beside(path, "", O_RDONLY, f);
    g->index_fd = open_beside(path, "-shm", O_RDONLY, f);
    if (g->database_fd < 0 || g->index_fd < 0)
        return false;
    return (set_lock(g->database_fd, F_RDLCK, SHARED_START, SHARED_HALF) &&
            set_lock(g->index_fd, F_RDLCK, INDEX_IN_USE, 1)) ||
           fault_set(f, FAULT_SYSTEM, "cannot lock it: %s", strerror(errno));
}

bool guard_shared_with_others(const guard *g) {
    struct flock probe = {.l_type = F_WRLCK,
                          .l_whence = SEEK_SET,
                          .l_start = SHARED_START + SHARED_HALF,
                          .l_len = SHARED_HALF};
    return fcntl(g->database_fd, F_GETLK, &probe) != 0 || probe.l_type != F_UNLCK;
}

void guard_let_go(guard *g) {
    if (g->database_fd >= 0)
        set_lock(g->database_fd, F_UNLCK, SHARED_START, SHARED_HALF);
}

void guard_close(guard *g) {
    int fds[] = {g->index_fd, g->database_fd, g->host_fd};
    for (size_t i = 0; i < sizeof fds / sizeof *fds; i++)
        if (fds[i] >= 0)
            close(fds[i]);
    *g = GUARD_NONE;
}
