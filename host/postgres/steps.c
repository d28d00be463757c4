// Whoever finds no exchange under way makes the next one, for all who are waiting.
#include "postgres/steps.h"

#include "base/lock.h"
#include "base/memory.h"
#include "postgres/visit.h"

#include <semaphore.h>

#define BYTES_AT_ONCE ((size_t)16 << 20)

#define EXCHANGE_SQL                                                                               \
    "SELECT * FROM moonbean.exchange_steps($1::int8, $2::bytea[], $3::int8[], $4::bytea[],"        \
    " $5::bytea[])"
#define FORGET_SQL "SELECT moonbean.forget_steps($1::int8, $2::bytea[])"

// On the stack of a worker that waits.
typedef struct {
    const message *message;
    int64_t keep_ms;
    bytes name, result; // absent for a read
    void (*visit)(bytes name, bytes result, void *user);
    void *user;
    fault *fault;
    sem_t woken; // with its answer, or to make the next exchange
    bool answered, succeeded;
} request;

typedef ARRAY(request *) request_list;

struct pg_steps {
    pg_server *server;
    int64_t listener;
    atomic_bool in_use;
    ranked_lock lock; // guards the rest
    request_list waiting;
    bool exchanging;
};

static _Atomic int64_t stored_here;

pg_steps *pg_steps_open(pg_server *server, int64_t listener) {
    pg_steps *s = NEW(pg_steps);
    *s = (pg_steps){server, listener, .lock = RANKED_LOCK(LOCK_LEAF)};
    return s;
}

void pg_steps_close(pg_steps *s) {
    free(s->waiting.items);
    free(s);
}

static bool exchange(pg_steps *s, const request_list *all, fault *f) {
    buffer ids = {0}, keeps = {0}, names = {0}, results = {0};
    pg_array_start(&ids, PG_BYTEA);
    pg_array_start(&keeps, PG_INT8);
    pg_array_start(&names, PG_BYTEA);
    pg_array_start(&results, PG_BYTEA);
    for (size_t i = 0; i < all->count; i++) {
        pg_array_add(&ids, pg_message_id(all->items[i]->message));
        pg_array_add_integer(&keeps, all->items[i]->keep_ms);
        pg_array_add(&names, all->items[i]->name);
        pg_array_add(&results, all->items[i]->result);
    }
    pg_rows *rows =
        pg_visit(s->server, NULL, EXCHANGE_SQL,
                 PG_VALUES(PG_INTEGER(s->listener), PG_BYTES(buffer_bytes(&ids)),
                           PG_BYTES(buffer_bytes(&keeps)), PG_BYTES(buffer_bytes(&names)),
                           PG_BYTES(buffer_bytes(&results))),
                 f);
    for (int row = 0; rows && row < pg_row_count(rows); row++) {
        const request *asker = all->items[pg_integer(rows, row, 0)];
        if (asker->visit)
            asker->visit(pg_bytes(rows, row, 1), pg_bytes(rows, row, 2), asker->user);
    }
    bool exchanged = rows != NULL;
    pg_rows_free(rows);
    buffer_free(&ids);
    buffer_free(&keeps);
    buffer_free(&names);
    buffer_free(&results);
    return exchanged;
}

// The caller's own request is the first that waits.
static void lead(pg_steps *s) {
    request_list taken = {0};
    lock_take(&s->lock);
    size_t size = 0;
    do {
        request *next = s->waiting.items[taken.count];
        ARRAY_PUSH(taken, next);
        size += next->result.len;
    } while (taken.count < s->waiting.count && size < BYTES_AT_ONCE);
    s->waiting.count -= taken.count;
    memmove(s->waiting.items, s->waiting.items + taken.count, s->waiting.count * sizeof(request *));
    lock_drop(&s->lock);
    fault f;
    bool succeeded = exchange(s, &taken, &f);
    for (size_t i = 0; i < taken.count; i++) {
        request *each = taken.items[i];
        each->answered = true;
        each->succeeded = succeeded;
        if (!succeeded)
            *each->fault = f;
        sem_post(&each->woken);
    }
    free(taken.items);
    lock_take(&s->lock);
    s->exchanging = s->waiting.count > 0;
    if (s->exchanging)
        sem_post(&s->waiting.items[0]->woken);
    lock_drop(&s->lock);
}

static bool ask(pg_steps *s, request *r) {
    s->in_use = true;
    sem_init(&r->woken, 0, 0);
    lock_take(&s->lock);
    ARRAY_PUSH(s->waiting, r);
    bool first = !s->exchanging;
    s->exchanging = true;
    lock_drop(&s->lock);
    while (!first && sem_wait(&r->woken) != 0)
        continue;
    if (!r->answered)
        lead(s);
    sem_destroy(&r->woken);
    return r->succeeded;
}

bool pg_steps_read(pg_steps *s, const message *m, int64_t keep_ms,
                   void (*visit)(bytes name, bytes result, void *user), void *user, fault *f) {
    return ask(s, &(request){m, keep_ms, .visit = visit, .user = user, .fault = f});
}

bool pg_steps_store(pg_steps *s, const message *m, bytes name, bytes result, fault *f) {
    bool stored = ask(s, &(request){m, PG_STEPS_KEPT_MS, name, result, .fault = f});
    stored_here += stored;
    return stored;
}

bool pg_steps_in_use(const pg_steps *s) {
    return s->in_use;
}

int64_t pg_steps_stored(void) {
    return stored_here;
}

void pg_steps_forget(pg_connection *c, int64_t listener, const message *const *messages,
                     size_t count) {
    buffer ids = {0};
    pg_array_start(&ids, PG_BYTEA);
    for (size_t i = 0; i < count; i++)
        pg_array_add(&ids, pg_message_id(messages[i]));
    pg_send(c, FORGET_SQL, PG_VALUES(PG_INTEGER(listener), PG_BYTES(buffer_bytes(&ids))));
    buffer_free(&ids);
}
