#include "store/scratch.h"

#include "base/buffer.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/restart.h"
#include "store/query.h"

#include <unistd.h>

#define FILTER_BITS 14
#define SWEEP_MEMBERS 2048

enum { ADD, REMOVE, FIRST, SWEEP };

static const char *const statements[] = {
    [ADD] = "INSERT OR IGNORE INTO sets VALUES (?, ?, ?)",
    [REMOVE] = "DELETE FROM sets WHERE owner = ? AND name = ? AND member = ?",
    [FIRST] = "SELECT member FROM sets WHERE owner = ? AND name = ? ORDER BY member",
    [SWEEP] = ("DELETE FROM sets WHERE owner = ?1 AND (name, member) IN"
               " (SELECT name, member FROM sets WHERE owner = ?1 LIMIT ?2) RETURNING name"),
};

struct scratch {
    buffer path;
    bool spare_disk;
    int64_t last_owner;
    // The rest is made when the first member is added.
    sqlite3 *db;
    query_set *queries;
    uint32_t *filter; // how many members have each hash of owner and name
    ARRAY(int64_t) discarded;
};

// The sets can be rebuilt from the database, and a fresh start does that.
static void must(bool succeeded, const fault *f) {
    if (!succeeded) {
        log_error("restarting, because the scratch file failed: %s", f->text);
        restart_now();
    }
}

scratch *scratch_open(const char *database_path) {
    scratch *s = NEW(scratch);
    buffer_printf(&s->path, "%s-scratch", database_path);
    unlink(s->path.ptr);
    return s;
}

void scratch_close(scratch *s) {
    if (!s)
        return;
    query_close(s->queries);
    sqlite3_close(s->db);
    unlink(s->path.ptr);
    buffer_free(&s->path);
    free(s->filter);
    free(s->discarded.items);
    free(s);
}

int64_t scratch_new_owner(scratch *s) {
    return ++s->last_owner;
}

static void set_spilling(scratch *s) {
    fault f;
    must(query_script(s->db,
                      s->spare_disk ? "PRAGMA cache_spill = 1000000000" : "PRAGMA cache_spill = 1",
                      &f),
         &f);
}

static void create(scratch *s) {
    fault f;
    int flags = SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_NOMUTEX;
    must(sqlite3_open_v2(s->path.ptr, &s->db, flags, NULL) == SQLITE_OK || query_fault(s->db, &f),
         &f);
    // One transaction that never commits: pages reach the file only when the cache is full.
    must(query_script(s->db,
                      "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
                      "PRAGMA secure_delete = OFF; PRAGMA temp_store = MEMORY;"
                      "PRAGMA cache_size = -8192; BEGIN;"
                      "CREATE TABLE sets (owner, name, member, PRIMARY KEY (owner, name, member))"
                      " WITHOUT ROWID",
                      &f),
         &f);
    set_spilling(s);
    s->queries = query_open(s->db, statements, COUNT_OF(statements));
    query_allow_under_locks(s->queries);
    s->filter = memory_zeroed(sizeof *s->filter << FILTER_BITS);
}

static uint32_t *counter(scratch *s, int64_t owner, int64_t name) {
    uint64_t mixed = ((uint64_t)owner + (uint64_t)name) * UINT64_C(0x9E3779B97F4A7C15);
    return &s->filter[mixed >> (64 - FILTER_BITS)];
}

static bool change(scratch *s, int statement, int64_t owner, int64_t name, int64_t member) {
    fault f;
    must(query_run(s->queries, statement, Q_ARGS(Q_INT(owner), Q_INT(name), Q_INT(member)), &f),
         &f);
    int changed = sqlite3_changes(s->db);
    *counter(s, owner, name) += (uint32_t)(statement == ADD ? changed : -changed);
    return changed;
}

bool scratch_add(scratch *s, int64_t owner, int64_t name, int64_t member) {
    if (!s->db)
        create(s);
    return change(s, ADD, owner, name, member);
}

bool scratch_remove(scratch *s, int64_t owner, int64_t name, int64_t member) {
    return s->db && *counter(s, owner, name) && change(s, REMOVE, owner, name, member);
}

int64_t scratch_first(scratch *s, int64_t owner, int64_t name) {
    int64_t member = -1;
    if (s->db && *counter(s, owner, name)) {
        fault f;
        must(query_integer(s->queries, FIRST, Q_ARGS(Q_INT(owner), Q_INT(name)), &member, &f), &f);
    }
    return member;
}

void scratch_discard(scratch *s, int64_t owner) {
    if (s->db)
        ARRAY_PUSH(s->discarded, owner);
}

static bool count_swept(sqlite3_stmt *row, void *user) {
    scratch *s = user;
    (*counter(s, s->discarded.items[s->discarded.count - 1], sqlite3_column_int64(row, 0)))--;
    return true;
}

bool scratch_sweep(scratch *s) {
    if (s->discarded.count == 0)
        return false;
    fault f;
    int64_t owner = s->discarded.items[s->discarded.count - 1];
    must(query_each(s->queries, SWEEP, Q_ARGS(Q_INT(owner), Q_INT(SWEEP_MEMBERS)), count_swept, s,
                    &f),
         &f);
    if (sqlite3_changes(s->db) < SWEEP_MEMBERS)
        s->discarded.count--;
    return s->discarded.count > 0;
}

void scratch_spare_disk(scratch *s, bool spare) {
    bool changed = s->spare_disk != spare;
    s->spare_disk = spare;
    if (changed && s->db)
        set_spilling(s);
}
