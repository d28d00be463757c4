// JetStream. Pulls and publications are plain requests whose answers all come to one inbox, so that
// several can be outstanding while the link's thread goes on acknowledging.
#ifdef MOONBEAN_HAS_NATS
#include "adapters/inbound.h"
#include "adapters/nats/nats_consumer.h"
#include "adapters/nats/nats_message.h"
#include "adapters/outbound.h"
#include "base/clock.h"
#include "base/decimal.h"
#include "base/lock.h"

#include <inttypes.h>
#include <stdio.h>

#define PULL_WAIT_NS (2000 * NS_PER_MS)
#define PULL_BYTES (16 << 20)
#define HEADERS_TOO_LARGE 10097 // a JetStream error that libnats has no name for
// How long to wait when the consumer has all the pulls that it takes.
#define CROWDED_NS (100 * NS_PER_MS)
#define BUSY_WINDOW 1024
#define INBOX_SIZE 96

typedef ARRAY(natsMsg *) message_list;

typedef struct {
    adapter_link *link;
    natsConnection *connection;
    natsSubscription *subscription;
    natsInbox *inbox;
    nats_consumer consumer;
    size_t awaited;   // messages that were asked for, or publications without an answer
    int64_t heard_ns; // when the wait for them last began or bore fruit
    int64_t next_pull_ns;
    bool cramped; // the next message may be larger than an ordinary pull allows
    bool drained; // nothing more will be delivered
    buffer scratch;
    message_list spare;

    ranked_lock lock; // protects the rest, which libnats's thread writes
    pthread_cond_t changed;
    message_list arrived;
    size_t wake_at; // how many of them are worth waking the link for
    bool ended;
} session;

static void on_message(natsConnection *connection, natsSubscription *subscription, natsMsg *m,
                       void *user) {
    (void)connection, (void)subscription;
    session *s = user;
    lock_take(&s->lock);
    ARRAY_PUSH(s->arrived, m);
    bool enough = s->arrived.count == s->wake_at;
    lock_drop(&s->lock);
    if (enough)
        link_wake(s->link);
}

// Follows the last on_message, when the subscription is drained or the connection is lost.
static void on_complete(void *user) {
    session *s = user;
    link_wake(s->link);
    lock_take(&s->lock);
    s->ended = true;
    pthread_cond_signal(&s->changed);
    lock_drop(&s->lock);
}

// A failure shows as the end of the subscription.
static void answer(session *s, const char *subject, bytes word) {
    libnats.natsConnection_Publish(s->connection, subject, word.ptr, (int)word.len);
}

static void acknowledge(void *self, bytes receipt) {
    answer(self, receipt.ptr, BYTES(""));
}

static void renew(void *self, bytes receipt) {
    answer(self, receipt.ptr, BYTES("+WPI"));
}

// Otherwise an outstanding pull would bring back what is released.
static void drain(session *s) {
    if (s->drained)
        return;
    s->drained = true;
    if (libnats.natsSubscription_Drain(s->subscription) != NATS_OK)
        return;
    libnats.natsSubscription_WaitForDrainCompletion(s->subscription, NATS_PATIENCE_MS);
    if (s->consumer.watch && link_halting(s->link))
        nats_watch_look(s->consumer.watch, true);
}

static void release(void *self, bytes receipt) {
    session *s = self;
    drain(s);
    nats_delivery d;
    if (s->consumer.watch && link_halting(s->link) && nats_message_read_reply(receipt, &d))
        nats_watch_hand_back(s->consumer.watch, d.sequence);
    answer(s, receipt.ptr, BYTES("-NAK"));
}

