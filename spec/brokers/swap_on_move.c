// Under LD_PRELOAD, a file named "swap" in the working directory replaces whichever file is about
// to be moved with renameat().
#include <dlfcn.h>
#include <fcntl.h>

int renameat(int from_fd, const char *from, int to_fd, const char *to);

int renameat(int from_fd, const char *from, int to_fd, const char *to) {
    int (*real)(int, const char *, int, const char *) = dlsym(RTLD_NEXT, "renameat");
    real(AT_FDCWD, "swap", from_fd, from);
    return real(from_fd, from, to_fd, to);
}
