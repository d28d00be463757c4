#include "store/store.h"

#include "base/clock.h"
#include "base/lock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/restart.h"
#include "store/checkpoint.h"
#include "store/guard.h"
#include "store/once.h"
#include "store/query.h"
#include "store/rescue.h"
#include "store/schema.h"
#include "store/space.h"
#include "store/spill_vfs.h"
#include "store/vfs.h"

#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <sys/param.h>

// Other programs poll for the write lock, at worst every 100 ms. While one has the file open the
// host leaves gaps on a fixed grid, which slides past their polls by less than a gap's length.
#define GAP_NS (6 * NS_PER_MS)
#define LONGEST_GAP_NS (30 * NS_PER_MS)
#define GAP_EVERY_NS (95 * NS_PER_MS)
// For a while after one has written, the gaps come more often.
#define GAP_EVERY_WHEN_WRITING_NS (GAP_EVERY_NS / 3)
#define WRITING_REMEMBERED_NS (5000 * NS_PER_MS)
#define BUSY_WARNING_TRIES 5000
#define OPEN_TIMEOUT_MS 10000
// Commits look after the WAL themselves, unless there has been none for this long.
#define QUIET_NS (100 * NS_PER_MS)
#define HELD_WAL_WARNING_NS (3000 * NS_PER_MS)

enum { BEGIN, COMMIT, ROLLBACK, SAVEPOINT, RELEASE, ROLLBACK_TO, DATA_VERSION };

static const char *const statements[] = {
    [BEGIN] = "BEGIN IMMEDIATE",
    [COMMIT] = "COMMIT",
    [ROLLBACK] = "ROLLBACK",
    [SAVEPOINT] = "SAVEPOINT handler",
    [RELEASE] = "RELEASE handler",
    [ROLLBACK_TO] = "ROLLBACK TO handler",
    [DATA_VERSION] = "PRAGMA data_version",
};

struct store {
    guard guard;
    wal_pin pin;
    rescue *rescue;
    read_gate *gate;
    peek_pool *peeks;
    vfs_file *file; // the writer's
    atomic_bool stopping, committing;
    _Atomic uint64_t committed_bytes;  // the file's size once the WAL has been copied into it
    _Atomic uint32_t committed_frames; // the WAL's length after the host's last commit
    bool warned_of_held_wal;           // belongs to the thread that tends

    writer *writer;

    ranked_lock lock; // guards commit_time
    histogram commit_time;

    // The rest belongs to whoever holds the writer.
    sqlite3 *db;
    sql *sql;
    query_set *queries;
    once *once;
    timer_table *timers;
    step_table *steps;
    store_tally tally;
    commit_watch *watches;
    checkpointer *checkpointer;
    bool in_transaction, tending;
    int64_t began_ns, ended_ns, last_gap_ns, outside_write_ns;
    int64_t data_version;
};

__attribute__((constructor(200))) static void configure_sqlite(void) {
    // Counting allocations costs a global mutex on each one.
    sqlite3_config(SQLITE_CONFIG_MEMSTATUS, 0);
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
    // Only checkpoints come here at these times.
    if (s->committing || s->tending)
        return false;
    if (tries == BUSY_WARNING_TRIES)
        log_warn("another program has held the database's write lock for 5 s; commits wait for it");
    wal_pin_tend(&s->pin);
    clock_sleep_ns(NS_PER_MS);
    return !s->stopping || tries < BUSY_WARNING_TRIES;
}

static sqlite3 *connect_to(const char *path, int flags, fault *f) {
    sqlite3 *db = NULL;
    const char *vfs = flags & SQLITE_OPEN_READWRITE ? vfs_name() : spill_vfs_name();
    if (sqlite3_open_v2(path, &db, flags | SQLITE_OPEN_NOMUTEX | SQLITE_OPEN_EXRESCODE, vfs) !=
        SQLITE_OK) {
        int cause = sqlite3_system_errno(db);
        fault_set(f, FAULT_SYSTEM, "%s", cause ? strerror(cause) : sqlite3_errmsg(db));
        sqlite3_close(db);
        return NULL;
    }
    sqlite3_busy_timeout(db, OPEN_TIMEOUT_MS);
    return db;
}

static sqlite3 *connect_again(store *s, int flags, const char *settings, fault *f) {
    sqlite3 *db = connect_to(store_path(s), flags, f);
    if (db && !query_script(db, settings, f)) {
        sqlite3_close(db);
        return NULL;
    }
    return db;
}

