#include "session/dispatch.h"

#include "base/limit.h"
#include "base/memory.h"
#include "session/browser.h"
#include "session/intake.h"

#include <assert.h>
#include <utlist.h>

// Deliveries stop at this much output, until all of it has been written.
#define OUTPUT_BYTES ((size_t)128 << 10)
#define SPARE_HELD_MAX 4096

struct dispatch {
    const client *client;
    receipts *receipts;
    dispatch_target *hungry;  // those that may have something to deliver, in turn
    held_delivery *unwritten; // of ACK_WHEN_WRITTEN, oldest first
    uint64_t last_number;
    size_t held_bytes; // of unacknowledged deliveries
    size_t open_targets;
    bool stopped, failed;
};

struct dispatch_target {
    dispatch_target *prev, *next; // in `hungry`
    loop_task task;
    dispatch *dispatch;
    consumer *consumer; // it has one of these two
    browser *browser;
    ack_mode mode;
    int64_t credit; // how many more may be unacknowledged
    size_t held_bytes, window_bytes;
    held_delivery *unacknowledged;
    size_t references; // one for each held delivery, and one while it is open
    bool open, retired;
    bytes id, alias;
    char *doomed_queue; // it goes with the consumer, unless it has another
};

// It is in its target's `unacknowledged`, in `unwritten`, or in a list of decided ones.
struct held_delivery {
    held_delivery *prev, *next;
    dispatch_target *target;
    delivery *delivery;
    uint64_t number;
    uint64_t position; // of its end in the output
    uint32_t size;
    outcome result; // once decided
};

// For every session, as they all run on one thread.
static struct {
    held_delivery *first;
    size_t count;
} spare;

static held_delivery *new_held(void) {
    held_delivery *h = spare.first;
    if (!h)
        return memory_alloc(sizeof *h);
    spare.first = h->next;
    spare.count--;
    return h;
}

static void free_held(held_delivery *h) {
    if (spare.count == SPARE_HELD_MAX) {
        free(h);
        return;
    }
    LL_PREPEND(spare.first, h);
    spare.count++;
}

static void wake(dispatch_target *t) {
    if (!t->retired && !t->prev)
        DL_APPEND(t->dispatch->hungry, t);
}

static void rest(dispatch_target *t) {
    if (t->prev) // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see the links
        DL_DELETE(t->dispatch->hungry, t);
    t->prev = NULL;
}

void dispatch_submit(dispatch *d) {
    fault never;
    intake_submit_with(d->receipts, NULL, 0, &never);
}

static void unreference(dispatch_target *t) {
    if (--t->references)
        return;
    dispatch_submit(t->dispatch);
    if (t->consumer)
        consumer_detach(t->consumer);
    browser_close(t->browser);
    if (t->doomed_queue)
        broker_delete(t->dispatch->client->broker, bytes_of(t->doomed_queue), &(int64_t){0},
                      &(fault){0});
    free(t->doomed_queue);
    loop_cancel(&t->task);
    free((char *)t->id.ptr);
    free((char *)t->alias.ptr);
    free(t);
}

static void settle(const held_delivery *h, outcome result) {
    const client *c = h->target->dispatch->client;
    verdict v = {.outcome = result};
    if (result == OUTCOME_FAILED || result == OUTCOME_REJECTED) {
        v.reason = bytes_of(c->protocol->refused_reason);
    } else if (result == OUTCOME_DROPPED) {
        v.reason = bytes_of(c->protocol->dropped_reason);
    } else if (result == OUTCOME_RETURNED) {
        v.reason = bytes_of(c->protocol->returned_reason);
        // What waits in the output is still written, unless the connection has broken.
        v.seen = h->position <= c->peer->written || !c->peer->broken;
    }
    intake_add_settlement(h->delivery, v);
}

static void count_held(dispatch_target *t, const held_delivery *h, int change) {
    t->credit -= change;
    t->held_bytes += (size_t)change * h->size;
    t->dispatch->held_bytes += (size_t)change * h->size;
}

