#include "store/backup.h"

#include "base/buffer.h"
#include "base/clock.h"
#include "base/lock.h"
#include "base/memory.h"
#include "store/checkpoint.h"
#include "store/outbox_schema.h"
#include "store/query.h"
#include "store/schema.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

// Synced a little at a time, the copy never puts much in front of the host's own fsyncs.
#define PAGES_PER_SYNC 1024
#define BUSY_TIMEOUT_MS 5000
#define WAL_WAIT_MS 3000
#define WAL_POLL_MS 10
#define SAMPLE_ROWS "1000"

static bool system_fault(const char *path, fault *f) {
    fault_code code = errno == EEXIST   ? FAULT_CONFLICT
                      : errno == ENOSPC ? FAULT_NO_SPACE
                      : errno == EIO    ? FAULT_SYSTEM
                                        : FAULT_INVALID;
    return fault_set(f, code, "cannot write %s: %s", path, strerror(errno));
}

// The transaction holds the connection to one state, whatever is committed meanwhile.
static bool open_source(const char *path, sqlite3 **db, fault *f) {
    if (sqlite3_open_v2(path, db, SQLITE_OPEN_READONLY, NULL) == SQLITE_OK &&
        sqlite3_busy_timeout(*db, BUSY_TIMEOUT_MS) == SQLITE_OK &&
        query_script(*db, "BEGIN; SELECT count(*) FROM sqlite_schema", f))
        return true;
    return fault_set(f, FAULT_INVALID, "cannot read %s: %s", path, sqlite3_errmsg(*db));
}

// SQLite would take a journal that is left from another database for this one's.
static bool check_vacant(const char *target, fault *f) {
    static const char *const suffixes[] = {"", "-wal", "-journal"};
    buffer path = {0};
    bool vacant = true;
    for (size_t i = 0; vacant && i < COUNT_OF(suffixes); i++) {
        path.len = 0;
        buffer_printf(&path, "%s%s%c", target, suffixes[i], 0);
        vacant = lstat(path.ptr, &(struct stat){0}) != 0 ||
                 fault_set(f, FAULT_CONFLICT, "%s already exists, and a backup never overwrites",
                           path.ptr);
    }
    buffer_free(&path);
    return vacant;
}

static bool copy_pages(sqlite3 *source, const char *path, int file, fault *f) {
    sqlite3 *copy = NULL;
    sqlite3_backup *backup = NULL;
    if (sqlite3_open_v2(path, &copy, SQLITE_OPEN_READWRITE, NULL) == SQLITE_OK &&
        query_script(copy, "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF", f))
        backup = sqlite3_backup_init(copy, "main", source, "main");
    int result = backup ? SQLITE_OK : SQLITE_ERROR;
    bool synced = true;
    while (result == SQLITE_OK && synced) {
        result = sqlite3_backup_step(backup, PAGES_PER_SYNC);
        synced = fsync(file) == 0 || system_fault(path, f);
    }
    sqlite3_backup_finish(backup);
    if (synced && result == SQLITE_FULL)
        fault_set(f, FAULT_NO_SPACE, "the backup's disk is full");
    else if (synced && result != SQLITE_DONE)
        fault_set(f, FAULT_SYSTEM, "the backup failed: %s", sqlite3_errstr(result));
    sqlite3_close(copy);
    return synced && result == SQLITE_DONE;
}

// Network file systems cannot rename without replacing, and some others cannot link.
bool backup_publish(const char *partial, const char *target, fault *f) {
    if (renameat2(AT_FDCWD, partial, AT_FDCWD, target, RENAME_NOREPLACE) != 0 &&
        (errno != EINVAL || link(partial, target) != 0))
        return system_fault(target, f);
    char *copy = memory_text(bytes_of(target));
    int directory = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bool synced = (directory >= 0 && fsync(directory) == 0) || system_fault(target, f);
    if (directory >= 0)
        close(directory);
    free(copy);
    return synced;
}

static bool write_copy(sqlite3 *source, const char *target, uint64_t *size_bytes, fault *f) {
    buffer partial = {0};
    buffer_printf(&partial, "%s.partial-XXXXXX%c", target, 0);
    int file = mkostemp(partial.ptr, O_CLOEXEC);
    bool ok = file >= 0 ? copy_pages(source, partial.ptr, file, f) &&
                              backup_publish(partial.ptr, target, f)
                        : system_fault(target, f);
    if (file >= 0) {
        *size_bytes = (uint64_t)lseek(file, 0, SEEK_END);
        close(file);
        unlink(partial.ptr);
    }
    buffer_free(&partial);
    return ok;
}

// The backup before this one may have made it long, and a host needs a moment to empty it.
static void wait_for_short_wal(const char *source) {
    buffer path = {0};
    buffer_printf(&path, "%s-wal%c", source, 0);
    struct stat wal;
    for (int waited_ms = 0; waited_ms < WAL_WAIT_MS; waited_ms += WAL_POLL_MS) {
        if (stat(path.ptr, &wal) != 0 || wal.st_size <= WAL_LIMIT_BYTES)
            break;
        clock_sleep_ns(WAL_POLL_MS * NS_PER_MS);
    }
    buffer_free(&path);
}