static void close_session(void *self) {
    session *s = self;
    if (s->subscription) {
        drain(s);
        lock_take(&s->lock);
        for (size_t i = 0; i < s->arrived.count; i++)
            if (libnats.natsMsg_GetReply(s->arrived.items[i]))
                release(s, bytes_of(libnats.natsMsg_GetReply(s->arrived.items[i])));
        lock_drop(&s->lock);
        libnats.natsConnection_FlushTimeout(s->connection, NATS_PATIENCE_MS);
        libnats.natsConnection_Close(s->connection);
        lock_take(&s->lock);
        while (!s->ended)
            lock_wait(&s->changed, &s->lock);
        lock_drop(&s->lock);
    }
    for (size_t i = 0; i < s->arrived.count; i++)
        libnats.natsMsg_Destroy(s->arrived.items[i]);
    nats_consumer_free(&s->consumer);
    libnats.natsSubscription_Destroy(s->subscription);
    libnats.natsConnection_Destroy(s->connection);
    libnats.natsInbox_Destroy(s->inbox);
    libnats.nats_ReleaseThreadMemory();
    pthread_cond_destroy(&s->changed);
    buffer_free(&s->scratch);
    free(s->arrived.items);
    free(s->spare.items);
    free(s);
}

static bool subscribe(session *s, fault *f) {
    char pattern[INBOX_SIZE];
    natsSubscription *subscription = NULL;
    natsStatus status = libnats.natsInbox_Create(&s->inbox);
    if (status == NATS_OK) {
        snprintf(pattern, sizeof pattern, "%s.*", s->inbox);
        status =
            libnats.natsConnection_Subscribe(&subscription, s->connection, pattern, on_message, s);
    }
    // Only what was asked for arrives, so the library need drop nothing.
    status = status ? status : libnats.natsSubscription_SetPendingLimits(subscription, -1, -1);
    status =
        status ? status : libnats.natsSubscription_SetOnCompleteCB(subscription, on_complete, s);
    if (status == NATS_OK)
        s->subscription = subscription;
    else
        libnats.natsSubscription_Destroy(subscription);
    return nats_library_check(status, "cannot subscribe", f);
}

static void *open_session(adapter_link *l, fault *f) {
    session *s = NEW(session);
    s->link = l;
    s->wake_at = 1;
    s->lock = (ranked_lock)RANKED_LOCK(LOCK_LEAF);
    pthread_cond_init(&s->changed, NULL);
    // libnats gathers writes for a millisecond, which one message at a time would pay each time.
    int64_t at_once = link_number(l, l->in ? "maxAckPending" : "maxUnconfirmed");
    s->connection = nats_library_connect(l, at_once == 1, f);
    if (!s->connection || (l->in && !nats_consumer_bind(&s->consumer, l, s->connection, f)) ||
        !subscribe(s, f)) {
        close_session(s);
        return NULL;
    }
    if (l->in)
        inbound_lease(l->in, s->consumer.ack_wait_ms);
    else
        outbound_limit(l->out, (size_t)at_once);
    return s;
}

static void await(session *s, size_t count) {
    if (!s->awaited)
        s->heard_ns = clock_monotonic_ns();
    s->awaited += count;
}

static void stop_awaiting(session *s, size_t count) {
    s->awaited -= count < s->awaited ? count : s->awaited;
}

static const char *header(natsMsg *m, const char *name) {
    const char *text = NULL;
    return libnats.natsMsgHeader_Get(m, name, &text) == NATS_OK ? text : "";
}

// Each request's answer comes to a subject that ends in a number: a pull's size, or a send's
// serial.
static bool read_number(natsMsg *m, uint64_t *number, fault *f) {
    const char *subject = libnats.natsMsg_GetSubject(m), *dot = strrchr(subject, '.');
    return (dot && decimal_read_digits(bytes_of(dot + 1), number)) ||
           fault_set(f, FAULT_INVALID, "an answer came to %.200s, which was never asked", subject);
}

static bool take_message(session *s, natsMsg *m, fault *f) {
    stop_awaiting(s, 1);
    return nats_message_deliver(s->link->in, m, f);
}

