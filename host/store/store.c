#include "store/store.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/restart.h"
#include "store/checkpoint.h"
#include "store/gather.h"
#include "store/guard.h"
#include "store/query.h"
#include "store/schema.h"

#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <utlist.h>

// Other programs poll for the write lock, at worst every 100 ms. While one has the file open the
// host leaves gaps on a fixed grid, which slides past their polls by less than a gap's length.
#define GAP_NS (6 * NS_PER_MS)
#define LONGEST_GAP_NS (30 * NS_PER_MS)
#define GAP_EVERY_NS (95 * NS_PER_MS)
// For a while after one has written, the gaps come more often.
#define GAP_EVERY_WHEN_WRITING_NS (GAP_EVERY_NS / 3)
#define WRITING_REMEMBERED_NS (5000 * NS_PER_MS)
#define BUSY_WARNING_TRIES 5000
#define SAVEPOINT_MEMORY_BYTES (1 << 20)
#define OPEN_TIMEOUT_MS 10000

enum { BEGIN, COMMIT, ROLLBACK, SAVEPOINT, RELEASE, ROLLBACK_TO, DATA_VERSION };

static const char *const statements[] = {
    [BEGIN] = "BEGIN IMMEDIATE",
    [COMMIT] = "COMMIT",
    [ROLLBACK] = "ROLLBACK",
    [SAVEPOINT] = "SAVEPOINT unit",
    [RELEASE] = "RELEASE unit",
    [ROLLBACK_TO] = "ROLLBACK TO unit",
    [DATA_VERSION] = "PRAGMA data_version",
};

typedef struct waiter {
    pthread_cond_t turn;
    bool granted;
    struct waiter *prev, *next;
} waiter;

struct store {
    guard guard;
    atomic_bool stopping;

    pthread_mutex_t lock; // guards this paragraph
    bool held;
    waiter *waiters;
    histogram commit_time, writer_wait;

    // The rest belongs to whoever holds the writer.
    sqlite3 *db;
    sql *sql;
    query_set *queries;
    gather gather;
    checkpointer *checkpointer;
    bool in_transaction, committing;
    int64_t began_ns, ended_ns, last_gap_ns, outside_write_ns;
    int64_t data_version;
};

__attribute__((constructor(200))) static void configure_sqlite(void) {
    // Counting allocations costs a global mutex on each one.
    sqlite3_config(SQLITE_CONFIG_MEMSTATUS, 0);
    // A savepoint's old pages then take one allocation, and go to a file only past this size. With
    // temp_store = MEMORY they would take five for each page, without limit.
    sqlite3_config(SQLITE_CONFIG_STMTJRNL_SPILL, SAVEPOINT_MEMORY_BYTES);
}

// The database's directory is the one place that is sure to be writable.
static void put_temporary_files_beside(const char *path) {
    static char directory[PATH_MAX];
    snprintf(directory, sizeof directory, "%s", path);
    sqlite3_temp_directory = dirname(directory);
}

static int veto_commit(void *user) {
    return !((store *)user)->committing;
}

static int wait_while_busy(void *user, int tries) {
    store *s = user;
    if (tries == BUSY_WARNING_TRIES)
        log_warn("another program has held the database's write lock for 5 s; commits wait for it");
    clock_sleep_ns(NS_PER_MS);
    return !s->stopping || tries < BUSY_WARNING_TRIES;
}

static sqlite3 *connect_to(const char *path, int flags, fault *f) {
    sqlite3 *db = NULL;
    if (sqlite3_open_v2(path, &db, flags | SQLITE_OPEN_NOMUTEX | SQLITE_OPEN_EXRESCODE, NULL) !=
        SQLITE_OK) {
        int cause = sqlite3_system_errno(db);
        fault_set(f, FAULT_SYSTEM, "%s", cause ? strerror(cause) : sqlite3_errmsg(db));
        sqlite3_close(db);
        return NULL;
    }
    sqlite3_busy_timeout(db, OPEN_TIMEOUT_MS);
    return db;
}

static sqlite3_file *wal_file(store *s) {
    sqlite3_file *wal = NULL;
    sqlite3_file_control(s->db, "main", SQLITE_FCNTL_JOURNAL_POINTER, &wal);
    return wal;
}

// A commit that was killed before its fsync is readable now, but would not survive a power cut.
static bool sync_what_was_left(store *s, fault *f) {
    sqlite3_file *wal = wal_file(s);
    if (wal->pMethods->xSync(wal, SQLITE_SYNC_NORMAL) != SQLITE_OK)
        return fault_set(f, FAULT_SYSTEM, "cannot sync its WAL");
    // After a failed fsync the kernel may have given up on those pages, so write them again. A full
    // disk or a reader can prevent this, and neither should keep the host from starting.
    sqlite3_wal_checkpoint_v2(s->db, "main", SQLITE_CHECKPOINT_PASSIVE, NULL, NULL);
    return true;
}

