#include "session/subscriptions.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "session/intake.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <uthash.h>
#include <utlist.h>

#define SUBSCRIPTIONS_MAX 4096
#define DRAIN_CHECK_MS 250

typedef struct subscription {
    UT_hash_handle hh;
    struct subscription *prev, *next; // in `draining`
    dispatch_target *target;
    bool implicit; // a reply-to made it
    bool browses, disposable;
    char *durable_name;  // the broker's, or NULL
    size_t unsettled;    // while it drains: how many it was last seen to hold,
    int64_t progress_ms; // and since when
    char source[DESTINATION_SIZE];
    char id[];
} subscription;

struct subscriptions {
    client *client;
    dispatch *dispatch;
    subscription *table; // by id
    subscription *draining;
    struct event *timer; // made when one first drains
};

subscriptions *subscriptions_open(client *c, dispatch *d) {
    subscriptions *all = NEW(subscriptions);
    *all = (subscriptions){.client = c, .dispatch = d};
    return all;
}

void subscriptions_close(subscriptions *all) {
    assert(!all->table);
    if (all->timer)
        event_free(all->timer);
    free(all);
}

static subscription *find(const subscriptions *all, bytes id) {
    subscription *sub = NULL;
    if (id.ptr)
        HASH_FIND(hh, all->table, id.ptr, id.len, sub);
    return sub;
}

static subscription *find_by_source(const subscriptions *all, const char *source) {
    subscription *sub = all->table;
    while (sub && (sub->prev || strcmp(sub->source, source) != 0))
        sub = sub->hh.next;
    return sub;
}

static void release(subscriptions *all, subscription *sub, outcome unacknowledged) {
    if (sub->prev)
        DL_DELETE(all->draining, sub);
    dispatch_remove(sub->target, unacknowledged);
    free(sub->durable_name);
    free(sub);
}

static void remove_one(subscriptions *all, subscription *sub) {
    HASH_DEL(all->table, sub);
    release(all, sub, OUTCOME_RETURNED);
}

void subscriptions_tidy(subscriptions *all) {
    subscription *sub, *next;
    DL_FOREACH_SAFE(all->draining, sub, next) {
        size_t unsettled = dispatch_unsettled(sub->target);
        if (unsettled != sub->unsettled)
            sub->progress_ms = clock_steady_ms();
        sub->unsettled = unsettled;
        if (!unsettled)
            remove_one(all, sub);
    }
}

static void check_draining(evutil_socket_t socket, short events, void *user) {
    (void)socket, (void)events;
    subscriptions *all = user;
    subscription *sub, *next;
    DL_FOREACH_SAFE(all->draining, sub, next) {
        if (clock_steady_ms() - sub->progress_ms >= all->client->peer->stall_ms &&
            dispatch_retire(sub->target))
            remove_one(all, sub);
    }
    dispatch_submit(all->dispatch);
    if (all->draining)
        loop_arm(all->timer, DRAIN_CHECK_MS);
}

static void drain(subscriptions *all, subscription *sub) {
    dispatch_retire(sub->target);
    sub->unsettled = dispatch_unsettled(sub->target);
    sub->progress_ms = clock_steady_ms();
    if (!all->timer)
        all->timer = evtimer_new(loop_base(), check_draining, all);
    if (!all->draining)
        loop_arm(all->timer, DRAIN_CHECK_MS);
    DL_APPEND(all->draining, sub);
}

static void stop_draining(subscriptions *all, bytes id, const char *source) {
    subscription *sub, *next;
    DL_FOREACH_SAFE(all->draining, sub, next) {
        if (bytes_equal(id, (bytes){sub->id, sub->hh.keylen}) || strcmp(sub->source, source) == 0)
            remove_one(all, sub);
    }
}

// Fills in the subscription's target and durable name.
static bool attach(subscriptions *all, const subscription_request *request, subscription *sub,
                   fault *f) {
    client *c = all->client;
    const char *source = sub->source;
    bool named = request->name.len && destination_kind_of(bytes_of(source)) == DESTINATION_TOPIC;
    buffer name = {0};
    if (named && !client_subscription_name(c, request->name, request->unscoped, &name, f)) {
        buffer_free(&name);
        return false;
    }
    char label[80], *selector = memory_text(request->selector);
    snprintf(label, sizeof label, "%s:%.8s", c->protocol->label, c->secret);
    consumer_options options = {.name = label,
                                .destination = source,
                                .selector = selector,
                                .subscription = name.ptr,
                                .durable = named && request->durable,
                                .shared = request->shared,
                                .remote = true,
                                .retry = RETRY_DEFAULTS};
    sub->target = dispatch_add(all->dispatch, request, &options, f);
    if (sub->target && options.durable) {
        intake_await_commit();
        sub->durable_name = memory_text(bytes_of(name.ptr));
    }
    free(selector);
    buffer_free(&name);
    return sub->target;
}

