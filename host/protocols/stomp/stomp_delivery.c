#include "base/decimal.h"
#include "base/limit.h"
#include "protocols/stomp/stomp.h"

#include <utlist.h>

// Deliveries stop at this much output, until all of it has been written.
#define OUTPUT_BYTES ((size_t)128 << 10)

// A delivery that is not settled. It is in its subscription's `unacknowledged`, in the session's
// `unwritten`, or claimed by an ACK or NACK.
struct held {
    held *prev, *next;
    subscription *subscription;
    delivery *delivery;
    uint64_t number;   // in the session
    uint64_t position; // of the frame's end in the output
    uint32_t size;
    outcome result; // once claimed
};

void delivery_wake(subscription *sub) {
    if (sub->open && !sub->prev)
        DL_APPEND(sub->session->hungry, sub);
}

static void rest(subscription *sub) {
    if (sub->prev)
        DL_DELETE(sub->session->hungry, sub);
    sub->prev = NULL;
}

static void unreference(subscription *sub) {
    if (--sub->references)
        return;
    batch_submit(sub->session); // its last settlements
    consumer_detach(sub->consumer);
    loop_cancel(&sub->task);
    free((char *)sub->id.ptr);
    free(sub);
}

void delivery_settle(const held *taken) {
    for (const held *h = taken; h; h = h->next)
        batch_settle(h->delivery, h->result);
}

void delivery_release(held *taken) {
    for (held *h = taken, *next; h; h = next) {
        next = h->next;
        unreference(h->subscription);
        free(h);
    }
}

static void settle_all(held *taken, outcome result) {
    for (held *h = taken; h; h = h->next)
        batch_settle(h->delivery, result);
    delivery_release(taken);
}

// Takes deliveries from the front of a list, as far as they have been written to the socket.
static held *take_written(const session *s, held **list) {
    held *taken = NULL;
    while (*list && (*list)->position <= s->peer.written) {
        held *h = *list;
        DL_DELETE(*list, h);
        DL_APPEND(taken, h);
    }
    return taken;
}

static void give_back(subscription *sub, outcome result) {
    session *s = sub->session;
    for (held *h = sub->unacknowledged; h; h = h->next)
        s->held_bytes -= h->size;
    settle_all(take_written(s, &sub->unacknowledged), result);
    settle_all(sub->unacknowledged, OUTCOME_RETURNED);
    sub->unacknowledged = NULL;
}

void delivery_stop(subscription *sub, outcome unacknowledged) {
    rest(sub);
    sub->open = false;
    give_back(sub, unacknowledged);
    unreference(sub);
}

void delivery_abandon(session *s) {
    settle_all(s->unwritten, OUTCOME_RETURNED);
    s->unwritten = NULL;
}

static void put_reply_to(frame_writer w, bytes reply_to) {
    char name[DESTINATION_SIZE];
    if (bytes_start_with(reply_to, BYTES(TEMPORARY_PREFIX)) && reply_to.len < sizeof name - 8) {
        bytes rest = destination_name(reply_to);
        char *end = mempcpy(stpcpy(name, REMOTE_TEMPORARY_PREFIX), rest.ptr, rest.len);
        reply_to = (bytes){name, (size_t)(end - name)};
    }
    frame_put(w, BYTES("reply-to"), reply_to);
}

static void put_destination(frame_writer w, const subscription *sub, bytes destination) {
    char name[DESTINATION_SIZE];
    if (strncmp(sub->destination, TEMPORARY_PREFIX, sizeof TEMPORARY_PREFIX - 1) == 0) {
        snprintf(name, sizeof name, TEMPORARY_PREFIX "%s",
                 sub->destination + sizeof TEMPORARY_PREFIX - 1 + SESSION_ID_SIZE);
        destination = bytes_of(name);
    }
    frame_put(w, BYTES("destination"), destination);
}

// NUMBER/SUBSCRIPTION, which says where to look for the delivery.
static void put_ack(frame_writer w, const held *h) {
    static buffer ack;
    char digits[DECIMAL_SIZE];
    ack.len = 0;
    buffer_append(&ack, decimal_write_digits(h->number, digits));
    buffer_put(&ack, '/');
    buffer_append(&ack, h->subscription->id);
    frame_put(w, BYTES("ack"), buffer_bytes(&ack));
}

static void write_message(session *s, const held *h) {
    const subscription *sub = h->subscription;
    const message *m = h->delivery->message;
    char id[MESSAGE_ID_SIZE];
    frame_writer w = session_begin(s, &s->peer.out, BYTES("MESSAGE"));
    frame_put(w, BYTES("subscription"), sub->id);
    frame_put(w, BYTES("message-id"), message_id_text(m, id));
    if (sub->mode != ACK_AUTO && w.version == STOMP_1_2)
        put_ack(w, h);
    put_destination(w, sub, message_field(m, FIELD_DESTINATION));
    if (message_has(m, FIELD_REPLY_TO))
        put_reply_to(w, message_field(m, FIELD_REPLY_TO));
    frame_put(w, BYTES("redelivered"), h->delivery->count > 1 ? BYTES("true") : BYTES("false"));
    frame_put_number(w, BYTES("JMSXDeliveryCount"), h->delivery->count);
    if (message_property(m, BYTES("timestamp")).type == VALUE_NULL)
        frame_put_number(w, BYTES("timestamp"), (uint64_t)m->timestamp_ms);
    frame_put_message(w, m, 1U << FIELD_DESTINATION | 1U << FIELD_REPLY_TO);
    frame_end_with(w, message_body(m));
}