void dispatch_settle(const held_delivery *decided) {
    for (const held_delivery *h = decided; h; h = h->next)
        settle(h, h->result);
}

void dispatch_release(held_delivery *decided) {
    for (held_delivery *h = decided, *next; h; h = next) {
        next = h->next;
        unreference(h->target);
        free_held(h);
    }
}

static void settle_all(held_delivery *list, outcome result) {
    for (const held_delivery *h = list; h; h = h->next)
        settle(h, result);
    dispatch_release(list);
}

// Takes deliveries from the front of a list, as far as they have been written to the socket.
static held_delivery *take_written(const dispatch *d, held_delivery **list) {
    held_delivery *taken = NULL;
    while (*list && (*list)->position <= d->client->peer->written) {
        held_delivery *h = *list;
        // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see the links
        DL_DELETE(*list, h);
        DL_APPEND(taken, h);
    }
    return taken;
}

dispatch *dispatch_open(const client *c, receipts *r) {
    dispatch *d = NEW(dispatch);
    *d = (dispatch){.client = c, .receipts = r};
    return d;
}

void dispatch_close(dispatch *d) {
    assert(!d->open_targets);
    settle_all(d->unwritten, OUTCOME_RETURNED);
    free(d);
}

void dispatch_stop(dispatch *d) {
    d->stopped = true;
}

bool dispatch_failed(const dispatch *d) {
    return d->failed;
}

// Returns the number that it gave the delivery.
static uint64_t write_out(dispatch *d, const dispatch_target *t, const delivery *shown) {
    outgoing o = {.delivery = shown,
                  .subscription_id = t->id,
                  .destination =
                      t->alias.ptr ? t->alias : message_field(shown->message, FIELD_DESTINATION),
                  .number = ++d->last_number,
                  .awaits_ack = t->mode != ACK_WHEN_WRITTEN};
    d->client->protocol->deliver(d->client->peer, &o);
    return o.number;
}

static bool show_one(dispatch *d, dispatch_target *t) {
    const delivery *shown = NULL;
    fault f;
    browser_result result = browser_next(t->browser, &shown, &f);
    if (result == BROWSER_AGAIN) {
        loop_post(&t->task);
    } else if (result == BROWSER_FAILED) {
        d->stopped = d->failed = true;
        receipts_refuse(d->receipts, BYTES(""), &f);
        peer_update(d->client->peer);
    } else {
        write_out(d, t, shown);
        t->retired = result == BROWSER_END;
    }
    return result == BROWSER_MESSAGE;
}

static bool deliver_one(dispatch *d, dispatch_target *t) {
    bool room = t->credit > 0 && t->held_bytes < t->window_bytes;
    delivery *taken = room ? consumer_take(t->consumer) : NULL;
    if (!taken)
        return false;
    uint64_t number = write_out(d, t, taken);
    held_delivery *h = new_held();
    *h = (held_delivery){.target = t,
                         .delivery = taken,
                         .number = number,
                         .position = peer_position(d->client->peer),
                         .size = taken->message->size};
    t->references++;
    if (t->mode == ACK_WHEN_WRITTEN) {
        DL_APPEND(d->unwritten, h);
        return true;
    }
    DL_APPEND(t->unacknowledged, h);
    count_held(t, h, 1);
    return true;
}

void dispatch_proceed(dispatch *d) {
    peer *p = d->client->peer;
    if (d->unwritten) {
        settle_all(take_written(d, &d->unwritten), OUTCOME_ACKNOWLEDGED);
        dispatch_submit(d);
    }
    uint64_t before = d->last_number;
    while (d->hungry && !d->stopped && !p->broken && p->out.len < OUTPUT_BYTES &&
           d->held_bytes < limits.batch_bytes) {
        dispatch_target *t = d->hungry;
        rest(t);
        if (t->browser ? show_one(d, t) : deliver_one(d, t))
            wake(t);
    }
    // A consumer may be slow, as what waits for it is bounded.
    p->patient = d->open_targets > 0;
    if (d->last_number != before)
        peer_update(p);
}

