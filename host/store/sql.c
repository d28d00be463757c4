#include "store/sql.h"

#include "base/clock.h"
#include "base/limit.h"
#include "base/memory.h"
#include "store/spill_vfs.h"
#include "store/sql_fence.h"
#include "store/sql_memory.h"

#include <inttypes.h>
#include <limits.h>
#include <xxhash.h>

#define HASH_FUNCTION(key, len, hash) ((hash) = (unsigned)XXH3_64bits(key, len))
#include <uthash.h>

// Room for some thousands of ordinary statements.
#define CACHE_BYTES (8 << 20)
#define READERS_CACHE_BYTES (1 << 20)
// What the page cache, and a few sorts before they spill to files, add to a statement's memory.
#define WORKSPACE_BYTES (32 << 20)
#define READERS_WORKSPACE_BYTES (8 << 20)
#define NO_MEMORY_LIMIT (INT64_MAX / 2)
#define VALUE_BYTES (128 << 20)
#define STEPS_BETWEEN_CHECKS 1000

typedef struct {
    sqlite3_stmt *statement;
    size_t cost_bytes;
    bool writes;
    bool reused; // since eviction last passed over it
    UT_hash_handle hh;
    char text[];
} cached;

struct sql {
    sqlite3 *db;
    cached *cache; // oldest first
    size_t cache_bytes;
    cached *last;
    int value_bytes, host_value_bytes;
    bool only_reads;
    int64_t deadline_ns, memory_limit_bytes;
    // The rest describes the statement in use.
    sqlite3_stmt *statement;
    fence_mode mode; // open except inside prepare and step, so that the host's statements pass
    const atomic_bool *stop;
    const sql_observer *observer; // of a migration
    sql_budget budget;
    sql_error refusal;
};

static int authorize(void *user, int action, const char *first, const char *second,
                     const char *database, const char *trigger) {
    (void)trigger;
    sql *s = user;
    if (s->mode == FENCE_MIGRATION)
        s->observer->may(s->observer->user, action, first, second, database);
    return sql_fence_judge(s->mode, action, first, second, &s->refusal);
}

static int should_stop(void *user) {
    const sql *s = user;
    if (s->deadline_ns)
        return clock_monotonic_ns() > s->deadline_ns;
    return s->mode == FENCE_HANDLER && (s->budget.exceeded || (s->stop && atomic_load(s->stop)));
}

sql *sql_attach(sqlite3 *db) {
    sql *s = NEW(sql);
    s->db = db;
    s->only_reads = sqlite3_db_readonly(db, "main");
    s->memory_limit_bytes = NO_MEMORY_LIMIT;
    s->host_value_bytes = sqlite3_limit(db, SQLITE_LIMIT_LENGTH, -1);
    size_t wanted = limits.body_bytes * 4 > VALUE_BYTES ? limits.body_bytes * 4 : VALUE_BYTES;
    s->value_bytes = wanted < INT_MAX ? (int)wanted : INT_MAX;
    sqlite3_db_config(db, SQLITE_DBCONFIG_DEFENSIVE, 1, NULL);
    sqlite3_set_authorizer(db, authorize, s);
    sqlite3_progress_handler(db, STEPS_BETWEEN_CHECKS, should_stop, s);
    return s;
}

sqlite3 *sql_db(sql *s) {
    return s->db;
}

void sql_limit_memory(sql *s, size_t limit_bytes) {
    s->memory_limit_bytes = limit_bytes < NO_MEMORY_LIMIT ? (int64_t)limit_bytes : NO_MEMORY_LIMIT;
}

static void shrink_cache(sql *s, size_t to_bytes) {
    while (s->cache && s->cache_bytes > to_bytes) {
        cached *oldest = s->cache;
        HASH_DEL(s->cache, oldest); // NOLINT(clang-analyzer-unix.Malloc)
        if (oldest->reused) {
            oldest->reused = false;
            HASH_ADD_KEYPTR(hh, s->cache, oldest->text, oldest->hh.keylen, oldest);
            continue;
        }
        s->cache_bytes -= oldest->cost_bytes;
        s->last = NULL;
        sqlite3_finalize(oldest->statement);
        free(oldest);
    }
}

void sql_detach(sql *s) {
    if (!s)
        return;
    sql_finish(s);
    shrink_cache(s, 0);
    sqlite3_set_authorizer(s->db, NULL, NULL);
    sqlite3_progress_handler(s->db, 0, NULL, NULL);
    free(s);
}

