// Preloaded, it refuses a process more than MOST_THREADS threads, as a container's limit would.
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/stat.h>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                   void *user) {
    const char *most = getenv("MOST_THREADS");
    struct stat tasks;
    if (!most || stat("/proc/self/task", &tasks) != 0)
        abort();
    // The directory has two links of its own, and one for each thread.
    if (tasks.st_nlink - 2 >= strtoul(most, NULL, 10))
        return EAGAIN;
    __typeof__(pthread_create) *create = dlsym(RTLD_NEXT, "pthread_create");
    return create(thread, attributes, run, user);
}
