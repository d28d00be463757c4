#include "store/peek_pool.h"

#include "base/descriptors.h"
#include "base/lock.h"
#include "base/memory.h"

#define MOST_IDLE 8

struct peek_pool {
    sqlite3 *(*connect)(void *user, fault *f);
    void *user;
    ranked_lock lock; // guards the rest
    pthread_cond_t returned[READ_HOLDING_WRITER];
    sql *idle[MOST_IDLE];
    size_t idle_count, borrowed;
};

peek_pool *peek_pool_open(sqlite3 *(*connect)(void *user, fault *f), void *user) {
    peek_pool *p = NEW(peek_pool);
    *p = (peek_pool){.connect = connect,
                     .user = user,
                     .lock = RANKED_LOCK(LOCK_LEAF),
                     .returned = {PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER}};
    return p;
}

static void disconnect(sql *reader) {
    sqlite3 *db = sql_db(reader);
    sql_detach(reader);
    sqlite3_close(db);
}

void peek_pool_close(peek_pool *p) {
    while (p->idle_count)
        disconnect(p->idle[--p->idle_count]);
    free(p);
}

static bool has_room(const peek_pool *p, read_kind kind) {
    size_t most = descriptors_readers();
    return kind == READ_HOLDING_WRITER || p->borrowed < (kind == READ_SLOW ? most * 3 / 4 : most);
}

sql *peek_pool_borrow(peek_pool *p, read_kind kind, fault *f) {
    lock_take(&p->lock);
    while (!has_room(p, kind))
        lock_wait(&p->returned[kind], &p->lock);
    p->borrowed++;
    sql *reader = p->idle_count ? p->idle[--p->idle_count] : NULL;
    lock_drop(&p->lock);
    if (reader)
        return reader;
    sqlite3 *db = p->connect(p->user, f);
    if (db)
        return sql_attach(db);
    peek_pool_return(p, NULL);
    return NULL;
}

void peek_pool_return(peek_pool *p, sql *reader) {
    lock_take(&p->lock);
    p->borrowed--;
    bool kept = reader && p->idle_count < MOST_IDLE;
    if (kept)
        p->idle[p->idle_count++] = reader;
    for (read_kind kind = READ_SLOW; kind < READ_HOLDING_WRITER; kind++)
        if (has_room(p, kind))
            pthread_cond_signal(&p->returned[kind]);
    lock_drop(&p->lock);
    if (reader && !kept)
        disconnect(reader);
}