static bool deliver_one(session *s, subscription *sub) {
    delivery *d = sub->credit > 0 ? consumer_take(sub->consumer) : NULL;
    if (!d)
        return false;
    held *h = memory_alloc(sizeof *h);
    *h = (held){
        .subscription = sub, .delivery = d, .number = ++s->last_delivery, .size = d->message->size};
    sub->references++;
    write_message(s, h);
    h->position = peer_position(&s->peer);
    if (sub->mode == ACK_AUTO) {
        DL_APPEND(s->unwritten, h);
        return true;
    }
    DL_APPEND(sub->unacknowledged, h);
    sub->credit--;
    s->held_bytes += h->size;
    return true;
}

void delivery_proceed(session *s) {
    if (s->unwritten) {
        settle_all(take_written(s, &s->unwritten), OUTCOME_ACKNOWLEDGED);
        batch_submit(s);
    }
    uint64_t before = s->last_delivery;
    while (s->hungry && !s->stopped && !s->peer.broken && s->peer.out.len < OUTPUT_BYTES &&
           s->held_bytes < limits.batch_bytes) {
        subscription *sub = s->hungry;
        rest(sub);
        if (deliver_one(s, sub))
            delivery_wake(sub);
    }
    // A consumer may be slow, as what waits for it is bounded.
    s->peer.patient = s->subscriptions != NULL;
    if (s->last_delivery != before)
        peer_update(&s->peer);
}

static held *find_by_ack(const session *s, bytes ack) {
    const char *slash = memchr(ack.ptr, '/', ack.len);
    uint64_t number;
    if (!slash || !frame_number((bytes){ack.ptr, (size_t)(slash - ack.ptr)}, &number))
        return NULL;
    subscription *sub = subscription_find(s, bytes_after(ack, (size_t)(slash - ack.ptr) + 1));
    held *h = sub ? sub->unacknowledged : NULL;
    while (h && h->number != number)
        h = h->next;
    return h;
}

// `only` is NULL to search every subscription, as in STOMP 1.0.
static held *find_by_message_id(const session *s, const subscription *only, bytes id) {
    char text[MESSAGE_ID_SIZE];
    for (const subscription *sub = only ? only : s->subscriptions; sub;
         sub = only ? NULL : sub->hh.next)
        for (held *h = sub->unacknowledged; h; h = h->next)
            if (bytes_equal(id, message_id_text(h->delivery->message, text)))
                return h;
    return NULL;
}

size_t delivery_claim(session *s, const frame *fr, outcome result, held **taken, fault *f) {
    bytes id = frame_get(fr, BYTES("id"));
    held *last = id.ptr ? find_by_ack(s, id) : NULL;
    if (!last) {
        bytes message_id = frame_get(fr, BYTES("message-id"));
        id = message_id.ptr ? message_id : id;
        const subscription *only = subscription_find(s, frame_get(fr, BYTES("subscription")));
        last = id.ptr ? find_by_message_id(s, only, id) : NULL;
    }
    if (!last)
        return fault_set(f, FAULT_NOT_FOUND, "%.*s: '%.*s' names no message that awaits one",
                         BYTES_QUOTE(fr->command), BYTES_QUOTE(id));
    subscription *sub = last->subscription;
    size_t weight = 0;
    for (held *h = NULL; h != last;) {
        h = sub->mode == ACK_CLIENT ? sub->unacknowledged : last;
        DL_DELETE(sub->unacknowledged, h);
        DL_APPEND(*taken, h);
        h->result = result;
        sub->credit++;
        s->held_bytes -= h->size;
        weight += sizeof *h + h->size;
    }
    delivery_wake(sub);
    return weight;
}

static int by_number(const held *a, const held *b) {
    return (a->number > b->number) - (a->number < b->number);
}

void delivery_restore(held *taken) {
    held *orphans = NULL;
    // Taking the newest first, each usually belongs at the very front of its list.
    DL_SORT(taken, by_number);
    while (taken) {
        held *h = taken->prev;
        subscription *sub = h->subscription;
        DL_DELETE(taken, h);
        if (!sub->open) {
            DL_PREPEND(orphans, h);
            continue;
        }
        DL_INSERT_INORDER(sub->unacknowledged, h, by_number);
        sub->credit--;
        sub->session->held_bytes += h->size;
    }
    settle_all(orphans, OUTCOME_RETURNED);
}