static bool prepare_file(store *s, fault *f) {
    if (sqlite3_db_readonly(s->db, "main"))
        return fault_set(f, FAULT_SYSTEM, "the file is not writable");
    if (!*store_path(s))
        return fault_set(f, FAULT_INVALID, "the database must be a file");
    bool needs_creating = false;
    sqlite3_db_config(s->db, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1, NULL);
    if (!schema_check(s->db, &needs_creating, f) || !guard_claim(&s->guard, store_path(s), f))
        return false;
    sqlite3_db_config(s->db, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 0, NULL);
    return query_script(s->db,
                        "PRAGMA synchronous = FULL; PRAGMA journal_mode = WAL;"
                        "PRAGMA foreign_keys = ON; PRAGMA secure_delete = OFF;"
                        "PRAGMA temp_store = FILE; PRAGMA cache_size = -8192;"
                        "PRAGMA journal_size_limit = 33554432",
                        f) &&
           (!needs_creating || schema_create(s->db, f)) &&
           query_script(s->db, "SELECT * FROM moonbean_format", f) && sync_what_was_left(s, f) &&
           guard_hold(&s->guard, store_path(s), f);
}

store *store_open(const char *path, fault *f) {
    store *s = NEW(store);
    s->guard = GUARD_NONE;
    pthread_mutex_init(&s->lock, NULL);
    fault cause = {0};
    s->db = connect_to(path, SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE, &cause);
    if (!s->db || !prepare_file(s, &cause)) {
        fault_set(f, cause.code, "cannot open the database %s: %s", path, cause.text);
        store_close(s);
        return NULL;
    }

    put_temporary_files_beside(store_path(s));
    sqlite3_commit_hook(s->db, veto_commit, s);
    sqlite3_busy_handler(s->db, wait_while_busy, s);

    s->checkpointer = checkpoint_attach(s->db);
    s->sql = sql_attach(s->db);
    s->queries = query_open(s->db, statements, COUNT_OF(statements));
    return s;
}

void store_close(store *s) {
    if (!s)
        return;
    checkpoint_detach(s->checkpointer);
    query_close(s->queries);
    if (s->sql)
        sql_detach(s->sql);
    guard_let_go(&s->guard);
    sqlite3_close(s->db);
    guard_close(&s->guard);
    gather_free(&s->gather);
    pthread_mutex_destroy(&s->lock);
    free(s);
}

const char *store_path(const store *s) {
    return sqlite3_db_filename(s->db, "main");
}

sqlite3 *store_connect(store *s, fault *f) {
    sqlite3 *db = connect_to(store_path(s), SQLITE_OPEN_READONLY, f);
    // Each commit empties a reader's cache, so a large one would be wasted.
    if (db && !query_script(db, "PRAGMA temp_store = MEMORY; PRAGMA cache_size = -512", f)) {
        sqlite3_close(db);
        return NULL;
    }
    return db;
}

void store_acquire(store *s) {
    pthread_mutex_lock(&s->lock);
    if (s->held) {
        int64_t since_ns = clock_monotonic_ns();
        waiter self = {.turn = PTHREAD_COND_INITIALIZER};
        DL_APPEND(s->waiters, &self);
        while (!self.granted)
            pthread_cond_wait(&self.turn, &s->lock);
        pthread_cond_destroy(&self.turn);
        histogram_add(&s->writer_wait, clock_monotonic_ns() - since_ns);
    } else {
        s->held = true;
        s->writer_wait.counts[0]++;
    }
    pthread_mutex_unlock(&s->lock);
}

bool store_borrow(store *s) {
    pthread_mutex_lock(&s->lock);
    bool taken = !s->held && s->in_transaction;
    s->held |= taken;
    pthread_mutex_unlock(&s->lock);
    return taken;
}

void store_release(store *s) {
    pthread_mutex_lock(&s->lock);
    waiter *next = s->waiters;
    if (next) {
        DL_DELETE(s->waiters, next);
        next->granted = true;
        pthread_cond_signal(&next->turn);
    } else {
        s->held = false;
    }
    pthread_mutex_unlock(&s->lock);
}

sqlite3 *store_db(store *s) {
    return s->db;
}

sql *store_sql(store *s) {
    return s->sql;
}

