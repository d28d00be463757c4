#include "adapters/outbound.h"

#include "base/clock.h"
#include "broker/delivery/consumer.h"
#include "message/destination.h"

#include <stdio.h>

#define MOST_UNCONFIRMED 1024
#define MOST_UNCONFIRMED_BYTES (16 << 20)
// How long a stopping link waits for confirmations, so as not to send those messages twice.
#define LINGER_NS (2000 * NS_PER_MS)
#define IDLE_MS 1000
#define HEX_PREFIX "%hex:"

struct outbound {
    adapter_link *link;
    ARRAY(consumer *) consumers; // of the connection's own queue, and of each relay's
    size_t turn;
    delivery *awaited[MOST_UNCONFIRMED]; // by serial; NULL once settled
    uint64_t oldest, next;               // serials
    size_t awaited_bytes, limit;
    size_t confirmed; // in this session
    ARRAY(settlement) settlements;
    buffer dedup_id;
};

static void on_ready(void *user) {
    link_wake(user);
}

static bool attach(outbound *out, const char *prefix, bytes name, fault *f) {
    adapter_link *l = out->link;
    char queue[DESTINATION_SIZE], dead_letters[DESTINATION_SIZE];
    snprintf(queue, sizeof queue, "%s%.*s", prefix, (int)name.len, name.ptr);
    snprintf(dead_letters, sizeof dead_letters, DEAD_LETTER_PREFIX "%s", l->options.connection);
    consumer_options options = {
        .name = l->options.connection,
        .destination = queue,
        .remote = true,
        .retry = RETRY_DEFAULTS,
        .dead_letter_queue = dead_letters,
        .ready = on_ready,
        .user = l,
    };
    consumer *c = consumer_attach(l->broker, &options, f);
    if (c)
        ARRAY_PUSH(out->consumers, c);
    return c != NULL;
}

outbound *outbound_open(adapter_link *l, fault *f) {
    outbound *out = NEW(outbound);
    out->link = l;
    out->limit = MOST_UNCONFIRMED;
    bool ok = attach(out, OUTBOUND_PREFIX, bytes_of(l->options.connection), f);
    // The setting has a space after each name.
    for (const char *name = link_text(l, "relays"), *end; ok && name && (end = strchr(name, ' '));
         name = end + 1)
        ok = attach(out, INBOUND_PREFIX, (bytes){name, (size_t)(end - name)}, f);
    if (ok)
        return out;
    outbound_close(out);
    return NULL;
}

void outbound_close(outbound *out) {
    for (size_t i = 0; i < out->consumers.count; i++)
        consumer_detach(out->consumers.items[i]);
    free(out->consumers.items);
    buffer_free(&out->dedup_id);
    free(out->settlements.items);
    free(out);
}

void outbound_limit(outbound *out, size_t count) {
    out->limit = count < MOST_UNCONFIRMED ? count : MOST_UNCONFIRMED;
}

bool outbound_alone(const outbound *out) {
    return out->next - out->oldest == 1;
}

static bool settle(outbound *out, uint64_t serial, verdict v) {
    delivery **slot = &out->awaited[serial % MOST_UNCONFIRMED];
    if (serial < out->oldest || serial >= out->next || !*slot)
        return false;
    out->awaited_bytes -= (*slot)->message->size;
    ARRAY_PUSH(out->settlements, (settlement){*slot, v});
    *slot = NULL;
    while (out->oldest < out->next && !out->awaited[out->oldest % MOST_UNCONFIRMED])
        out->oldest++;
    return true;
}

static void submit_settlements(outbound *out) {
    fault never;
    submission s = {.settlements = out->settlements.items,
                    .settlement_count = out->settlements.count};
    if (s.settlement_count)
        broker_submit(out->link->broker, &s, &never);
    out->settlements.count = 0;
    out->link->counters.in_flight = out->next - out->oldest;
}