static bool add(subscriptions *all, const subscription_request *request, bool implicit, fault *f) {
    if (HASH_COUNT(all->table) >= SUBSCRIPTIONS_MAX)
        return fault_set(f, FAULT_TOO_LARGE, "a connection can have at most %d subscriptions",
                         SUBSCRIPTIONS_MAX);
    char source[DESTINATION_SIZE];
    if (!client_source(all->client, request->destination, source, f) ||
        !access_allows(&all->client->pass, ACCESS_CONSUME, bytes_of(source), f))
        return false;
    bytes id = request->id;
    stop_draining(all, id, request->browses ? "" : source);
    subscription *namesake = find(all, id), *replaced = find_by_source(all, source);
    replaced = replaced && replaced->implicit ? replaced : NULL;
    if (namesake && namesake != replaced)
        return fault_set(f, FAULT_CONFLICT, "the subscription id '%.*s' is in use",
                         BYTES_QUOTE(id));
    subscription *sub = memory_zeroed(sizeof *sub + id.len);
    sub->implicit = implicit;
    sub->browses = request->browses;
    sub->disposable = request->disposable;
    memcpy(sub->source, source, strlen(source) + 1);
    if (!attach(all, request, sub, f)) {
        free(sub);
        return false;
    }
    if (replaced)
        remove_one(all, replaced);
    memcpy(sub->id, id.ptr, id.len);
    HASH_ADD(hh, all->table, id, id.len, sub);
    return true;
}

bool subscriptions_add(subscriptions *all, const subscription_request *request, fault *f) {
    return add(all, request, false, f);
}

bool subscriptions_expect_reply(subscriptions *all, bytes queue, fault *f) {
    char source[DESTINATION_SIZE];
    subscription_request request = {
        .id = queue, .destination = queue, .mode = ACK_WHEN_WRITTEN, .credit = 1};
    return find_by_source(all, client_private_queue(all->client, queue, source).ptr) ||
           add(all, &request, true, f);
}

// `name` is the broker's.
static bool delete_durable(subscriptions *all, const char *name, fault *f) {
    client *c = all->client;
    char user[ACCESS_NAME_SIZE], queue[DESTINATION_SIZE];
    if (!access_confined(&c->pass, user) && !access_allows(&c->pass, ACCESS_CONSUME, NO_BYTES, f))
        return false;
    subscription *sub, *next;
    DL_FOREACH_SAFE(all->draining, sub, next) {
        if (sub->durable_name && strcmp(sub->durable_name, name) == 0)
            remove_one(all, sub);
    }
    snprintf(queue, sizeof queue, SUBSCRIPTION_PREFIX "%s", name);
    int64_t discarded;
    if (!broker_delete(c->broker, bytes_of(queue), &discarded, f))
        return false;
    intake_await_commit();
    log_info("a %s client deleted the subscription %s and its %" PRId64 " messages",
             c->protocol->name, name, discarded);
    return true;
}

static subscription *find_to_remove(const subscriptions *all, const subscription_request *request) {
    subscription *sub = find(all, request->id);
    char source[DESTINATION_SIZE];
    if (!sub && request->destination.ptr &&
        client_source(all->client, request->destination, source, &(fault){0}))
        sub = find_by_source(all, source);
    return sub;
}

bool subscriptions_remove(subscriptions *all, const subscription_request *request, fault *f) {
    subscription *sub = find_to_remove(all, request);
    if (!sub && !request->name.len)
        return fault_set(f, FAULT_NOT_FOUND, "there is no subscription '%.*s'",
                         BYTES_QUOTE(request->id));
    buffer doomed = {0};
    if (!request->name.len && request->durable && sub->disposable && sub->durable_name)
        buffer_append(&doomed, (bytes){sub->durable_name, strlen(sub->durable_name) + 1});
    if (sub && !dispatch_unsettled(sub->target))
        remove_one(all, sub);
    else if (sub && !sub->prev)
        drain(all, sub);
    bool done = (!request->name.len ||
                 client_subscription_name(all->client, request->name, false, &doomed, f)) &&
                (!doomed.len || delete_durable(all, doomed.ptr, f));
    buffer_free(&doomed);
    return done;
}

void subscriptions_remove_all(subscriptions *all, outcome unacknowledged) {
    subscription *sub = all->table;
    HASH_CLEAR(hh, all->table);
    for (subscription *next; sub; sub = next) {
        next = sub->hh.next;
        // A client that has unsubscribed has not failed on what it leaves.
        release(all, sub, sub->prev ? OUTCOME_RETURNED : unacknowledged);
    }
}

bool subscriptions_browses(const subscriptions *all, bytes id) {
    const subscription *sub = find(all, id);
    return sub && sub->browses;
}

bool subscriptions_allowed(subscriptions *all, fault *f) {
    for (const subscription *sub = all->table; sub; sub = sub->hh.next)
        if (!access_allows(&all->client->pass, ACCESS_CONSUME, bytes_of(sub->source), f))
            return false;
    return true;
}

held_delivery *subscriptions_find_number(const subscriptions *all, bytes id, uint64_t number) {
    const subscription *sub = find(all, id);
    return sub ? dispatch_find_number(sub->target, number) : NULL;
}

held_delivery *subscriptions_find_message(const subscriptions *all, bytes id, bytes message_id) {
    const subscription *only = find(all, id);
    if (only)
        return dispatch_find_message(only->target, message_id);
    held_delivery *h = NULL;
    for (const subscription *sub = all->table; sub && !h; sub = sub->hh.next)
        h = dispatch_find_message(sub->target, message_id);
    return h;
}
