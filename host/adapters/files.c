// Each finished file in a directory is a message. A lock on the file keeps it from other listeners
// and hosts, and after the commit it is moved away.
#include "adapters/file_names.h"
#include "adapters/inbound.h"
#include "base/clock.h"
#include "base/limit.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

// Each held file takes a descriptor.
#define MOST_OPEN 256
#define MOST_BYTES_AT_ONCE (16 << 20)
// Scanning takes at most a tenth of the time.
#define REST_FACTOR 10

typedef struct {
    char *name;
    int64_t modified_ns;
} candidate;

// A file's receipt.
typedef struct {
    int fd;
    int64_t changed_ns, modified_ns;
    size_t size;
    bool whole; // it was read, and this is its hash
    XXH128_hash_t content;
    char name[NAME_MAX + 1];
} claim;

typedef struct {
    adapter_link *link;
    DIR *directory;
    int done_fd;
    const char *include;
    int64_t settle_ns, empty_settle_ns, poll_ns, next_scan_ns;
    ARRAY(candidate) candidates; // oldest first
    size_t next;
    ARRAY(int) open_fds;
    buffer body;
    fault unreadable; // the first such file since the last listing
    fault trouble;    // of a move, for the next pump to report
} session;

static int64_t nanoseconds(struct timespec time) {
    return time.tv_sec * 1000 * NS_PER_MS + time.tv_nsec;
}

static void forget_candidates(session *s) {
    for (size_t i = 0; i < s->candidates.count; i++)
        free(s->candidates.items[i].name);
    s->candidates.count = s->next = 0;
}

static void close_session(void *self) {
    session *s = self;
    forget_candidates(s);
    for (size_t i = 0; i < s->open_fds.count; i++)
        close(s->open_fds.items[i]);
    if (s->directory)
        closedir(s->directory);
    if (s->done_fd >= 0)
        close(s->done_fd);
    buffer_free(&s->body);
    free(s->candidates.items);
    free(s->open_fds.items);
    free(s);
}

static bool failed(fault *f, const char *verb, const char *name) {
    return fault_set(f, FAULT_UNAVAILABLE, "cannot %s %s: %s", verb, name, strerror(errno));
}