void outbound_confirm(outbound *out, uint64_t serial) {
    if (settle(out, serial, (verdict){.outcome = OUTCOME_ACKNOWLEDGED})) {
        out->link->counters.forwarded++;
        out->confirmed++;
    }
}

void outbound_reject(outbound *out, uint64_t serial, const char *reason) {
    if (settle(out, serial, (verdict){.outcome = OUTCOME_REJECTED, .reason = bytes_of(reason)})) {
        out->link->counters.rejected++;
        submit_settlements(out);
    }
}

static bytes without_kind(bytes destination) {
    bool prefixed = bytes_start_with(destination, BYTES(QUEUE_PREFIX)) ||
                    bytes_start_with(destination, BYTES(TOPIC_PREFIX));
    return prefixed ? destination_name(destination) : destination;
}

// Headers lose control characters and outer spaces, and two ids that differed only there would be
// taken for one. Such an id goes in hex, as does one that looks like the result.
static bytes fit_for_header(outbound *out, bytes id) {
    bool fit =
        id.ptr[0] != ' ' && id.ptr[id.len - 1] != ' ' && !bytes_start_with(id, BYTES(HEX_PREFIX));
    for (size_t i = 0; fit && i < id.len; i++)
        fit = (unsigned char)id.ptr[i] >= ' ';
    if (fit)
        return id;
    out->dedup_id.len = 0;
    buffer_append(&out->dedup_id, BYTES(HEX_PREFIX));
    for (size_t i = 0; i < id.len; i++)
        buffer_printf(&out->dedup_id, "%02x", (unsigned char)id.ptr[i]);
    return buffer_bytes(&out->dedup_id);
}

static bool forward(outbound *out, void *session, delivery *taken, fault *f) {
    const message *m = taken->message;
    departure d = {.serial = out->next++, .message = m};
    out->awaited[d.serial % MOST_UNCONFIRMED] = taken;
    out->awaited_bytes += m->size;

    char id[MESSAGE_ID_SIZE];
    d.destination = message_field(m, FIELD_DESTINATION);
    d.name = without_kind(d.destination);
    d.dedup_id = message_has(m, FIELD_DEDUP_ID)
                     ? fit_for_header(out, message_field(m, FIELD_DEDUP_ID))
                     : message_id_text(m, id);
    return out->link->options.driver->send(session, &d, f);
}

static delivery *take(outbound *out) {
    delivery *taken = NULL;
    for (size_t tried = 0; !taken && tried < out->consumers.count; tried++)
        taken = consumer_take(out->consumers.items[out->turn++ % out->consumers.count]);
    return taken;
}

// A session starts with one message, so that none overtakes one that is refused again and again.
static bool has_room(const outbound *out) {
    size_t awaited = out->next - out->oldest;
    return awaited < out->limit && awaited <= out->confirmed &&
           out->awaited_bytes < MOST_UNCONFIRMED_BYTES;
}

bool outbound_serve(outbound *out, void *session, fault *f) {
    int64_t give_up_ns = 0;
    bool ok = true;
    out->confirmed = 0;
    while (ok) {
        link_rearm(out->link);
        if (link_halting(out->link)) {
            give_up_ns = give_up_ns ? give_up_ns : clock_monotonic_ns() + LINGER_NS;
            if (out->oldest == out->next || !link_connected(out->link) ||
                clock_monotonic_ns() > give_up_ns)
                break;
        }
        // Confirmations that `send` gives at once must not keep this loop from the rest.
        size_t sent = 0;
        for (delivery *taken;
             ok && !give_up_ns && sent < MOST_UNCONFIRMED && has_room(out) && (taken = take(out));
             sent++)
            ok = forward(out, session, taken, f);
        submit_settlements(out);
        int timeout_ms = sent == MOST_UNCONFIRMED ? 0 : IDLE_MS;
        ok = ok && out->link->options.driver->pump(session, NULL, timeout_ms, f);
    }
    while (out->oldest < out->next)
        settle(out, out->oldest, (verdict){.outcome = OUTCOME_RETURNED});
    submit_settlements(out);
    return ok;
}
