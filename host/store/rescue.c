#include "store/rescue.h"

#include "base/clock.h"
#include "base/lock.h"
#include "base/log.h"
#include "base/memory.h"
#include "store/file_check.h"
#include "store/rescue_copy.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#define COPY_MARK "-rescue-"
#define LAST_RESORT_DIRECTORY "/var/tmp"
#define RETRY_AFTER_NS (5000 * NS_PER_MS)

struct rescue {
    guard *guard;
    atomic_bool halted;

    ranked_lock lock; // guards this paragraph
    file_check check;
    fault cause, outcome;

    // These are set on halting.
    char copy_name[NAME_MAX + 1], wal_aside[PATH_MAX];

    // The rest belongs to the thread that saves.
    bool folded;
    int copy_fd;
    fault copy_outcome;
    int64_t next_try_ns;
};

// The length of the path before its last slash.
static int directory_length(const char *path, size_t length) {
    const char *slash = memrchr(path, '/', length);
    return slash ? (int)(slash - path) : 0;
}

static bool is_empty(const char *path) {
    struct stat file;
    return stat(path, &file) != 0 || file.st_size == 0;
}

bool rescue_look_for_copies(const char *path, fault *f) {
    char directory[PATH_MAX], prefix[NAME_MAX + 1];
    int length = directory_length(path, strlen(path));
    snprintf(directory, sizeof directory, "%.*s/", length, path);
    snprintf(prefix, sizeof prefix, "%s" COPY_MARK, path + length + 1);
    DIR *entries = opendir(directory);
    bool may_start = true;
    for (const struct dirent *entry; entries && may_start && (entry = readdir(entries));) {
        if (strncmp(entry->d_name, prefix, strlen(prefix)) != 0)
            continue;
        if (is_empty(path))
            may_start = fault_set(f, FAULT_CONFLICT,
                                  "it is missing or empty, and an earlier host saved its data in "
                                  "%s%s. Move that into its place, or away to start afresh",
                                  directory, entry->d_name);
        else
            log_warn("%s%s holds data that an earlier host saved, which this database may lack",
                     directory, entry->d_name);
    }
    if (entries)
        closedir(entries);
    return may_start;
}

rescue *rescue_open(guard *g, fault *f) {
    rescue *r = NEW(rescue);
    *r = (rescue){.guard = g, .lock = RANKED_LOCK(LOCK_LEAF), .copy_fd = -1};
    if (file_check_start(&r->check, g, f))
        return r;
    rescue_close(r);
    return NULL;
}

void rescue_close(rescue *r) {
    if (!r)
        return;
    file_check_stop(&r->check);
    if (r->copy_fd >= 0)
        close(r->copy_fd);
    free(r);
}

static void halt(rescue *r, const fault *cause) {
    r->halted = true;
    r->cause = *cause;
    fault_set(&r->outcome, FAULT_SYSTEM, "The host is saving what it can");
    log_error("%s, so nothing more will be committed", cause->text);
    const char *path = r->guard->paths[FILE_DATABASE];
    int length = directory_length(path, strlen(path));
    char stamp[sizeof "20000101T000000Z"];
    time_t now = time(NULL);
    strftime(stamp, sizeof stamp, "%Y%m%dT%H%M%SZ", gmtime_r(&now, &(struct tm){0}));
    snprintf(r->copy_name, sizeof r->copy_name, "%s" COPY_MARK "%s", path + length + 1, stamp);
    snprintf(r->wal_aside, sizeof r->wal_aside, "%.*s/%s.old-wal", length, path, r->copy_name);
}

// SQLite would apply this WAL to whatever now has the database's name. Without the index at its
// name, a change to the database may be another program's checkpoint, and the WAL still belongs.
static void set_wal_aside(rescue *r) {
    file_findings *found = &r->check.found;
    char *const *paths = r->guard->paths;
    if (!found->moved[FILE_DATABASE] &&
        (!found->altered[FILE_DATABASE] || found->moved[FILE_INDEX]))
        return;
    if (!found->moved[FILE_WAL])
        found->moved[FILE_WAL] = rename(paths[FILE_WAL], r->wal_aside) == 0;
    if (!found->moved[FILE_INDEX])
        found->moved[FILE_INDEX] = unlink(paths[FILE_INDEX]) == 0;
}