// Returns whether another program was there to leave a gap for.
static bool leave_gap(store *s) {
    int64_t now_ns = clock_monotonic_ns();
    bool writing = s->outside_write_ns && now_ns - s->outside_write_ns < WRITING_REMEMBERED_NS;
    int64_t every_ns = writing ? GAP_EVERY_WHEN_WRITING_NS : GAP_EVERY_NS;
    if (now_ns - s->ended_ns >= GAP_NS)
        s->last_gap_ns = now_ns;
    if (now_ns / every_ns == s->last_gap_ns / every_ns || !guard_shared_with_others(&s->guard))
        return false;
    // Long transactions make the period irregular, and then only a longer gap is sure to be found.
    int64_t gap_ns = MIN(MAX(GAP_NS, s->ended_ns - s->began_ns), LONGEST_GAP_NS);
    clock_sleep_ns(s->ended_ns + gap_ns - now_ns);
    s->last_gap_ns = clock_monotonic_ns();
    return true;
}

static void notice_outside_writes(store *s) {
    int64_t before = s->data_version;
    fault ignored;
    query_integer(s->queries, DATA_VERSION, NULL, &s->data_version, &ignored);
    if (before && before != s->data_version)
        s->outside_write_ns = clock_monotonic_ns();
}

bool store_begin(store *s, fault *f) {
    if (s->in_transaction)
        return !store_lost(s) ||
               fault_set(f, FAULT_SYSTEM, "a failed read rolled back the open transaction");
    bool left_gap = leave_gap(s);
    s->in_transaction = query_run(s->queries, BEGIN, NULL, f);
    s->began_ns = clock_monotonic_ns();
    if (s->in_transaction && left_gap)
        notice_outside_writes(s);
    return s->in_transaction;
}

bool store_lost(store *s) {
    return s->in_transaction && sqlite3_get_autocommit(s->db);
}

bool store_in_transaction(store *s) {
    return s->in_transaction;
}

bool store_savepoint(store *s, fault *f) {
    return query_run(s->queries, SAVEPOINT, NULL, f);
}

bool store_savepoint_end(store *s, bool keep, fault *f) {
    return (keep || query_run(s->queries, ROLLBACK_TO, NULL, f)) &&
           query_run(s->queries, RELEASE, NULL, f);
}

bool store_commit(store *s, fault *f) {
    int64_t since_ns = clock_monotonic_ns();
    s->committing = true;
    gather_begin(&s->gather, wal_file(s));
    bool committed = query_run(s->queries, COMMIT, NULL, f);
    gather_end(&s->gather);
    s->committing = false;
    if (!committed) {
        // A failed write leaves the WAL's commit record incomplete. After any other I/O error it
        // may be whole, and only recovery can tell.
        int code = sqlite3_extended_errcode(s->db);
        if ((code & 0xFF) == SQLITE_IOERR && code != SQLITE_IOERR_WRITE) {
            log_error("restarting, because it is unknown whether a commit was written: %s",
                      f->text);
            restart_now();
        }
        store_rollback(s);
        return false;
    }
    s->in_transaction = false;
    s->ended_ns = clock_monotonic_ns();
    pthread_mutex_lock(&s->lock);
    histogram_add(&s->commit_time, s->ended_ns - since_ns);
    pthread_mutex_unlock(&s->lock);
    return true;
}

void store_rollback(store *s) {
    fault f;
    if (!sqlite3_get_autocommit(s->db) && !query_run(s->queries, ROLLBACK, NULL, &f)) {
        log_error("restarting, because a transaction cannot be rolled back: %s", f.text);
        restart_now();
    }
    s->in_transaction = false;
    s->ended_ns = clock_monotonic_ns();
}

void store_stop_waiting(store *s) {
    s->stopping = true;
}

uint64_t store_room(store *s, sqlite3 *reader) {
    static const char *const free_bytes[] = {
        "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"};
    struct statvfs disk;
    if (statvfs(store_path(s), &disk) != 0)
        return UINT64_MAX;
    int64_t reusable = 0;
    if (reader) {
        fault ignored;
        query_set *queries = query_open(reader, free_bytes, 1);
        query_integer(queries, 0, NULL, &reusable, &ignored);
        query_close(queries);
    }
    return disk.f_bavail * disk.f_frsize + (uint64_t)reusable;
}

static uint64_t size_of(const char *path) {
    struct stat file;
    return stat(path, &file) == 0 ? (uint64_t)file.st_size : 0;
}

void store_read_status(store *s, store_status *out) {
    out->file_bytes = size_of(store_path(s));
    out->wal_bytes = size_of(sqlite3_filename_wal(store_path(s)));
    pthread_mutex_lock(&s->lock);
    out->commit_time = s->commit_time;
    out->writer_wait = s->writer_wait;
    pthread_mutex_unlock(&s->lock);
}
