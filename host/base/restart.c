#include "base/restart.h"

#include "base/memory.h"

#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <sysexits.h>
#include <unistd.h>

static char executable[PATH_MAX];
static ARRAY(char *) arguments;
static long descriptor_limit;

void restart_prepare(void) {
    FILE *file = fopen("/proc/self/cmdline", "re");
    if (!file)
        return;
    char *argument = NULL;
    size_t capacity = 0;
    while (getdelim(&argument, &capacity, '\0', file) > 0)
        ARRAY_PUSH(arguments, memory_text(bytes_of(argument)));
    ARRAY_PUSH(arguments, NULL);
    free(argument);
    fclose(file);
    descriptor_limit = sysconf(_SC_OPEN_MAX);
    if (!realpath("/proc/self/exe", executable))
        executable[0] = '\0';
}

// Other threads still use their descriptors, so the exec must be what closes them.
static void close_descriptors_on_exec(void) {
    if (close_range(STDERR_FILENO + 1, UINT_MAX, CLOSE_RANGE_CLOEXEC) == 0)
        return;
    for (int descriptor = STDERR_FILENO + 1; descriptor < descriptor_limit; descriptor++)
        fcntl(descriptor, F_SETFD, FD_CLOEXEC);
}

void restart_now(void) {
    if (arguments.items) {
        // An operator's signal waits until the new run listens for it. A crash's must not stay
        // blocked.
        sigset_t waiting;
        sigemptyset(&waiting);
        sigaddset(&waiting, SIGHUP);
        sigaddset(&waiting, SIGINT);
        sigaddset(&waiting, SIGTERM);
        pthread_sigmask(SIG_SETMASK, &waiting, NULL);
        close_descriptors_on_exec();
        execve(executable, arguments.items, environ);
        // The file has been deleted, but the kernel still has it.
        execve("/proc/self/exe", arguments.items, environ);
    }
    _exit(EX_SOFTWARE);
}