static void raise_fence(sql *s, fence_mode mode) {
    s->mode = mode;
    s->refusal.code = SQLITE_OK;
    sqlite3_limit(s->db, SQLITE_LIMIT_LENGTH, s->value_bytes);
    if (mode == FENCE_HANDLER)
        sql_memory_charge(&s->budget);
}

// Returns the result of the call that ran inside the fence, and explains it if it is an error.
static int lower_fence(sql *s, int result, sql_error *error) {
    bool too_large = s->mode == FENCE_HANDLER && s->budget.exceeded;
    s->mode = FENCE_OPEN;
    sql_memory_charge(NULL);
    sqlite3_limit(s->db, SQLITE_LIMIT_LENGTH, s->host_value_bytes);
    if (result == SQLITE_OK || result == SQLITE_ROW || result == SQLITE_DONE)
        return result;
    if (s->refusal.code != SQLITE_OK)
        return (*error = s->refusal).code;
    if (too_large)
        return sql_error_set(error, SQLITE_NOMEM,
                             "the statement needs more memory than the listener's memoryLimit of "
                             "%" PRId64 " bytes",
                             s->memory_limit_bytes);
    if (result == SQLITE_FULL && s->only_reads)
        return sql_error_set(error, result, SPILL_FULL_REASON);
    if (result == SQLITE_TOOBIG)
        return sql_error_set(error, result, "a string, blob or row is longer than %d bytes",
                             s->value_bytes);
    return sql_error_set(error, sqlite3_extended_errcode(s->db), "%s", sqlite3_errmsg(s->db));
}

static bool check_text(bytes text, sql_error *error) {
    if (text.len > VALUE_BYTES)
        return !sql_error_set(error, SQLITE_TOOBIG, "the SQL is longer than %d bytes", VALUE_BYTES);
    // SQLite would stop there, and run what comes before as if it were everything.
    if (memchr(text.ptr, 0, text.len))
        return !sql_error_set(error, SQLITE_ERROR,
                              "the SQL holds a NUL byte: save it as UTF-8, and pass values as "
                              "parameters");
    return true;
}

// Takes the next statement off `*rest`, which is followed by a NUL. It is NULL at the end.
static bool prepare_next(sql *s, fence_mode mode, bytes *rest, sqlite3_stmt **statement,
                         sql_error *error) {
    *statement = NULL;
    while (!*statement && rest->len) {
        const char *tail = NULL;
        raise_fence(s, mode);
        int result =
            sqlite3_prepare_v3(s->db, rest->ptr, -1, SQLITE_PREPARE_PERSISTENT, statement, &tail);
        if (lower_fence(s, result, error) != SQLITE_OK)
            return false;
        *rest = bytes_after(*rest, (size_t)(tail - rest->ptr));
    }
    return true;
}

static sqlite3_stmt *prepare_only(sql *s, bytes text, sql_error *error) {
    sqlite3_stmt *statement = NULL, *second = NULL;
    if (!prepare_next(s, FENCE_HANDLER, &text, &statement, error))
        return NULL;
    if (!statement) {
        sql_error_set(error, SQLITE_ERROR, "the SQL holds no statement");
        return NULL;
    }
    if (prepare_next(s, FENCE_HANDLER, &text, &second, error) && !second)
        return statement;
    sqlite3_finalize(second);
    sqlite3_finalize(statement);
    sql_error_set(error, SQLITE_ERROR,
                  "the SQL holds more than one statement: make one call for each");
    return NULL;
}

static cached *add_to_cache(sql *s, bytes text, sql_error *error) {
    if (!check_text(text, error))
        return NULL;
    cached *c = memory_zeroed(sizeof *c + text.len + 1);
    memcpy(c->text, text.ptr, text.len);
    c->statement = prepare_only(s, (bytes){c->text, text.len}, error);
    if (!c->statement) {
        free(c);
        return NULL;
    }
    c->writes = !sqlite3_stmt_readonly(c->statement);
    c->cost_bytes = sizeof *c + text.len +
                    (size_t)sqlite3_stmt_status(c->statement, SQLITE_STMTSTATUS_MEMUSED, 0);
    shrink_cache(s, s->only_reads ? READERS_CACHE_BYTES : CACHE_BYTES);
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it cannot follow uthash's links
    HASH_ADD_KEYPTR(hh, s->cache, c->text, text.len, c);
    s->cache_bytes += c->cost_bytes;
    return c;
}

