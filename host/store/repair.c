#include "store/repair.h"

#include "base/log.h"
#include "store/rebuild.h"
#include "store/recount.h"
#include "store/upgrade.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

typedef struct {
    char text[PATH_MAX + 16];
} request_path;

static request_path path_of_request(store *s) {
    request_path path;
    snprintf(path.text, sizeof path.text, "%s-repair", store_path(s));
    return path;
}

bool repair_request(store *s) {
    int file = open(path_of_request(s).text, O_WRONLY | O_CREAT | O_CLOEXEC, 0644);
    return file >= 0 && close(file) == 0;
}

// The request stays until both steps are over, so that a kill between them does no harm.
static bool repair(store *s, bool *futile, fault *f) {
    bool rebuilt = false, recounted = false;
    fault why;
    log_warn("checking the host's tables for damage");
    bool mended = rebuild_damaged_tables(s, &rebuilt, &why);
    bool current = upgrade_run(s, f);
    mended = mended && (!current || recount_queues(s, &recounted, &why));
    if (!mended)
        log_error("the repair failed, and is tried again at the next start: %s", why.text);
    *futile = !mended || !current || !(rebuilt || recounted);
    if (mended && current)
        unlink(path_of_request(s).text);
    return current;
}

bool repair_prepare(store *s, bool *futile, fault *f) {
    store_acquire(s);
    bool requested = access(path_of_request(s).text, F_OK) == 0;
    *futile = false;
    bool ready = requested ? repair(s, futile, f) : upgrade_run(s, f);
    store_release(s);
    return ready;
}
