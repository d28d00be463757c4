#include "store/listener_state.h"

#include "base/memory.h"

#include <errno.h>
#include <unistd.h>

#define BUSY_TIMEOUT_MS 5000

enum { IS_USED, STATE };

static const char *const statements[] = {
    [IS_USED] = "SELECT count(*) FROM sqlite_schema WHERE name = 'moonbean_once'",
    // `owners` steps from one identity to the next, and so reads one key of each.
    [STATE] =
        "WITH RECURSIVE owners(name) AS (SELECT min(listener) FROM moonbean_once UNION ALL"
        "  SELECT (SELECT min(listener) FROM moonbean_once WHERE listener > name) FROM owners"
        "  WHERE name NOT NULL)"
        " SELECT 'once', name, NULL, NULL FROM owners WHERE name NOT NULL"
        " UNION ALL SELECT 'value', key, value, NULL FROM moonbean_values"
        "  WHERE key = 'listeners' OR key GLOB 'paused/*' OR key GLOB 'marks/*'"
        " UNION ALL SELECT 'queue', name, topic, depth FROM moonbean_queues WHERE name NOT NULL"
        // The hash of a strict consumer is odd, and that of a strict key even.
        " UNION ALL SELECT 'hold', name, holder_hash, NULL"
        "  FROM moonbean_retries INDEXED BY moonbean_retries_holding"
        "  JOIN moonbean_queues ON id = queue"
        "  WHERE (group_hash OR holder_hash) AND holder_hash & 1 AND name NOT NULL",
};

bool listener_state_read(sqlite3 *db, bool (*row)(sqlite3_stmt *, void *user), void *user,
                         fault *f) {
    query_set *queries = query_open(db, statements, COUNT_OF(statements));
    int64_t used = 0;
    bool read = query_integer(queries, IS_USED, NULL, &used, f) &&
                (!used || query_each(queries, STATE, NULL, row, user, f));
    query_close(queries);
    return read;
}

bool listener_state_read_file(const char *path, bool (*row)(sqlite3_stmt *, void *user), void *user,
                              fault *f) {
    if (access(path, F_OK) != 0 && errno == ENOENT)
        return true;
    sqlite3 *db = NULL;
    bool read = sqlite3_open_v2(path, &db, SQLITE_OPEN_READONLY, NULL) == SQLITE_OK &&
                        sqlite3_busy_timeout(db, BUSY_TIMEOUT_MS) == SQLITE_OK
                    ? listener_state_read(db, row, user, f)
                    : query_fault(db, f);
    sqlite3_close(db);
    return read;
}
