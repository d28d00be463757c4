// Preloaded, it makes statvfs report a disk of DISK_BYTES that holds only the database and its WAL.
// Writes go on working, as they do within a disk's reserve.
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

static long long size_of(const char *path, const char *suffix) {
    char name[PATH_MAX];
    snprintf(name, sizeof name, "%s%s", path, suffix);
    struct stat file;
    return stat(name, &file) == 0 ? file.st_size : 0;
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int statvfs(const char *path, struct statvfs *disk) {
    const char *total = getenv("DISK_BYTES");
    if (!total)
        abort();
    long long left = strtoll(total, NULL, 10) - size_of(path, "") - size_of(path, "-wal");
    *disk = (struct statvfs){.f_frsize = 1, .f_bavail = left > 0 ? (fsblkcnt_t)left : 0};
    return 0;
}