// The server says that a pull has ended, or why it takes none. 409 stands for both.
static bool take_status(session *s, natsMsg *m, fault *f) {
    const char *code = header(m, "Status"), *description = header(m, "Description");
    if (strcmp(code, "100") == 0) // a heartbeat
        return true;
    uint64_t unfilled = 0;
    if (!read_number(m, &unfilled, f))
        return false;
    if (strcasestr(description, "Message Size Exceeds MaxBytes"))
        s->cramped = true;
    else if (strcasestr(description, "Exceeded MaxWaiting"))
        s->next_pull_ns = clock_monotonic_ns() + CROWDED_NS;
    else if (strcmp(code, "404") != 0 && strcmp(code, "408") != 0 &&
             !strcasestr(description, "Batch Completed") &&
             !strcasestr(description, "Leadership Change"))
        return fault_set(f, FAULT_UNAVAILABLE, "JetStream refused a pull: %s %s", code,
                         *description ? description : "the consumer is unavailable");
    // Without this header, the whole pull is written off.
    decimal_read_digits(bytes_of(header(m, "Nats-Pending-Messages")), &unfilled);
    stop_awaiting(s, unfilled);
    return true;
}

static bool take_confirmation(session *s, natsMsg *m, fault *f) {
    uint64_t serial = 0;
    if (!read_number(m, &serial, f))
        return false;
    stop_awaiting(s, 1);
    if (strcmp(header(m, "Status"), "503") == 0)
        return fault_set(f, FAULT_UNAVAILABLE, "no stream is available for the subject %s",
                         s->scratch.ptr);
    // Either {"stream":...,"seq":...} or the same with "error":{"err_code":...}. A plain subscriber
    // to the subject may answer too, with anything.
    const char *text = libnats.natsMsg_GetData(m);
    yajl_val reply = yajl_tree_parse(text, NULL, 0);
    yajl_val code = NATS_MEMBER(reply, yajl_t_number, "error", "err_code"),
             sequence = NATS_MEMBER(reply, yajl_t_number, "seq");
    bool ok = true;
    if (code && (YAJL_GET_INTEGER(code) == JSStreamMessageExceedsMaximumErr ||
                 YAJL_GET_INTEGER(code) == HEADERS_TOO_LARGE))
        outbound_reject(s->link->out, serial, "the message is larger than the stream allows");
    else if (!NATS_MEMBER(reply, yajl_t_any, "error") &&
             NATS_MEMBER(reply, yajl_t_string, "stream") && sequence &&
             YAJL_GET_INTEGER(sequence) > 0)
        outbound_confirm(s->link->out, serial);
    else
        ok = fault_set(f, FAULT_UNAVAILABLE, "JetStream did not store a message: %.300s",
                       *text ? text : header(m, "Description"));
    yajl_tree_free(reply);
    return ok;
}

static int64_t within(int64_t wanted, int64_t limit) {
    return limit > 0 && limit < wanted ? limit : wanted;
}

static bool pull(session *s, const demand *d, fault *f) {
    if (s->drained || d->room <= s->awaited ||
        (s->awaited && d->room - s->awaited < d->window / 4) ||
        clock_monotonic_ns() < s->next_pull_ns)
        return true;
    const nats_consumer *c = &s->consumer;
    int64_t count = s->cramped ? 1 : within((int64_t)(d->room - s->awaited), c->most_messages);
    char request[128], reply[INBOX_SIZE];
    // A max_bytes of 0 is no limit, even where the consumer has one.
    snprintf(request, sizeof request,
             "{\"batch\":%" PRId64 ",\"max_bytes\":%" PRId64 ",\"expires\":%" PRId64 "}", count,
             s->cramped ? 0 : within(PULL_BYTES, c->most_bytes),
             within(PULL_WAIT_NS, c->longest_wait_ns));
    snprintf(reply, sizeof reply, "%s.%" PRId64, s->inbox, count);
    s->cramped = false;
    await(s, (size_t)count);
    return nats_library_check(
        libnats.natsConnection_PublishRequestString(s->connection, c->subject, reply, request),
        "cannot pull", f);
}

