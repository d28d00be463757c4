#include "broker/queues/quota.h"

#include <inttypes.h>

// For its rows, and for what a dead letter adds to it.
#define ALLOWANCE_BYTES 1024

typedef struct {
    int64_t id; // the hash of its name
    int64_t used_bytes;
    UT_hash_handle hh;
} quota;

typedef struct quotas {
    quota *by_id;
} quotas;

static int64_t quota_of(const message *m) {
    return message_has(m, FIELD_QUOTA) ? name_hash(message_field(m, FIELD_QUOTA), 0) : 0;
}

static int64_t cost_bytes(const message *m) {
    return (int64_t)m->size + ALLOWANCE_BYTES;
}

static int64_t *used_bytes(quotas *all, int64_t id) {
    quota *q;
    HASH_FIND(hh, all->by_id, &id, sizeof id, q);
    if (!q) {
        q = NEW(quota);
        q->id = id;
        HASH_ADD(hh, all->by_id, id, sizeof q->id, q);
    }
    return &q->used_bytes;
}

static void add(const charge_row *charge, void *user) {
    *used_bytes(user, charge->quota) += charge->bytes;
}

quotas *quota_open(queue_tables *tables, fault *f) {
    quotas *all = NEW(quotas);
    if (queue_tables_load_charges(tables, add, all, f))
        return all;
    quota_close(all);
    return NULL;
}

void quota_committed(broker *b) {
    queue_tables_end_charges(b->tables, add, b->quotas);
}

void quota_close(quotas *all) {
    if (!all)
        return;
    quota *q = all->by_id;
    HASH_CLEAR(hh, all->by_id);
    for (quota *next; q; q = next) {
        next = q->hh.next;
        free(q);
    }
    free(all);
}

bool quota_admits(broker *b, message *const *messages, size_t count, uint64_t limit_bytes,
                  fault *f) {
    int64_t total = *used_bytes(b->quotas, quota_of(messages[0]));
    for (size_t i = 0; i < count; i++)
        total += cost_bytes(messages[i]);
    return (uint64_t)total <= limit_bytes ||
           fault_set(f, FAULT_OVER_QUOTA,
                     "the messages and dead letters from %.*s would pass its maxBytes of %" PRIu64,
                     BYTES_QUOTE(message_field(messages[0], FIELD_QUOTA)), limit_bytes);
}

void quota_arrive(broker *b, segment *s, const message *m) {
    if (!message_has(m, FIELD_QUOTA))
        return;
    s->charged = true;
    *used_bytes(b->quotas, quota_of(m)) += cost_bytes(m);
}

void quota_leave(broker *b, const segment *s) {
    for (unsigned slot = 0; s->charged && slot < s->count; slot++)
        if (message_has(s->messages[slot], FIELD_QUOTA))
            *used_bytes(b->quotas, quota_of(s->messages[slot])) -= cost_bytes(s->messages[slot]);
}

bool quota_charge(queue_tables *tables, const segment *s, fault *f) {
    for (uint64_t slots = s->charged ? s->wanted : 0; slots; slots &= slots - 1) {
        const message *m = s->messages[FIRST_SLOT(slots)];
        if (message_has(m, FIELD_QUOTA) &&
            !queue_tables_put_charge(tables, s->id, (charge_row){quota_of(m), cost_bytes(m)}, f))
            return false;
    }
    return true;
}