bool backup_write(const char *source, const char *target, uint64_t *size_bytes, fault *f) {
    // Backups that overlapped would never let the WAL start again.
    static ranked_lock one_at_a_time = RANKED_LOCK(LOCK_BACKUP);
    if (!check_vacant(target, f))
        return false;
    lock_take(&one_at_a_time);
    wait_for_short_wal(source);
    sqlite3 *db = NULL;
    bool ok = open_source(source, &db, f) && write_copy(db, target, size_bytes, f);
    sqlite3_close(db);
    lock_drop(&one_at_a_time);
    return ok;
}

// Tables come first, so that no trigger sees the sample go in. Virtual tables make their own shadow
// tables. Of the host's rows, only the record of migrations matters.
static const char *const sampled_objects[] = {
    "SELECT s.sql, s.name,"
    " CASE WHEN s.name = 'moonbean_migrations' THEN -1"
    "  WHEN t.type = 'table' AND s.name NOT GLOB 'moonbean_*' THEN " SAMPLE_ROWS " ELSE 0 END,"
    " (SELECT group_concat(printf('\"%w\"', name)) FROM pragma_table_info(t.name)"
    "  WHERE t.type = 'table')"
    " FROM sqlite_schema AS s LEFT JOIN pragma_table_list AS t"
    "  ON t.name = s.name AND t.type <> 'view' AND s.type = 'table'"
    " WHERE s.sql IS NOT NULL AND s.name NOT GLOB 'sqlite_*' AND t.type IS NOT 'shadow'"
    " ORDER BY s.type <> 'table', s.type = 'trigger', s.rowid"};

typedef struct {
    sqlite3 *sample;
    fault *fault;
    bool failed;
} sampling;

// Fails only if the source cannot be read. A row that the sample will not take is left out.
static bool copy_rows(sqlite3_stmt *object, sqlite3 *sample, fault *f) {
    const unsigned char *table = sqlite3_column_text(object, 1);
    const unsigned char *columns = sqlite3_column_text(object, 3);
    sqlite3_stmt *select = NULL, *insert = NULL;
    char *text = sqlite3_mprintf("SELECT %s FROM \"%w\" LIMIT %d", columns, table,
                                 sqlite3_column_int(object, 2));
    sqlite3_prepare_v2(sqlite3_db_handle(object), text, -1, &select, NULL);
    sqlite3_free(text);
    sqlite3_str *builder = sqlite3_str_new(sample);
    sqlite3_str_appendf(builder, "INSERT INTO \"%w\" (%s) VALUES (?", table, columns);
    for (int i = 1; i < sqlite3_column_count(select); i++)
        sqlite3_str_appendall(builder, ", ?");
    sqlite3_str_appendall(builder, ")");
    text = sqlite3_str_finish(builder);
    sqlite3_prepare_v2(sample, text, -1, &insert, NULL);
    sqlite3_free(text);
    int result = SQLITE_DONE;
    while (select && insert && (result = sqlite3_step(select)) == SQLITE_ROW) {
        for (int i = 0; i < sqlite3_column_count(select); i++)
            sqlite3_bind_value(insert, i + 1, sqlite3_column_value(select, i));
        sqlite3_step(insert);
        sqlite3_reset(insert);
    }
    bool read = result == SQLITE_DONE || fault_set(f, FAULT_INVALID, "cannot read the table %s: %s",
                                                   table, sqlite3_errstr(result));
    sqlite3_finalize(select);
    sqlite3_finalize(insert);
    return read;
}

// An object that needs another program's functions or modules is left out: listeners cannot use it.
static bool copy_object(sqlite3_stmt *object, void *user) {
    sampling *s = user;
    const char *definition = (const char *)sqlite3_column_text(object, 0);
    if (sqlite3_exec(s->sample, definition, NULL, NULL, NULL) == SQLITE_OK &&
        sqlite3_column_int(object, 2))
        s->failed = !copy_rows(object, s->sample, s->fault);
    return !s->failed;
}

static bool fill_sample(const char *source, sqlite3 *sample, fault *f) {
    sqlite3 *db = NULL;
    bool ok = open_source(source, &db, f);
    query_set *queries = query_open(db, sampled_objects, COUNT_OF(sampled_objects));
    sampling s = {.sample = sample, .fault = f};
    ok = ok && query_each(queries, 0, NULL, copy_object, &s, f) && !s.failed;
    query_close(queries);
    sqlite3_close(db);
    return ok;
}

sqlite3 *backup_sample(const char *source, fault *f) {
    sqlite3 *sample = NULL;
    bool absent = !source || (access(source, F_OK) != 0 && errno == ENOENT);
    bool ok = sqlite3_open(":memory:", &sample) == SQLITE_OK || query_fault(sample, f);
    if (!ok || (!absent && !fill_sample(source, sample, f))) {
        sqlite3_close(sample);
        return NULL;
    }
    // Where a host has used the file, these are there already.
    sqlite3_exec(sample, schema_migrations_table, NULL, NULL, NULL);
    sqlite3_exec(sample, outbox_schema, NULL, NULL, NULL);
    return sample;
}