static bool lost(session *s, const char *what, fault *f) {
    const char *detail = NULL;
    libnats.natsConnection_GetLastError(s->connection, &detail);
    return fault_set(f, FAULT_UNAVAILABLE, "%s%s%s", what, detail && *detail ? ": " : "",
                     detail ? detail : "");
}

static bool pump(void *self, const demand *d, int timeout_ms, fault *f) {
    session *s = self;
    if (s->consumer.watch && !s->drained)
        nats_watch_look(s->consumer.watch, false);
    bool ok = !d || pull(s, d, f);
    // While a backlog drains, messages cross threads in batches, a millisecond late at worst.
    bool busy = d && d->window >= BUSY_WINDOW && clock_monotonic_ns() - s->heard_ns < 2 * NS_PER_MS;
    lock_take(&s->lock);
    message_list batch = s->arrived;
    s->arrived = s->spare;
    s->wake_at = busy ? d->window / 4 : 1;
    bool ended = s->ended;
    lock_drop(&s->lock);

    for (size_t i = 0; i < batch.count; i++) {
        natsMsg *m = batch.items[i];
        const char *reply = libnats.natsMsg_GetReply(m);
        ok &= !d ? take_confirmation(s, m, f)
                 : (reply ? take_message(s, m, f) : take_status(s, m, f));
    }
    for (size_t i = 0; i < batch.count; i++)
        libnats.natsMsg_Destroy(batch.items[i]);
    s->spare = (message_list){batch.items, 0, batch.capacity};
    int64_t now_ns = clock_monotonic_ns();
    if (batch.count)
        s->heard_ns = now_ns;
    if (!ok || batch.count)
        return ok;
    if (!s->drained && ended)
        return lost(s, "the connection was lost", f);
    // A request dies silently with the cluster member that had it.
    if (!s->drained && s->awaited &&
        now_ns - s->heard_ns > PULL_WAIT_NS + NATS_PATIENCE_MS * NS_PER_MS)
        return lost(s, "JetStream does not answer", f);
    link_wait(s->link, -1, busy ? 1 : now_ns < s->next_pull_ns ? INBOUND_TICK_MS : timeout_ms);
    return true;
}

static bool send_message(void *self, const departure *d, fault *f) {
    session *s = self;
    const char *defect = nats_message_defect(d);
    if (defect) {
        outbound_reject(s->link->out, d->serial, defect);
        return true;
    }
    s->scratch.len = 0;
    buffer_append(&s->scratch, d->name);
    buffer_put(&s->scratch, '\0');
    char reply[INBOX_SIZE];
    snprintf(reply, sizeof reply, "%s.%" PRIu64, s->inbox, d->serial);
    bytes body = message_body(d->message);
    // No stream holds a requester's inbox, so a reply to it counts once the server has read it.
    bool stored = !bytes_start_with(d->name, BYTES("_INBOX."));
    natsMsg *m = NULL;
    natsStatus status =
        libnats.natsMsg_Create(&m, s->scratch.ptr, stored ? reply : NULL, body.ptr, (int)body.len);
    status = status ? status : nats_message_add_headers(m, d);
    status = status ? status : libnats.natsConnection_PublishMsg(s->connection, m);
    libnats.natsMsg_Destroy(m);
    if (status == NATS_MAX_PAYLOAD) {
        outbound_reject(s->link->out, d->serial,
                        "the message is larger than the server's max_payload");
        return true;
    }
    if (status == NATS_OK && !stored)
        status = libnats.natsConnection_FlushTimeout(s->connection, NATS_PATIENCE_MS);
    if (stored)
        await(s, 1);
    else if (status == NATS_OK)
        outbound_confirm(s->link->out, d->serial);
    return nats_library_check(status, "cannot publish", f);
}

const driver nats_driver = {
    .name = "nats",
    .paced = true,
    .load = nats_library_load,
    .open = open_session,
    .close = close_session,
    .pump = pump,
    .acknowledge = acknowledge,
    .renew = renew,
    .release = release,
    .send = send_message,
};
#endif
