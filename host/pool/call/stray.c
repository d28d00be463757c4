#include "pool/call/stray.h"

#include "base/lock.h"
#include "pool/containment/crash_file.h"
#include "pool/containment/fence.h"

#include <utlist.h>

// For the list, and its members' `released` and `owner`.
static ranked_lock lock = RANKED_LOCK(LOCK_WATCHDOG);
static pthread_cond_t released = PTHREAD_COND_INITIALIZER;
static instance *strays;

void stray_release(instance *in, stray_owner *owner) {
    lock_take(&lock);
    LL_PREPEND(strays, in);
    in->released = true;
    in->owner = owner;
    if (owner)
        owner->count(owner, 1);
    pthread_cond_broadcast(&released);
    lock_drop(&lock);
}

static void stop_counting(instance *in) {
    if (in->owner)
        in->owner->count(in->owner, -1);
    in->owner = NULL;
}

void stray_end(instance *in) {
    lock_take(&lock);
    while (!in->released)
        lock_wait(&released, &lock);
    lock_drop(&lock);
    if (!in->closing)
        lua_close(in->L);
    fence_end_thread();
    heap_close(&in->heap);
    lock_take(&lock);
    LL_DELETE(strays, in);
    stop_counting(in);
    lock_drop(&lock);
    free(in);
    crash_file_remove_thread();
    pthread_exit(NULL);
}

void stray_disown(stray_owner *owner) {
    lock_take(&lock);
    for (instance *in = strays; in; in = in->next)
        if (in->owner == owner)
            stop_counting(in);
    lock_drop(&lock);
}
