#include "session/client_transactions.h"

#include "base/limit.h"
#include "base/memory.h"
#include "session/intake.h"

#include <assert.h>
#include <uthash.h>

typedef struct {
    UT_hash_handle hh;
    ARRAY(message *) messages;
    held_delivery *decided;
    size_t weight;
    char name[];
} client_transaction;

struct client_transactions {
    client *client;
    receipts *receipts;
    client_transaction *table;
    size_t weight;
};

client_transactions *client_transactions_open(client *c, receipts *r) {
    client_transactions *all = NEW(client_transactions);
    *all = (client_transactions){.client = c, .receipts = r};
    return all;
}

void client_transactions_close(client_transactions *all) {
    assert(!all->table);
    free(all);
}

static client_transaction *find(const client_transactions *all, bytes name) {
    client_transaction *t = NULL;
    if (name.ptr)
        HASH_FIND(hh, all->table, name.ptr, name.len, t);
    return t;
}

static client_transaction *require(const client_transactions *all, bytes name, fault *f) {
    client_transaction *t = find(all, name);
    if (!t)
        fault_set(f, FAULT_NOT_FOUND, "transaction '%.*s' has not begun", BYTES_QUOTE(name));
    return t;
}

static bool charge(client_transactions *all, client_transaction *t, size_t weight, fault *f) {
    t->weight += weight;
    all->weight += weight;
    return all->weight <= limits.batch_bytes ||
           fault_set(f, FAULT_TOO_LARGE, "the transaction is larger than the limit of %zu bytes",
                     limits.batch_bytes);
}

static void discard(client_transactions *all, client_transaction *t) {
    for (size_t i = 0; i < t->messages.count; i++)
        free(t->messages.items[i]);
    dispatch_restore(t->decided);
    HASH_DEL(all->table, t);
    all->weight -= t->weight;
    free(t->messages.items);
    free(t);
}

bool client_transactions_begin(client_transactions *all, bytes name, fault *f) {
    if (find(all, name))
        return fault_set(f, FAULT_CONFLICT, "transaction '%.*s' has already begun",
                         BYTES_QUOTE(name));
    client_transaction *t = memory_zeroed(sizeof *t + name.len);
    memcpy(t->name, name.ptr, name.len);
    HASH_ADD(hh, all->table, name, name.len, t);
    return charge(all, t, sizeof *t + name.len, f);
}

bool client_transactions_send(client_transactions *all, bytes name, message *m, fault *f) {
    client_transaction *t = require(all, name, f);
    if (!t) {
        free(m);
        return false;
    }
    ARRAY_PUSH(t->messages, m);
    return charge(all, t, m->size, f);
}

bool client_transactions_acknowledge(client_transactions *all, bytes name, held_delivery *h,
                                     outcome result, fault *f) {
    client_transaction *t = require(all, name, f);
    return t && charge(all, t, dispatch_decide(h, result, &t->decided), f);
}

bool client_transactions_has_sends(const client_transactions *all, bytes name) {
    const client_transaction *t = find(all, name);
    return t && t->messages.count;
}

bool client_transactions_commit(client_transactions *all, bytes name, bytes reply, fault *f) {
    client_transaction *t = require(all, name, f);
    if (!t)
        return false;
    // The user may have lost a right since the send.
    for (size_t i = 0; i < t->messages.count; i++)
        if (!access_allows_message(&all->client->pass, t->messages.items[i], f))
            return false;
    dispatch_settle(t->decided);
    buffer_append(intake_replies(), reply);
    if (!intake_submit_with(all->receipts, t->messages.items, t->messages.count, f))
        return false;
    dispatch_release(t->decided);
    t->decided = NULL;
    t->messages.count = 0;
    discard(all, t);
    return true;
}

bool client_transactions_abort(client_transactions *all, bytes name, fault *f) {
    client_transaction *t = require(all, name, f);
    if (!t)
        return false;
    discard(all, t);
    return true;
}

void client_transactions_abort_all(client_transactions *all) {
    client_transaction *t, *next;
    HASH_ITER(hh, all->table, t, next) {
        discard(all, t);
    }
}