sqlite3_stmt *sql_start(sql *s, bytes text, const atomic_bool *stop, sql_error *error) {
    sql_finish(s);
    s->stop = stop;
    s->budget =
        (sql_budget){.left_bytes = s->memory_limit_bytes +
                                   (s->only_reads ? READERS_WORKSPACE_BYTES : WORKSPACE_BYTES)};
    cached *c = s->last;
    if (!c || !bytes_equal(text, (bytes){c->text, c->hh.keylen}))
        HASH_FIND(hh, s->cache, text.ptr, text.len, c);
    if (c)
        c->reused = true;
    else
        c = add_to_cache(s, text, error);
    if (!c)
        return NULL;
    s->last = c;
    if (c->writes && sqlite3_get_autocommit(s->db)) {
        sql_error_set(error, SQLITE_READONLY,
                      "ctx.db:peek only reads, and so does ctx.db:each: use ctx.db:exec or "
                      "ctx.db:query for a statement that writes");
        return NULL;
    }
    return s->statement = c->statement;
}

// A statement is prepared, and so authorized, again when the schema has changed.
static int step(sql *s, fence_mode mode, sqlite3_stmt *statement, sql_error *error) {
    raise_fence(s, mode);
    return lower_fence(s, sqlite3_step(statement), error);
}

int sql_step(sql *s, sql_error *error) {
    return step(s, FENCE_HANDLER, s->statement, error);
}

void sql_finish(sql *s) {
    if (!s->statement)
        return;
    sqlite3_reset(s->statement);
    sqlite3_clear_bindings(s->statement);
    s->statement = NULL;
}

void sql_set_deadline(sql *s, int64_t deadline_ns) {
    s->deadline_ns = deadline_ns;
}

bool sql_migrate(sql *s, bytes text, const sql_observer *observer, sql_error *error) {
    if (!check_text(text, error))
        return false;
    s->observer = observer;
    char *copy = memory_text(text);
    bytes rest = {copy, text.len};
    bool ok = true;
    while (ok && rest.len) {
        sqlite3_stmt *statement = NULL;
        ok = prepare_next(s, FENCE_MIGRATION, &rest, &statement, error);
        int result = statement ? SQLITE_ROW : SQLITE_DONE;
        observer->starts(observer->user);
        while (result == SQLITE_ROW)
            result = step(s, FENCE_MIGRATION, statement, error);
        sqlite3_finalize(statement);
        observer->ended(observer->user);
        ok = ok && result == SQLITE_DONE;
        // Short statements end before SQLite asks.
        if (ok && rest.len && should_stop(s))
            ok = !sql_error_set(error, SQLITE_INTERRUPT, "interrupted");
    }
    free(copy);
    return ok;
}

#define NAMED(name)                                                                                \
    { SQLITE_##name, #name }

const char *sql_code_name(int code) {
    // Extended codes come first. Those that are not here go by their primary code's name.
    static const struct {
        int code;
        const char *name;
    } names[] = {
        NAMED(CONSTRAINT_CHECK),
        NAMED(CONSTRAINT_DATATYPE),
        NAMED(CONSTRAINT_FOREIGNKEY),
        NAMED(CONSTRAINT_NOTNULL),
        NAMED(CONSTRAINT_PRIMARYKEY),
        NAMED(CONSTRAINT_ROWID),
        NAMED(CONSTRAINT_TRIGGER),
        NAMED(CONSTRAINT_UNIQUE),
        NAMED(CONSTRAINT_VTAB),
        NAMED(ABORT),
        NAMED(AUTH),
        NAMED(BUSY),
        NAMED(CANTOPEN),
        NAMED(CONSTRAINT),
        NAMED(CORRUPT),
        NAMED(FULL),
        NAMED(INTERRUPT),
        NAMED(IOERR),
        NAMED(LOCKED),
        NAMED(MISMATCH),
        NAMED(MISUSE),
        NAMED(NOMEM),
        NAMED(RANGE),
        NAMED(READONLY),
        NAMED(SCHEMA),
        NAMED(TOOBIG),
    };
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (names[i].code == code || names[i].code == (code & 0xff))
            return names[i].name;
    return "ERROR";
}