// It runs on any thread, with the broker locked.
static void ready(void *user) {
    loop_post(&((dispatch_target *)user)->task);
}

static void on_ready(loop_task *task) {
    dispatch_target *t = CONTAINER_OF(task, dispatch_target, task);
    wake(t);
    dispatch_proceed(t->dispatch);
}

dispatch_target *dispatch_add(dispatch *d, const subscription_request *request,
                              consumer_options *options, fault *f) {
    dispatch_target *t = NEW(dispatch_target);
    *t = (dispatch_target){.task.run = on_ready,
                           .dispatch = d,
                           .mode = request->mode,
                           .credit = request->credit,
                           .window_bytes = request->window_bytes ? request->window_bytes : SIZE_MAX,
                           .references = 1,
                           .open = true};
    options->ready = ready;
    options->user = t;
    if (request->browses)
        t->browser = browser_open(d->client->broker, options->destination, request->selector, f);
    else
        t->consumer = consumer_attach(d->client->broker, options, f);
    if (!t->consumer && !t->browser) {
        free(t);
        return NULL;
    }
    char scratch[DESTINATION_SIZE];
    bytes alias = client_alias(options->destination, scratch);
    if (t->browser && !alias.ptr)
        alias = bytes_of(options->destination);
    if (t->consumer && request->auto_delete)
        t->doomed_queue = memory_text(bytes_of(options->destination));
    t->alias = (bytes){memory_text(alias), alias.len};
    t->id = (bytes){memory_text(request->id), request->id.len};
    d->open_targets++;
    wake(t);
    return t;
}

bool dispatch_retire(dispatch_target *t) {
    rest(t);
    t->retired = true;
    return consumer_retire(t->consumer);
}

size_t dispatch_unsettled(const dispatch_target *t) {
    return t->mode == ACK_WHEN_WRITTEN ? 0 : t->references - 1;
}

void dispatch_remove(dispatch_target *t, outcome unacknowledged) {
    dispatch *d = t->dispatch;
    rest(t);
    t->open = false;
    t->retired = true;
    d->open_targets--;
    d->held_bytes -= t->held_bytes;
    settle_all(take_written(d, &t->unacknowledged), unacknowledged);
    settle_all(t->unacknowledged, OUTCOME_RETURNED);
    t->unacknowledged = NULL;
    unreference(t);
}

held_delivery *dispatch_find_number(const dispatch_target *t, uint64_t number) {
    held_delivery *h = t->unacknowledged;
    while (h && h->number != number)
        h = h->next;
    return h;
}

held_delivery *dispatch_find_message(const dispatch_target *t, bytes message_id) {
    char text[MESSAGE_ID_SIZE];
    held_delivery *h = t->unacknowledged;
    while (h && !bytes_equal(message_id, message_id_text(h->delivery->message, text)))
        h = h->next;
    return h;
}

size_t dispatch_decide(held_delivery *last, outcome result, held_delivery **decided) {
    dispatch_target *t = last->target;
    size_t weight = 0;
    for (held_delivery *h = NULL; h != last;) {
        h = t->mode == ACK_CUMULATIVE ? t->unacknowledged : last;
        DL_DELETE(t->unacknowledged, h);
        DL_APPEND(*decided, h);
        h->result = result;
        count_held(t, h, -1);
        weight += sizeof *h + h->size;
    }
    wake(t);
    return weight;
}

static int by_number(const held_delivery *a, const held_delivery *b) {
    return (a->number > b->number) - (a->number < b->number);
}

void dispatch_restore(held_delivery *decided) {
    held_delivery *orphans = NULL;
    // Taking the newest first, each usually belongs at the very front of its list.
    DL_SORT(decided, by_number);
    while (decided) {
        held_delivery *h = decided->prev;
        dispatch_target *t = h->target;
        DL_DELETE(decided, h);
        if (!t->open) {
            DL_PREPEND(orphans, h);
            continue;
        }
        DL_INSERT_INORDER(t->unacknowledged, h, by_number);
        count_held(t, h, 1);
    }
    settle_all(orphans, OUTCOME_RETURNED);
}