// SQLite answers with the mode that it is left in, and reports no error if that is another.
static bool enter_wal_mode(store *s, fault *f) {
    sqlite3_stmt *pragma = NULL;
    bool answered =
        (sqlite3_prepare_v2(s->db, "PRAGMA journal_mode = WAL", -1, &pragma, NULL) == SQLITE_OK &&
         sqlite3_step(pragma) == SQLITE_ROW) ||
        query_fault(s->db, f);
    bool entered = answered && (bytes_equal(query_bytes(pragma, 0), BYTES("wal")) ||
                                fault_set(f, FAULT_SYSTEM, "its file system cannot hold a WAL"));
    return (sqlite3_finalize(pragma) == SQLITE_OK || query_fault(s->db, f)) && entered;
}

// A commit that was killed before its fsync is readable now, but would not survive a power cut.
static bool sync_what_was_left(store *s, fault *f) {
    sqlite3_file *wal = NULL;
    sqlite3_file_control(s->db, "main", SQLITE_FCNTL_JOURNAL_POINTER, &wal);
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
    if (!rescue_look_for_copies(store_path(s), f) || !schema_check(s->db, &needs_creating, f) ||
        !guard_claim(&s->guard, store_path(s), f))
        return false;
    sqlite3_db_config(s->db, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 0, NULL);
    return query_script(s->db, "PRAGMA synchronous = FULL", f) && enter_wal_mode(s, f) &&
           query_script(s->db,
                        "PRAGMA foreign_keys = ON; PRAGMA secure_delete = OFF;"
                        "PRAGMA temp_store = FILE; PRAGMA cache_size = -8192;"
                        "PRAGMA journal_size_limit = " TEXT_OF(WAL_LIMIT_BYTES),
                        f) &&
           (!needs_creating || schema_create(s->db, f)) &&
           query_script(s->db, "SELECT * FROM moonbean_format", f) && guard_hold(&s->guard, f);
}

static bool start_upkeep(store *s, fault *f) {
    s->file = vfs_file_of(s->db);
    s->pin = (wal_pin){.guard = &s->guard, .lock = RANKED_LOCK(LOCK_LEAF)};
    vfs_set_pin(s->file, &s->pin);
    if (!sync_what_was_left(s, f))
        return false;
    // Reading opens its WAL now, while the name is sure to lead there.
    sqlite3 *second = connect_again(s, SQLITE_OPEN_READWRITE,
                                    "PRAGMA synchronous = FULL; PRAGMA user_version", f);
    if (!second)
        return false;
    sqlite3_busy_timeout(second, 0);
    s->checkpointer = checkpoint_attach(s->db, second, s->gate, &s->pin, f);
    s->rescue = s->checkpointer ? rescue_open(&s->guard, f) : NULL;
    return s->rescue != NULL;
}

static void note_committed_size(store *s) {
    wal_header header = vfs_index(s->file).header;
    s->committed_frames = header.frames;
    s->committed_bytes = header.frames ? header.database_pages * wal_page_bytes(&header) : 0;
}

static void save_data(store *s, bool last_chance) {
    // A commit that begins from now on fails its own check.
    while (s->committing)
        clock_sleep_ns(NS_PER_MS);
    rescue_save(s->rescue, s->checkpointer, last_chance);
}

static sqlite3 *connect_for_peek(void *s, fault *f) {
    return store_connect(s, f);
}

store *store_open(const char *path, fault *f) {
    store *s = NEW(store);
    s->gate = read_gate_new();
    s->writer = writer_open();
    s->peeks = peek_pool_open(connect_for_peek, s);
    s->lock = (ranked_lock)RANKED_LOCK(LOCK_LEAF);
    fault cause = {0};
    s->db = connect_to(path, SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE, &cause);
    if (!s->db || !prepare_file(s, &cause) || !start_upkeep(s, &cause)) {
        fault_set(f, cause.code, "cannot open the database %s: %s", path, cause.text);
        store_close(s);
        return NULL;
    }

    put_temporary_files_beside(store_path(s));
    space_delete_copy(store_path(s));
    sqlite3_commit_hook(s->db, veto_commit, s);
    sqlite3_busy_handler(s->db, wait_while_busy, s);

    note_committed_size(s);
    s->sql = sql_attach(s->db);
    s->once = once_open(s->db);
    s->timers = timer_table_open(s->db, &s->tally);
    s->steps = step_table_open(s->db, &s->tally);
    s->queries = query_open(s->db, statements, COUNT_OF(statements));
    return s;
}

