// Under LD_PRELOAD, read() fails on every regular file while the working directory has a file named
// "unreadable". SQLite does not use read().
#include <dlfcn.h>
#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
ssize_t read(int fd, void *data, size_t length) {
    ssize_t (*real)(int, void *, size_t) = dlsym(RTLD_NEXT, "read");
    struct stat file;
    if (fstat(fd, &file) != 0 || !S_ISREG(file.st_mode) || access("unreadable", F_OK) != 0)
        return real(fd, data, length);
    errno = EIO;
    return -1;
}
