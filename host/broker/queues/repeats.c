#include "broker/queues/repeats.h"

#include "base/clock.h"
#include "broker/health.h"

dedup_key repeats_key(broker *b, const message *m, bytes id) {
    bytes destination = message_field(m, FIELD_DESTINATION);
    if (!message_has(m, FIELD_ROUTE))
        return dedup_prepare(b->dedup, destination, id);
    buffer scope = {0};
    buffer_append(&scope, message_field(m, FIELD_ROUTE));
    buffer_put(&scope, '\0');
    buffer_append(&scope, destination);
    dedup_key key = dedup_prepare(b->dedup, buffer_bytes(&scope), id);
    buffer_free(&scope);
    return key;
}

bool repeats_look_up(broker *b, dedup_key *keys, size_t count, fault *f) {
    for (;;) {
        bool unknown = false, read = true;
        for (size_t i = 0; i < count; i++)
            unknown |= dedup_needs_read(b->dedup, &keys[i]);
        if (!unknown)
            return true;
        broker_unlock(b);
        for (size_t i = 0; i < count && read; i++)
            read = dedup_read(b->dedup, &keys[i], f);
        broker_lock(b);
        if (!read) {
            health_stall(b, f);
            return false;
        }
    }
}

bool repeats_seen(broker *b, const dedup_key *key, bool remember) {
    int64_t now_ms = clock_steady_ms();
    bool seen = dedup_seen(b->dedup, key, now_ms);
    if (remember && !seen)
        dedup_remember(b->dedup, key, now_ms);
    return seen;
}
