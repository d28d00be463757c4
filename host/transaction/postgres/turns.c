#include "transaction/postgres/turns.h"

#include "base/clock.h"
#include "base/lock.h"
#include "base/memory.h"
#include "postgres/placeholders.h"

#include <sys/param.h>

#define SHORTEST_SPELL_NS (100 * NS_PER_MS)
#define LONGEST_SPELL_NS (10000 * NS_PER_MS)
#define SPELL_GROWTH 4
// One has the turn, and the next waits for it at the server.
#define MOST_IN_LINE 2
// A conflict during a turn is with another listener, or with a program that takes no turns.
#define CONFLICTS_BEFORE_WIDENING 2
#define CONFLICTS_BEFORE_STARVING 8
#define BRIEFLY_SQL "SET LOCAL lock_timeout = 250"
#define USUAL_WAIT_SQL "SET LOCAL lock_timeout TO DEFAULT"
#define WRITTEN_TABLES_SQL                                                                         \
    "SELECT 'LOCK ' || string_agg(DISTINCT c.oid::regclass::text, ', ') || ' IN EXCLUSIVE MODE'"   \
    " FROM pg_locks l JOIN pg_class c ON c.oid = l.relation WHERE l.pid = pg_backend_pid()"        \
    " AND l.mode IN ('RowExclusiveLock', 'RowShareLock') AND c.relkind IN ('r', 'p')"              \
    " AND has_table_privilege(c.oid, 'UPDATE, DELETE')"
// "moonturn"
#define DATABASE_KEY INT64_C(0x6d6f6f6e7475726e)

// A time during which turns of one kind are taken.
typedef struct {
    int64_t length_ns, until_ns;
} spell;

struct turns {
    int64_t key;
    ranked_lock lock; // protects the rest
    pthread_cond_t left;
    unsigned in_line;
    unsigned conflicts; // in a row, during turns
    char *table_lock;   // a statement for the next turn, or NULL
    spell spells[TURN_KINDS];
};

turns *turns_open(int64_t listener) {
    turns *all = NEW(turns);
    *all = (turns){listener, RANKED_LOCK(LOCK_LEAF), .left = PTHREAD_COND_INITIALIZER};
    return all;
}

void turns_close(turns *all) {
    pthread_cond_destroy(&all->left);
    free(all->table_lock);
    free(all);
}

static turn needed(const turns *all, turn least) {
    int64_t now_ns = clock_monotonic_ns();
    turn kind = TURN_IN_DATABASE;
    while (kind > least && all->spells[kind].until_ns <= now_ns)
        kind--;
    return kind;
}

turn turns_enter(turns *all, turn least) {
    lock_take(&all->lock);
    turn taken;
    while ((taken = needed(all, least)) && all->in_line == MOST_IN_LINE)
        lock_wait(&all->left, &all->lock);
    all->in_line += taken != TURN_NONE;
    if (!taken)
        pthread_cond_signal(&all->left); // the spell may be over for those who wait too
    lock_drop(&all->lock);
    return taken;
}

void turns_leave(turns *all, turn taken) {
    if (!taken)
        return;
    lock_take(&all->lock);
    all->in_line--;
    pthread_cond_signal(&all->left);
    lock_drop(&all->lock);
}

static char *swap_table_lock(turns *all, char *next) {
    lock_take(&all->lock);
    char *last = all->table_lock;
    all->table_lock = next;
    lock_drop(&all->lock);
    return last;
}

// Unlike a SELECT, this takes no snapshot.
static void lock_tables(turns *all, pg_connection *c) {
    char *sql = swap_table_lock(all, NULL);
    if (!sql)
        return;
    pg_send(c, BRIEFLY_SQL, PG_NO_VALUES);
    pg_send(c, sql, PG_NO_VALUES);
    pg_send(c, USUAL_WAIT_SQL, PG_NO_VALUES);
    free(sql);
}

#define LOCKS(listener, database)                                                                  \
    "SELECT pg_advisory_" listener "($1::int8), pg_advisory_" database "($2::int8)"