static bool look(rescue *r, file_findings *found, fault *f) {
    lock_take(&r->lock);
    if (!file_check_run(&r->check, f) && !r->halted)
        halt(r, f);
    bool halted = r->halted;
    if (halted) {
        set_wal_aside(r);
        fault_set(f, FAULT_SYSTEM, "%s. %s", r->cause.text, r->outcome.text);
    }
    *found = r->check.found;
    lock_drop(&r->lock);
    return !halted;
}

bool rescue_check(rescue *r, fault *f) {
    file_findings found;
    return look(r, &found, f);
}

bool rescue_halted(const rescue *r) {
    return r->halted;
}

// Whether a checkpoint is sure to put the right pages into the host's own database file. With
// another index, other programs may have a WAL of their own for it.
static bool may_fold(const rescue *r, const file_findings *found) {
    if (!found->moved[FILE_WAL] || found->altered[FILE_DATABASE] || found->altered[FILE_WAL] ||
        !found->wal_matches_index)
        return false;
    return !found->moved[FILE_INDEX] ||
           (!guard_shared_with_others(r->guard) &&
            (found->moved[FILE_DATABASE] || is_empty(r->guard->paths[FILE_WAL])));
}

static bool is_whole_in_place(const rescue *r, const file_findings *found) {
    if (found->moved[FILE_DATABASE] || found->altered[FILE_DATABASE] || found->altered[FILE_WAL])
        return false;
    return !found->moved[FILE_WAL] || (r->folded && is_empty(r->guard->paths[FILE_WAL]));
}

// Whatever is deleting the directory may take the copy with it.
static bool has_copy(rescue *r) {
    struct stat copy;
    if (r->copy_fd >= 0 && fstat(r->copy_fd, &copy) == 0 && copy.st_nlink == 0) {
        close(r->copy_fd);
        r->copy_fd = -1;
    }
    return r->copy_fd >= 0;
}

static bool copy_into(rescue *r, bytes directory, const file_findings *found, fault *f) {
    char target[PATH_MAX];
    snprintf(target, sizeof target, "%.*s/%s", (int)directory.len, directory.ptr, r->copy_name);
    bool sound;
    if (!rescue_copy_write(r->guard, target, &sound, f))
        return false;
    r->copy_fd = open(target, O_RDONLY | O_CLOEXEC);
    if (sound && !found->altered[FILE_DATABASE] && !found->altered[FILE_WAL]) {
        unlink(r->wal_aside);
        fault_set(&r->copy_outcome, FAULT_SYSTEM,
                  "All that was confirmed is saved in %s: stop the host and restore that", target);
    } else {
        fault_set(&r->copy_outcome, FAULT_SYSTEM,
                  "What was left is saved in %s, which %s: stop the host and restore that or a "
                  "backup",
                  target, sound ? "may lack confirmed messages" : "is damaged");
    }
    return true;
}

static void write_copy(rescue *r, const file_findings *found) {
    const char *path = r->guard->paths[FILE_DATABASE];
    bytes own = {path, (size_t)directory_length(path, strlen(path))};
    bytes parent = {path, (size_t)directory_length(path, own.len)};
    fault first, later;
    if (copy_into(r, own, found, &first) || copy_into(r, parent, found, &later) ||
        copy_into(r, BYTES(LAST_RESORT_DIRECTORY), found, &later))
        return;
    r->next_try_ns = clock_monotonic_ns() + RETRY_AFTER_NS;
    fault_set(&r->copy_outcome, FAULT_SYSTEM,
              "Keep the host running, since it may hold the only copy and is trying to save it: %s",
              first.text);
}

static void announce(rescue *r, const char *outcome) {
    lock_take(&r->lock);
    if (strcmp(r->outcome.text, outcome) != 0)
        log_error("%s. %s", r->cause.text, outcome);
    fault_set(&r->outcome, FAULT_SYSTEM, "%s", outcome);
    lock_drop(&r->lock);
}

void rescue_save(rescue *r, checkpointer *c, bool last_chance) {
    checkpoint_stop(c);
    file_findings found;
    look(r, &found, &(fault){0});
    if (!r->folded && may_fold(r, &found))
        r->folded = checkpoint_everything(c);
    if (is_whole_in_place(r, &found)) {
        unlink(r->wal_aside);
        announce(r, "Nothing is lost: stop any other program that has the database open, and "
                    "restart the host");
        return;
    }
    if (!has_copy(r) && (last_chance || clock_monotonic_ns() >= r->next_try_ns))
        write_copy(r, &found);
    announce(r, r->copy_outcome.text);
    if (last_chance && !has_copy(r))
        log_error("the host is stopping, and could not save a copy of its database");
}