static bool is_same_file(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

static bool open_directories(session *s, fault *f) {
    const char *path = link_text(s->link, "path"), *done = link_text(s->link, "done");
    mkdir(path, 0777); // made on first use, as a queue is; opendir reports a failure
    if (!(s->directory = opendir(path)))
        return failed(f, "read", path);
    int fd = dirfd(s->directory);
    if (mkdirat(fd, done, 0777) != 0 && errno != EEXIST)
        return failed(f, "make the directory", done);
    struct stat from, to;
    s->done_fd = openat(fd, done, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (s->done_fd < 0 || fstat(fd, &from) != 0 || fstat(s->done_fd, &to) != 0)
        return failed(f, "open", done);
    return (from.st_dev == to.st_dev && from.st_ino != to.st_ino) ||
           fault_set(f, FAULT_INVALID, "%s must be another directory on the file system of %s",
                     done, path);
}

static void *open_session(adapter_link *l, fault *f) {
    session *s = NEW(session);
    s->link = l;
    s->done_fd = -1;
    s->settle_ns = link_number(l, "settleTime") * NS_PER_MS;
    s->empty_settle_ns = link_number(l, "emptySettleTime") * NS_PER_MS;
    s->include = link_text(l, "include");
    s->poll_ns = link_number(l, "pollInterval") * NS_PER_MS;
    if (open_directories(s, f))
        return s;
    close_session(s);
    return NULL;
}

// Either time may lie ahead of a clock that was set back, or that is another machine's.
static bool has_rested(const struct stat *st, int64_t for_ns) {
    int64_t now_ns = (clock_wall_ms() + 1) * NS_PER_MS;
    int64_t modified_ns = nanoseconds(st->st_mtim), changed_ns = nanoseconds(st->st_ctim);
    return llabs(now_ns - changed_ns) >= for_ns || modified_ns <= now_ns - for_ns;
}

// Many programs make a file, or reserve its room, well before they fill it. A browser keeps an
// empty one for as long as it downloads to NAME.part.
static bool will_stay_blank(const session *s, const char *name, const struct stat *st) {
    char download[NAME_MAX + sizeof ".part"];
    snprintf(download, sizeof download, "%s.part", name);
    return has_rested(st, s->empty_settle_ns) &&
           faccessat(dirfd(s->directory), download, F_OK, 0) != 0;
}

static bool has_settled(const session *s, const char *name, const struct stat *st) {
    return S_ISREG(st->st_mode) && has_rested(st, s->settle_ns) &&
           (st->st_size || will_stay_blank(s, name, st));
}

static bool is_all_zeros(const buffer *b) {
    return b->len && !b->ptr[0] && memcmp(b->ptr, b->ptr + 1, b->len - 1) == 0;
}

static void describe(session *s, const char *name, const struct stat *st) {
    char size[VALUE_TEXT_SIZE];
    inbound *in = s->link->in;
    inbound_begin(in, bytes_of(s->link->options.destination), NO_BYTES);
    inbound_header(in, BYTES("fileName"), bytes_of(name));
    inbound_header(in, BYTES("fileSize"),
                   value_text((value){.type = VALUE_INTEGER, .integer = st->st_size}, size));
}

static int compare_candidates(const void *left, const void *right) {
    const candidate *a = left, *b = right;
    if (a->modified_ns != b->modified_ns)
        return a->modified_ns < b->modified_ns ? -1 : 1;
    return strcmp(a->name, b->name);
}

static void note_unreadable(session *s, const char *name) {
    if (errno != ENOENT && !s->unreadable.code)
        failed(&s->unreadable, "read", name);
}

static void consider(session *s, const char *name) {
    struct stat st;
    if (!file_names_wanted(name, s->include))
        return;
    if (fstatat(dirfd(s->directory), name, &st, AT_SYMLINK_NOFOLLOW) != 0) {
        note_unreadable(s, name);
        return;
    }
    if (!has_settled(s, name, &st))
        return;
    describe(s, name, &st);
    if (inbound_selects(s->link->in))
        ARRAY_PUSH(s->candidates,
                   (candidate){memory_text(bytes_of(name)), nanoseconds(st.st_mtim)});
}

static bool list_files(session *s, fault *f) {
    const char *path = link_text(s->link, "path");
    struct stat named, opened;
    if (stat(path, &named) != 0 || fstat(dirfd(s->directory), &opened) != 0)
        return failed(f, "read", path);
    if (!is_same_file(&named, &opened))
        return fault_set(f, FAULT_UNAVAILABLE, "%s was replaced", path);
    link_report(s->link, s->unreadable.code ? &s->unreadable : NULL);
    s->unreadable.code = FAULT_NONE;
    int64_t start_ns = clock_monotonic_ns();
    forget_candidates(s);
    rewinddir(s->directory);
    for (const struct dirent *entry; errno = 0, entry = readdir(s->directory);)
        consider(s, entry->d_name);
    if (errno)
        return failed(f, "read", path);
    if (s->candidates.count)
        qsort(s->candidates.items, s->candidates.count, sizeof(candidate), compare_candidates);
    int64_t end_ns = clock_monotonic_ns(), rest_ns = (end_ns - start_ns) * REST_FACTOR;
    s->next_scan_ns = end_ns + (rest_ns > s->poll_ns ? rest_ns : s->poll_ns);
    return true;
}

// The kernel refuses a read lease while any program has the file open for writing. It tells only
// the file's owner, so for others the settle time must do.
static bool is_being_written(int fd) {
    fcntl(fd, F_SETSIG, SIGURG); // a writer that breaks the lease would raise a fatal SIGIO
    if (fcntl(fd, F_SETLEASE, F_RDLCK) != 0)
        return errno == EAGAIN;
    fcntl(fd, F_SETLEASE, F_UNLCK);
    return false;
}

// Whether the name still stands for the open file, whose details go in `st`.
static bool is_in_place(session *s, const claim *c, struct stat *st) {
    struct stat named;
    return fstat(c->fd, st) == 0 &&
           fstatat(dirfd(s->directory), c->name, &named, AT_SYMLINK_NOFOLLOW) == 0 &&
           is_same_file(st, &named);
}

// A file that has shrunk is being written, and the next listing finds it again.
static bool read_body(session *s, const claim *c, size_t size) {
    s->body.len = 0;
    char *body = buffer_extend(&s->body, size);
    lseek(c->fd, 0, SEEK_SET);
    for (size_t done = 0; done < size;) {
        ssize_t count = read(c->fd, body + done, size - done);
        if (count < 0)
            note_unreadable(s, c->name);
        if (count <= 0)
            return false;
        done += (size_t)count;
    }
    return true;
}

static bool is_untouched(const claim *c) {
    struct stat st;
    return fstat(c->fd, &st) == 0 && nanoseconds(st.st_ctim) == c->changed_ns;
}

// Returns how many bytes it took.
static size_t take(session *s, const char *name) {
    claim c = {
        .fd = openat(dirfd(s->directory), name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC)};
    if (c.fd < 0) {
        note_unreadable(s, name);
        return 0;
    }
    snprintf(c.name, sizeof c.name, "%s", name);
    struct stat st;
    bool ours = (flock(c.fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) &&
                is_in_place(s, &c, &st) && has_settled(s, name, &st) && !is_being_written(c.fd);
    if (ours) {
        c.changed_ns = nanoseconds(st.st_ctim);
        c.modified_ns = nanoseconds(st.st_mtim);
        c.size = (size_t)st.st_size;
        c.whole = c.size <= limits.body_bytes;
    }
    // A writer that came during the read may have left it half old and half new.
    if (!ours || !read_body(s, &c, c.whole ? c.size : 0) || !is_untouched(&c) ||
        (is_all_zeros(&s->body) && !will_stay_blank(s, name, &st))) {
        close(c.fd);
        return 0;
    }
    c.content = XXH3_128bits(s->body.ptr, s->body.len);
    ARRAY_PUSH(s->open_fds, c.fd);
    // No program can set the change time, so a name or an inode that is used again is a new
    // message.
    char identity[NAME_MAX + 64];
    snprintf(identity, sizeof identity, "%" PRId64 " %ju %jd %s", c.changed_ns,
             (uintmax_t)st.st_ino, (intmax_t)st.st_size, name);
    describe(s, name, &st);
    arrival a = {
        .body = buffer_bytes(&s->body),
        .receipt = {(const char *)&c, sizeof c},
        .identity = bytes_of(identity),
        .body_type = c.whole ? BODY_UNSTATED : BODY_NONE,
        .timestamp_ms = c.modified_ns / NS_PER_MS,
        .selected = true,
        .defect =
            c.whole ? NULL : "the file is larger than the body limit; it was moved away unread",
    };
    inbound_deliver(s->link->in, &a);
    return s->body.len;
}

// A name that is taken gains a number. NFS lacks RENAME_NOREPLACE.
static void find_free_name(int directory_fd, const claim *c, char name[NAME_MAX + 1]) {
    snprintf(name, NAME_MAX + 1, "%s", c->name);
    struct stat st;
    for (int64_t number = c->changed_ns; fstatat(directory_fd, name, &st, AT_SYMLINK_NOFOLLOW) == 0;
         number++)
        snprintf(name, NAME_MAX + 1, "%.230s.%" PRId64, c->name, number);
}

static bool move_away(session *s, const claim *c, const struct stat *handled) {
    int home_fd = dirfd(s->directory);
    char target[NAME_MAX + 1], back[NAME_MAX + 1];
    find_free_name(s->done_fd, c, target);
    if (renameat(home_fd, c->name, s->done_fd, target) != 0)
        return false;
    // Another file can take the name just before the move, and that one is yet to be handled.
    struct stat moved;
    if (fstatat(s->done_fd, target, &moved, AT_SYMLINK_NOFOLLOW) != 0 ||
        is_same_file(&moved, handled))
        return true;
    find_free_name(home_fd, c, back);
    return renameat(s->done_fd, target, home_fd, back) == 0;
}

// A new owner, mode or link moves the change time too, and makes no new message.
static bool is_unchanged(session *s, const claim *c, const struct stat *st) {
    return nanoseconds(st->st_ctim) == c->changed_ns ||
           (c->whole && nanoseconds(st->st_mtim) == c->modified_ns &&
            (size_t)st->st_size == c->size && read_body(s, c, c->size) &&
            XXH128_isEqual(XXH3_128bits(s->body.ptr, s->body.len), c->content));
}

static void acknowledge(void *self, bytes receipt) {
    session *s = self;
    claim c;
    memcpy(&c, receipt.ptr, sizeof c);
    // A file that was replaced or rewritten meanwhile is a new message, and stays.
    struct stat st;
    if (is_in_place(s, &c, &st) && is_unchanged(s, &c, &st) && !move_away(s, &c, &st))
        failed(&s->trouble, "move away", c.name);
    close(c.fd);
    for (size_t i = 0; i < s->open_fds.count; i++)
        if (s->open_fds.items[i] == c.fd)
            s->open_fds.items[i] = s->open_fds.items[--s->open_fds.count];
}

static bool pump(void *self, const demand *d, int timeout_ms, fault *f) {
    session *s = self;
    if (s->trouble.code) {
        *f = s->trouble;
        return false;
    }
    size_t room = MOST_OPEN - s->open_fds.count < d->room ? MOST_OPEN - s->open_fds.count : d->room;
    int64_t until_scan_ms = (s->next_scan_ns - clock_monotonic_ns()) / NS_PER_MS;
    if (room && s->next == s->candidates.count && until_scan_ms <= 0)
        return list_files(s, f);
    if (!room || s->next == s->candidates.count) {
        link_wait(s->link, -1,
                  room && until_scan_ms < timeout_ms ? (int)until_scan_ms : timeout_ms);
        return true;
    }
    for (size_t size = 0; room && size < MOST_BYTES_AT_ONCE && s->next < s->candidates.count;
         room--)
        size += take(s, s->candidates.items[s->next++].name);
    return true;
}

const driver files_driver = {
    .name = "files",
    .reports = true,
    .paced = true,
    .open = open_session,
    .close = close_session,
    .pump = pump,
    .acknowledge = acknowledge,
};