// A statement takes the transaction's snapshot before it waits for a lock, and would miss what the
// holder commits. So the session waits first, and then hands its locks to a fresh transaction. All
// of that goes in one flight, during which a pooler keeps the session.
void turns_begin(turns *all, turn taken, pg_connection *c, pg_isolation isolation) {
    static const struct {
        const char *wait, *hold, *let_go;
    } steps[] = {
        [TURN_NONE] = {.hold = LOCKS("xact_lock_shared", "xact_lock_shared")},
        [TURN_IN_LISTENER] = {LOCKS("lock", "lock_shared"), LOCKS("xact_lock", "xact_lock_shared"),
                              LOCKS("unlock", "unlock_shared")},
        [TURN_IN_DATABASE] = {LOCKS("lock", "lock"), LOCKS("xact_lock", "xact_lock"),
                              LOCKS("unlock", "unlock")},
    };
    pg_values keys = PG_VALUES(PG_INTEGER(all->key), PG_INTEGER(DATABASE_KEY));
    if (taken) {
        pg_begin(c, PG_READ_COMMITTED);
        if (taken == TURN_IN_DATABASE)
            pg_send(c, BRIEFLY_SQL, PG_NO_VALUES);
        pg_send(c, steps[taken].wait, keys);
        pg_send(c, "COMMIT", PG_NO_VALUES);
    }
    pg_begin(c, isolation);
    if (taken)
        lock_tables(all, c);
    pg_send(c, steps[taken].hold, keys);
    if (taken)
        pg_send(c, steps[taken].let_go, keys);
}

turn turns_narrow(turns *all, turn taken) {
    lock_take(&all->lock);
    all->spells[TURN_IN_DATABASE] = (spell){0};
    lock_drop(&all->lock);
    return MIN(taken, TURN_IN_LISTENER);
}

// One that follows closely on the last is longer.
static void begin_spell(spell *s) {
    int64_t now_ns = clock_monotonic_ns();
    if (now_ns < s->until_ns)
        return;
    bool recurs = s->until_ns && now_ns - s->until_ns < SHORTEST_SPELL_NS * SPELL_GROWTH;
    s->length_ns = recurs ? MIN(s->length_ns * SPELL_GROWTH, LONGEST_SPELL_NS) : SHORTEST_SPELL_NS;
    s->until_ns = now_ns + s->length_ns;
}

void turns_note_conflict(turns *all, turn taken, bool costly) {
    spell *widest = &all->spells[TURN_IN_DATABASE];
    lock_take(&all->lock);
    begin_spell(&all->spells[TURN_IN_LISTENER]);
    all->conflicts += taken != TURN_NONE;
    // If the widest turn is of no help, the others need not wait for it.
    if (taken == TURN_IN_DATABASE)
        *widest = (spell){0};
    else if (taken && costly)
        *widest = (spell){LONGEST_SPELL_NS, clock_monotonic_ns() + LONGEST_SPELL_NS};
    else if (taken && all->conflicts == CONFLICTS_BEFORE_WIDENING)
        begin_spell(widest);
    lock_drop(&all->lock);
}

void turns_note_commit(turns *all) {
    lock_take(&all->lock);
    all->conflicts = 0;
    lock_drop(&all->lock);
}

bool turns_starved(turns *all) {
    lock_take(&all->lock);
    bool starved = all->conflicts >= CONFLICTS_BEFORE_STARVING;
    lock_drop(&all->lock);
    return starved;
}

// The conflict does not name its table, but parsing the statement locks that.
void turns_note_tables(turns *all, pg_connection *c, bytes statement) {
    placeholders rewritten = {0};
    buffer script = {0};
    pg_rows *rows = NULL;
    pg_error e;
    if (placeholders_rewrite(statement, &rewritten)) {
        buffer_printf(&script, "BEGIN; PREPARE starved AS %.*s\n; DEALLOCATE starved%c",
                      (int)rewritten.sql.len, rewritten.sql.ptr, '\0');
        if (pg_script(c, script.ptr, &e))
            rows = pg_query(c, WRITTEN_TABLES_SQL, PG_NO_VALUES, &e);
        pg_rollback(c);
    }
    if (rows)
        free(swap_table_lock(all, memory_text(pg_bytes(rows, 0, 0))));
    pg_rows_free(rows);
    buffer_free(&script);
    placeholders_free(&rewritten);
}
