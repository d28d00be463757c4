#include "session/subscriptions.h"

#include "base/log.h"
#include "base/memory.h"
#include "session/intake.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <uthash.h>

#define SUBSCRIPTIONS_MAX 4096

typedef struct {
    UT_hash_handle hh;
    dispatch_target *target;
    bool implicit; // a reply-to made it
    char source[DESTINATION_SIZE];
    char id[];
} subscription;

struct subscriptions {
    client *client;
    dispatch *dispatch;
    subscription *table; // by id
};

subscriptions *subscriptions_open(client *c, dispatch *d) {
    subscriptions *all = NEW(subscriptions);
    *all = (subscriptions){.client = c, .dispatch = d};
    return all;
}

void subscriptions_close(subscriptions *all) {
    assert(!all->table);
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
    while (sub && strcmp(sub->source, source) != 0)
        sub = sub->hh.next;
    return sub;
}

static void remove_one(subscriptions *all, subscription *sub, outcome unacknowledged) {
    HASH_DEL(all->table, sub);
    dispatch_remove(sub->target, unacknowledged);
    free(sub);
}

static dispatch_target *attach(subscriptions *all, const subscription_request *request,
                               const char *source, fault *f) {
    client *c = all->client;
    bool named = request->name.len && destination_kind_of(bytes_of(source)) == DESTINATION_TOPIC;
    buffer name = {0};
    if (named && !client_subscription_name(c, request->name, &name, f)) {
        buffer_free(&name);
        return NULL;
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
    dispatch_target *target = dispatch_add(all->dispatch, request, &options, f);
    if (target && options.durable)
        intake_await_commit();
    free(selector);
    buffer_free(&name);
    return target;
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
    subscription *namesake = find(all, id), *replaced = find_by_source(all, source);
    replaced = replaced && replaced->implicit ? replaced : NULL;
    if (namesake && namesake != replaced)
        return fault_set(f, FAULT_CONFLICT, "the subscription id '%.*s' is in use",
                         BYTES_QUOTE(id));
    dispatch_target *target = attach(all, request, source, f);
    if (!target)
        return false;
    if (replaced)
        remove_one(all, replaced, OUTCOME_RETURNED);
    subscription *sub = memory_zeroed(sizeof *sub + id.len);
    sub->target = target;
    sub->implicit = implicit;
    memcpy(sub->source, source, strlen(source) + 1);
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

bool subscriptions_remove(subscriptions *all, bytes id, bytes destination) {
    subscription *sub = find(all, id);
    char source[DESTINATION_SIZE];
    fault no_such_name;
    if (!sub && destination.ptr && client_source(all->client, destination, source, &no_such_name))
        sub = find_by_source(all, source);
    if (!sub)
        return false;
    remove_one(all, sub, OUTCOME_RETURNED);
    return true;
}

void subscriptions_remove_all(subscriptions *all, outcome unacknowledged) {
    subscription *sub = all->table;
    HASH_CLEAR(hh, all->table);
    for (subscription *next; sub; sub = next) {
        next = sub->hh.next;
        dispatch_remove(sub->target, unacknowledged);
        free(sub);
    }
}

bool subscriptions_delete_durable(subscriptions *all, bytes name, fault *f) {
    client *c = all->client;
    char user[ACCESS_NAME_SIZE];
    if (!access_confined(&c->pass, user) && !access_allows(&c->pass, ACCESS_CONSUME, NO_BYTES, f))
        return false;
    buffer full_name = {0}, queue = {0};
    int64_t discarded;
    bool deleted = client_subscription_name(c, name, &full_name, f);
    if (deleted) {
        buffer_printf(&queue, SUBSCRIPTION_PREFIX "%s", full_name.ptr);
        deleted = broker_delete(c->broker, buffer_bytes(&queue), &discarded, f);
    }
    if (deleted) {
        intake_await_commit();
        log_info("a %s client deleted the subscription %s and its %" PRId64 " messages",
                 c->protocol->name, full_name.ptr, discarded);
    }
    buffer_free(&queue);
    buffer_free(&full_name);
    return deleted;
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
