#include "store/litestream.h"

#include <dirent.h>
#include <endian.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

// The start of an LTX file, which holds one stretch of the WAL. Its numbers are big-endian.
typedef struct {
    char magic[4], unused[44];
    uint64_t wal_offset, wal_bytes, wal_salt;
} ltx_header;

// Where it keeps its latest files.
static void name_directory(const guard *g, char path[PATH_MAX]) {
    const char *database = g->paths[FILE_DATABASE], *name = strrchr(database, '/') + 1;
    snprintf(path, PATH_MAX, "%.*s.%s-litestream/ltx/0", (int)(name - database), database, name);
}

bool litestream_follows(const guard *g) {
    char path[PATH_MAX];
    name_directory(g, path);
    return access(path, F_OK) == 0 && guard_shared_with_others(g);
}

// The names sort in the order of their making.
static bool read_latest(DIR *directory, ltx_header *out) {
    char latest[NAME_MAX + 1] = "";
    for (const struct dirent *entry; (entry = readdir(directory));) {
        const char *extension = strrchr(entry->d_name, '.');
        if (extension && strcmp(extension, ".ltx") == 0 && strcmp(entry->d_name, latest) > 0)
            snprintf(latest, sizeof latest, "%s", entry->d_name);
    }
    int file = openat(dirfd(directory), latest, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return false;
    bool whole = read(file, out, sizeof *out) == sizeof *out;
    close(file);
    return whole && memcmp(out->magic, "LTX1", sizeof out->magic) == 0;
}

litestream_progress litestream_progress_in(const guard *g, const wal_header *header) {
    char path[PATH_MAX];
    name_directory(g, path);
    DIR *directory = opendir(path);
    if (!directory)
        return LITESTREAM_UNAWARE;
    ltx_header latest;
    bool found = read_latest(directory, &latest);
    closedir(directory);
    if (!found || latest.wal_salt != header->salt)
        return LITESTREAM_UNAWARE;
    uint64_t reached = be64toh(latest.wal_offset) + be64toh(latest.wal_bytes);
    return reached < (uint64_t)wal_end(header) ? LITESTREAM_BEHIND : LITESTREAM_CAUGHT_UP;
}
