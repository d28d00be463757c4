#include "broker/delivery/steps.h"

#include "broker/agenda.h"
#include "broker/health.h"
#include "broker/queues/catalog.h"
#include "store/reader.h"

#include <semaphore.h>
#include <utlist.h>

// On the stack of a handler that waits for its commit.
typedef struct result {
    confirm confirm;
    step_owner owner;
    bytes name, content;
    bool lent;
    struct result **list; // the one that it is in
    struct result *prev, *next;
    sem_t done;
    const commit_proof *proof;
    fault *fault;
} result;

typedef struct {
    step_owner from, to;
    bool buried;
} handover;

typedef struct steps {
    // The broker's lock guards these two.
    bool any; // some queue `has_steps`
    result *waiting;
    // The rest is what the commit in progress writes.
    result *writing;
    ARRAY(handover) handovers;
    ARRAY(step_owner) finished;
} steps;

static void mark(queue *q) {
    q->has_steps = q->broker->steps->any = true;
}

static void mark_loaded(int64_t id, void *b) {
    queue *q = catalog_find_id(b, id);
    if (q)
        mark(q);
}

steps *steps_open(broker *b, fault *f) {
    b->steps = NEW(steps);
    if (step_table_load(store_steps(b->store), mark_loaded, b, f))
        return b->steps;
    free(b->steps);
    return NULL;
}

void steps_close(steps *s) {
    if (!s)
        return;
    free(s->handovers.items);
    free(s->finished.items);
    free(s);
}

// A topic's subscriptions can put letters with one message id in the same queue.
static step_owner owner_in(const queue *q, const message *m) {
    step_owner owner = {q->id, m->id};
    bytes letter = message_field(m, FIELD_LETTER_ID);
    if (letter.len == sizeof owner.message)
        memcpy(&owner.message, letter.ptr, letter.len);
    return owner;
}

static step_owner owner_of(const flight *fl) {
    return owner_in(fl->claim->queue, fl->delivery.message);
}

bool steps_letter_would_leave(broker *b, const delivery *d) {
    broker_lock(b);
    const lender *l = flight_lent(FLIGHT_OF(d)->claim->queue, d->message, &(loan_source){0});
    bool leaves = l && l->dead;
    broker_unlock(b);
    return leaves;
}

bool steps_read(broker *b, const delivery *d, step_visitor *visit, void *user, fault *f) {
    if (reader_each_step(b->reader, owner_of(FLIGHT_OF(d)), visit, user, f))
        return true;
    broker_lock(b);
    health_stall(b, f);
    broker_unlock(b);
    return false;
}

static void wake(result *r) {
    DL_DELETE(*r->list, r);
    sem_post(&r->done);
}

static void on_committed(confirm *c, const commit_proof *proof) {
    result *r = CONTAINER_OF(c, result, confirm);
    r->proof = proof;
    wake(r);
}

static void on_refused(confirm *c, const fault *why) {
    result *r = CONTAINER_OF(c, result, confirm);
    *r->fault = *why;
    wake(r);
}

bool steps_store(broker *b, const delivery *d, bytes name, bytes content, fault *f) {
    const flight *fl = FLIGHT_OF(d);
    result r = {{.committed = on_committed, .refused = on_refused},
                owner_of(fl),
                name,
                content,
                message_has(d->message, FIELD_SOURCE),
                &b->steps->waiting,
                .fault = f};
    sem_init(&r.done, 0, 0);
    broker_lock(b);
    bool works = health_works(b, f);
    if (works) {
        mark(fl->claim->queue);
        DL_APPEND(*r.list, &r);
        agenda_confirm(b, &r.confirm);
    }
    broker_unlock(b);
    while (works && sem_wait(&r.done) != 0)
        continue;
    sem_destroy(&r.done);
    // NOLINTNEXTLINE(clang-analyzer-core.StackAddressEscape): wake has taken it off the list
    return r.proof != NULL;
}

// A dead letter, and what is revived from one, keep the id of the message that they come from.
static void hand_over(broker *b, const output *out) {
    const message *m = out->message, *old = out->cause->delivery.message;
    if (memcmp(&m->id, &old->id, sizeof m->id) != 0)
        return;
    bytes name = message_field(m, message_has(m, FIELD_ROUTE) ? FIELD_ROUTE : FIELD_DESTINATION);
    destination_kind kind = destination_kind_of(name);
    bool made = kind == DESTINATION_QUEUE || kind == DESTINATION_INBOUND;
    queue *to = made ? catalog_ensure(b, name) : catalog_find(b, name);
    if (!to || kind == DESTINATION_TOPIC)
        return;
    mark(to);
    ARRAY_PUSH(b->steps->handovers,
               (handover){owner_of(out->cause), owner_in(to, m), message_has(m, FIELD_LETTER_ID)});
}

// A lent message that is let go of comes again with the same id, if its source can name it.
static bool comes_again(const flight *fl) {
    return fl->fate == FATE_RETRY ||
           (fl->fate == FATE_FORGET && message_has(fl->delivery.message, FIELD_IDENTITY));
}

void steps_take(broker *b, const settlements *settled) {
    steps *s = b->steps;
    if (!s->any)
        return;
    s->writing = s->waiting;
    s->waiting = NULL;
    for (result *r = s->writing; r; r = r->next)
        r->list = &s->writing;
    s->handovers.count = s->finished.count = 0;
    for (size_t i = 0; i < settled->outputs.count; i++) {
        const output *out = &settled->outputs.items[i];
        if (out->cause && out->cause->claim->queue->has_steps)
            hand_over(b, out);
    }
    for (const flight *fl = settled->first; fl; fl = fl->next)
        if (fl->claim->queue->has_steps && !comes_again(fl))
            ARRAY_PUSH(s->finished, owner_of(fl));
}

bool steps_write(broker *b, const queue_list *erasing, fault *f) {
    const steps *s = b->steps;
    step_table *table = store_steps(b->store);
    bool written = true;
    for (const result *r = s->writing; written && r; r = r->next)
        written = step_table_put(table, r->owner, r->name, r->content, r->lent, f);
    for (size_t i = 0; written && i < s->handovers.count; i++) {
        const handover *h = &s->handovers.items[i];
        written = step_table_move(table, h->from, h->to, h->buried, f);
    }
    for (size_t i = 0; written && i < s->finished.count; i++)
        written = step_table_delete(table, s->finished.items[i], f);
    for (size_t i = 0; written && i < erasing->count; i++)
        written = !erasing->items[i]->has_steps ||
                  step_table_delete_queue(table, erasing->items[i]->id, f);
    return written;
}
