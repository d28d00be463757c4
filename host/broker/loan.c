#include "broker/loan.h"

#include "broker/delivery/cursor.h"
#include "broker/delivery/gates.h"
#include "broker/delivery/route.h"
#include "broker/queues/catalog.h"
#include "broker/walk.h"

#include <assert.h>
#include <sys/param.h>
#include <utlist.h>

struct loan {
    broker *broker;
    queue *queue;
    lender lender;
};

loan *loan_open(broker *b, const char *queue, void (*done)(void *user, uint64_t token, loan_result),
                void *user) {
    loan *l = NEW(loan);
    l->broker = b;
    l->lender = (lender){.done = done, .user = user};
    arc4random_buf(&l->lender.id, sizeof l->lender.id);
    broker_lock(b);
    l->queue = catalog_ensure(b, bytes_of(queue));
    LL_PREPEND(outlet_of(l->queue)->lenders, &l->lender);
    broker_unlock(b);
    return l;
}

void loan_report_attempts(loan *l, void (*spent)(void *user, uint64_t token, unsigned attempts)) {
    l->lender.spent = spent;
}

void loan_report_retries(loan *l, void (*retrying)(void *user, uint64_t token, unsigned attempts)) {
    l->lender.retrying = retrying;
}

void loan_take_letters(loan *l, void (*dead)(void *user, uint64_t token, message *letter)) {
    l->lender.dead = dead;
}

void loan_lend(loan *l, message **messages, size_t count) {
    for (size_t i = 0; i < count; i++) {
        bytes source = message_field(messages[i], FIELD_SOURCE);
        assert(source.len == sizeof(loan_source));
        memcpy((char *)source.ptr + offsetof(loan_source, lender), &l->lender.id,
               sizeof l->lender.id);
    }
    broker_lock(l->broker);
    for (size_t i = 0; i < count; i++)
        route_to(l->queue, messages[i]);
    broker_unlock(l->broker);
}

void loan_hand_back(loan *l) {
    // Between the steps, a consumer could take a message whose predecessor has just been let go.
    broker_lock(l->broker);
    l->queue->outlet->holdups++;
    broker_unlock(l->broker);
    walk w = {queue_name(l->queue), WALK_HAND_BACK, .limit = SIZE_MAX};
    fault stalled; // what a failed commit leaves is found by the next call
    while (walk_step(l->broker, &w, &stalled) && !w.finished) {
    }
    broker_lock(l->broker);
    l->queue->outlet->holdups--;
    cursor_wake(l->queue);
    broker_unlock(l->broker);
}

size_t loan_set_aside(loan *l) {
    broker_lock(l->broker);
    size_t count = (size_t)l->queue->saved.retrying;
    for (const cursor *k = outlet_cursors(l->queue); k; k = k->sibling) {
        size_t by_key = k->siding ? siding_count(k->siding) : 0;
        count += count || by_key ? MAX(k->parked, by_key) : 0;
    }
    count += (size_t)l->queue->outlet->gathered;
    broker_unlock(l->broker);
    return count;
}

loan_holds loan_read_holds(loan *l) {
    broker_lock(l->broker);
    const cursor *k = outlet_cursors(l->queue);
    loan_holds holds = k ? gates_loan_holds(k->consumers) : (loan_holds){0};
    broker_unlock(l->broker);
    return holds;
}

static void release_followers(loan *l, size_t index) {
    awaited_letter a = l->lender.awaited.items[index];
    ARRAY_REMOVE(l->lender.awaited, index);
    cursor_release(l->queue, a.group, a.holder, a.place);
}

void loan_end_letter(loan *l, uint64_t token) {
    broker_lock(l->broker);
    size_t index = 0;
    while (index < l->lender.awaited.count && l->lender.awaited.items[index].token != token)
        index++;
    if (index < l->lender.awaited.count)
        release_followers(l, index);
    broker_unlock(l->broker);
}

void loan_close(loan *l) {
    broker_lock(l->broker);
    while (l->lender.awaited.count)
        release_followers(l, l->lender.awaited.count - 1);
    free(l->lender.awaited.items);
    LL_DELETE(l->queue->outlet->lenders, &l->lender);
    broker_unlock(l->broker);
    free(l);
}