void store_close(store *s) {
    if (!s)
        return;
    peek_pool_close(s->peeks);
    bool halted = s->rescue && !store_check_files(s, &(fault){0});
    if (halted)
        save_data(s, true);
    checkpoint_detach(s->checkpointer);
    query_close(s->queries);
    once_close(s->once);
    timer_table_close(s->timers);
    step_table_close(s->steps);
    if (s->sql)
        sql_detach(s->sql);
    // Folding the WAL away ends by deleting whichever files have its name and the index's.
    if (!halted)
        guard_let_go(&s->guard);
    sqlite3_close(s->db);
    rescue_close(s->rescue);
    guard_close(&s->guard);
    read_gate_free(s->gate);
    writer_close(s->writer);
    free(s);
}

const char *store_path(const store *s) {
    return sqlite3_db_filename(s->db, "main");
}

sqlite3 *store_connect(store *s, fault *f) {
    if (!store_check_files(s, f))
        return NULL;
    // Each commit empties a reader's cache, so a large one would be wasted.
    return connect_again(s, SQLITE_OPEN_READONLY,
                         "PRAGMA temp_store = FILE; PRAGMA cache_size = -512", f);
}

peek_pool *store_peeks(store *s) {
    return s->peeks;
}

read_gate *store_gate(store *s) {
    return s->gate;
}

bool store_wal_awaits_readers(store *s) {
    return checkpoint_emptying_ns(s->checkpointer) != 0;
}

bool store_check_files(store *s, fault *f) {
    return rescue_check(s->rescue, f);
}

writer *store_writer(store *s) {
    return s->writer;
}

void store_acquire(store *s) {
    writer_take_first(s->writer);
}

static bool take_if_free(store *s, bool in_transaction) {
    if (!writer_try(s->writer))
        return false;
    if (s->in_transaction == in_transaction)
        return true;
    writer_release(s->writer);
    return false;
}

bool store_borrow(store *s) {
    return take_if_free(s, true);
}

void store_release(store *s) {
    writer_release(s->writer);
}

sqlite3 *store_db(store *s) {
    return s->db;
}

once *store_once(store *s) {
    return s->once;
}

timer_table *store_timers(store *s) {
    return s->timers;
}

