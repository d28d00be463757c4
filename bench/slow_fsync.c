// Preloaded into a process, this makes each of its syncs take 2 ms longer, like a slower disk.
#include <dlfcn.h>
#include <errno.h>
#include <time.h>
#include <unistd.h>

static int delayed(const char *name, int fd) {
    int (*real)(int) = (int (*)(int))dlsym(RTLD_NEXT, name);
    struct timespec left = {.tv_nsec = 2000000};
    while (nanosleep(&left, &left) != 0 && errno == EINTR)
        continue;
    return real(fd);
}

int fsync(int fd) {
    return delayed("fsync", fd);
}

int fdatasync(int fildes) {
    return delayed("fdatasync", fildes);
}