step_table *store_steps(store *s) {
    return s->steps;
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

static bool open_transaction(store *s, fault *f) {
    if (rescue_halted(s->rescue))
        return store_check_files(s, f);
    bool left_gap = leave_gap(s);
    s->in_transaction = query_run(s->queries, BEGIN, NULL, f);
    s->began_ns = clock_monotonic_ns();
    if (s->in_transaction && left_gap)
        notice_outside_writes(s);
    return s->in_transaction;
}

bool store_begin(store *s, fault *f) {
    return (s->in_transaction || open_transaction(s, f)) &&
           (!store_lost(s) ||
            fault_set(f, FAULT_SYSTEM, "a failed read rolled back the open transaction"));
}

bool store_lost(store *s) {
    return s->in_transaction && sqlite3_get_autocommit(s->db);
}

bool store_in_transaction(store *s) {
    return s->in_transaction;
}

bool store_savepoint(store *s, fault *f) {
    tally_savepoint(&s->tally);
    return query_run(s->queries, SAVEPOINT, NULL, f);
}

bool store_savepoint_end(store *s, bool keep, fault *f) {
    if (!keep)
        tally_undo_savepoint(&s->tally);
    return (keep || query_run(s->queries, ROLLBACK_TO, NULL, f)) &&
           query_run(s->queries, RELEASE, NULL, f);
}

// A failed write leaves the WAL's commit record incomplete. After any other I/O error, or a lack of
// memory, it may be whole, and only recovery can tell.
static void restart_if_commit_is_unknown(int code, const fault *f) {
    if (((code & 0xFF) == SQLITE_IOERR && code != SQLITE_IOERR_WRITE) || code == SQLITE_NOMEM) {
        log_error("restarting, because it is unknown whether a commit was written: %s", f->text);
        restart_now();
    }
}

void store_watch_commit(store *s, commit_watch *w) {
    *w = (commit_watch){.next = s->watches};
    s->watches = w;
}

static void end_transaction(store *s, bool committed) {
    for (; s->watches; s->watches = s->watches->next) {
        s->watches->ended = true;
        s->watches->committed = committed;
    }
    tally_end_transaction(&s->tally, committed);
    s->in_transaction = false;
    s->ended_ns = clock_monotonic_ns();
}

bool store_commit(store *s, fault *f) {
    int64_t since_ns = clock_monotonic_ns();
    s->committing = true;
    // What happens to the files after this check might as well have happened after the confirms.
    if (!store_check_files(s, f)) {
        s->committing = false;
        store_rollback(s);
        return false;
    }
    vfs_set_committing(s->file, true);
    bool committed = query_run(s->queries, COMMIT, NULL, f);
    vfs_set_committing(s->file, false);
    s->committing = false;
    if (!committed) {
        restart_if_commit_is_unknown(sqlite3_extended_errcode(s->db), f);
        store_rollback(s);
        return false;
    }
    note_committed_size(s);
    end_transaction(s, true);
    lock_take(&s->lock);
    histogram_add(&s->commit_time, s->ended_ns - since_ns);
    lock_drop(&s->lock);
    return true;
}

void store_rollback(store *s) {
    fault f;
    if (!sqlite3_get_autocommit(s->db) && !query_run(s->queries, ROLLBACK, NULL, &f)) {
        log_error("restarting, because a transaction cannot be rolled back: %s", f.text);
        restart_now();
    }
    end_transaction(s, false);
}

bool store_replace(store *s, sqlite3 *copy, bool (*is_current)(void *user, fault *f), void *user,
                   fault *f) {
    sqlite3_backup *backup = sqlite3_backup_init(s->db, "main", copy, "main");
    if (!backup)
        return query_fault(s->db, f);
    int result = sqlite3_backup_step(backup, 0); // takes the write lock
    s->committing = true;
    bool wanted = result != SQLITE_OK || (store_check_files(s, f) && is_current(user, f));
    if (wanted && result == SQLITE_OK)
        result = sqlite3_backup_step(backup, -1);
    s->committing = false;
    sqlite3_backup_finish(backup);
    if (result != SQLITE_DONE) {
        if (wanted)
            query_fault(s->db, f);
        restart_if_commit_is_unknown(result, f);
        return false;
    }
    note_committed_size(s);
    s->tending = true;
    checkpoint_empty_wal(s->checkpointer);
    s->tending = false;
    return true;
}

void store_stop_waiting(store *s) {
    s->stopping = true;
}

bool store_stopping(store *s) {
    return s->stopping;
}

uint64_t store_room(store *s, sqlite3 *reader) {
    return space_left(&s->guard, s->committed_bytes, reader);
}

static bool tend_wal(store *s, uint64_t missing_bytes) {
    uint64_t wal_bytes = space_used(&s->guard, FILE_WAL);
    // A WAL of the usual size is kept unless it makes the difference, since handlers need it to
    // drain a full disk.
    bool needed = missing_bytes > 0 && missing_bytes <= wal_bytes;
    // Other programs' commits cannot restart it, so the host does that for them.
    uint32_t frames = guard_read_index(&s->guard).header.frames;
    bool overdue = wal_bytes > WAL_LIMIT_BYTES ||
                   (frames >= SMALL_WAL_FRAMES && frames != s->committed_frames);
    if (!needed && !overdue && !checkpoint_emptying_ns(s->checkpointer))
        return false;
    if (!take_if_free(s, false))
        return true;
    s->tending = true;
    bool more = (!needed && clock_monotonic_ns() - s->ended_ns < QUIET_NS) ||
                checkpoint_empty_wal(s->checkpointer);
    s->tending = false;
    store_release(s);
    return more;
}

static bool wal_is_held(store *s, fault *why) {
    int64_t held_ns = checkpoint_emptying_ns(s->checkpointer);
    if (held_ns >= HELD_WAL_WARNING_NS)
        space_explain_wal(&s->guard, held_ns, checkpoint_failure(s->checkpointer), why);
    return held_ns >= HELD_WAL_WARNING_NS;
}

bool store_tend(store *s, uint64_t missing_bytes) {
    if (rescue_halted(s->rescue)) {
        save_data(s, false);
        return false;
    }
    if (guard_renew_lock(&s->guard))
        log_warn("%s was deleted or replaced, and is locked again", s->guard.paths[FILE_LOCK]);
    wal_pin_tend(&s->pin);
    bool more = tend_wal(s, missing_bytes);
    fault why;
    bool held = wal_is_held(s, &why);
    if (held && !s->warned_of_held_wal)
        log_warn("%s", why.text);
    else if (!held && s->warned_of_held_wal)
        log_info("the WAL has been emptied");
    s->warned_of_held_wal = held;
    return more;
}

void store_read_status(store *s, store_status *out) {
    out->file_bytes = space_used(&s->guard, FILE_DATABASE);
    out->wal_bytes = space_used(&s->guard, FILE_WAL);
    if (store_check_files(s, &out->halt))
        wal_is_held(s, &out->held_wal);
    lock_take(&s->lock);
    out->commit_time = s->commit_time;
    lock_drop(&s->lock);
    out->writer_wait = writer_waits(s->writer);
    for (tally_kind kind = 0; kind < TALLY_KINDS; kind++)
        out->tally[kind] = s->tally.committed[kind];
}
