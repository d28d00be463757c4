// JetStream. Pulls and publications are plain requests whose answers all come to one inbox, so that
// several can be outstanding while the link's thread goes on acknowledging.
#ifdef MOONBEAN_HAS_NATS
#include "adapters/inbound.h"
#include "adapters/nats_consumer.h"
#include "adapters/outbound.h"
#include "base/clock.h"

#include <ctype.h>
#include <endian.h>
#include <inttypes.h>
#include <stdio.h>

#define PULL_WAIT_NS (2000 * NS_PER_MS)
#define PULL_BYTES (16 << 20)
// The server's own ceiling on max_payload, with room for the subjects.
#define LARGEST_MESSAGE_BYTES (65 << 20)
#define HEADERS_TOO_LARGE 10097 // a JetStream error that libnats has no name for
#define BUSY_WINDOW 1024
#define INBOX_SIZE 96
#define LONGEST_SUBJECT 1024

typedef ARRAY(natsMsg *) message_list;

typedef struct {
    adapter_link *link;
    natsConnection *connection;
    natsSubscription *subscription;
    natsInbox *inbox;
    pull_terms terms;
    size_t awaited;   // messages that were asked for, or publications without an answer
    int64_t heard_ns; // when the wait for them last began or bore fruit
    bool cramped;     // the next message may be larger than an ordinary pull allows
    bool drained;     // nothing more will be delivered
    buffer scratch;
    message_list spare;

    pthread_mutex_t lock; // protects the rest, which libnats's thread writes
    pthread_cond_t changed;
    message_list arrived;
    size_t wake_at; // how many of them are worth waking the link for
    bool ended;
} session;

static void on_message(natsConnection *connection, natsSubscription *subscription, natsMsg *m,
                       void *user) {
    (void)connection, (void)subscription;
    session *s = user;
    pthread_mutex_lock(&s->lock);
    ARRAY_PUSH(s->arrived, m);
    bool enough = s->arrived.count == s->wake_at;
    pthread_mutex_unlock(&s->lock);
    if (enough)
        link_wake(s->link);
}

// Follows the last on_message, when the subscription is drained or the connection is lost.
static void on_complete(void *user) {
    session *s = user;
    link_wake(s->link);
    pthread_mutex_lock(&s->lock);
    s->ended = true;
    pthread_cond_signal(&s->changed);
    pthread_mutex_unlock(&s->lock);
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
    if (!s->drained && libnats.natsSubscription_Drain(s->subscription) == NATS_OK)
        libnats.natsSubscription_WaitForDrainCompletion(s->subscription, NATS_PATIENCE_MS);
    s->drained = true;
}

static void release(void *self, bytes receipt) {
    drain(self);
    answer(self, receipt.ptr, BYTES("-NAK"));
}

static void close_session(void *self) {
    session *s = self;
    if (s->subscription) {
        drain(s);
        pthread_mutex_lock(&s->lock);
        for (size_t i = 0; i < s->arrived.count; i++)
            if (libnats.natsMsg_GetReply(s->arrived.items[i]))
                release(s, bytes_of(libnats.natsMsg_GetReply(s->arrived.items[i])));
        pthread_mutex_unlock(&s->lock);
        libnats.natsConnection_FlushTimeout(s->connection, NATS_PATIENCE_MS);
        libnats.natsConnection_Close(s->connection);
        pthread_mutex_lock(&s->lock);
        while (!s->ended)
            pthread_cond_wait(&s->changed, &s->lock);
        pthread_mutex_unlock(&s->lock);
    }
    for (size_t i = 0; i < s->arrived.count; i++)
        libnats.natsMsg_Destroy(s->arrived.items[i]);
    libnats.natsSubscription_Destroy(s->subscription);
    libnats.natsConnection_Destroy(s->connection);
    libnats.natsInbox_Destroy(s->inbox);
    libnats.nats_ReleaseThreadMemory();
    pthread_cond_destroy(&s->changed);
    pthread_mutex_destroy(&s->lock);
    buffer_free(&s->scratch);
    free(s->terms.subject);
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
    pthread_mutex_init(&s->lock, NULL);
    pthread_cond_init(&s->changed, NULL);
    // libnats gathers writes for a millisecond, which one message at a time would pay each time.
    int64_t at_once = link_number(l, l->in ? "maxAckPending" : "maxUnconfirmed");
    s->connection = nats_library_connect(l, at_once == 1, f);
    if (!s->connection || (l->in && !nats_consumer_bind(l, s->connection, &s->terms, f)) ||
        !subscribe(s, f)) {
        close_session(s);
        return NULL;
    }
    if (l->in)
        inbound_lease(l->in, s->terms.ack_wait_ms);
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

// The reply subject is $JS.ACK.stream.consumer.deliveries.sequence.delivery.time.pending. Newer
// servers may put a domain and an account before the stream, and more words at the end.
static bool read_reply(const char *reply, uint64_t *deliveries, uint64_t *sequence,
                       uint64_t *time_ns) {
    const char *words[11];
    size_t count = 0;
    for (const char *at = reply; at && count < COUNT_OF(words); at = strchr(at + 1, '.'))
        words[count++] = at + 1;
    if (count != 9 && count != 11)
        return false;
    *deliveries = strtoull(words[count - 5], NULL, 10);
    *sequence = strtoull(words[count - 4], NULL, 10);
    *time_ns = strtoull(words[count - 2], NULL, 10);
    return true;
}

static bytes trimmed(const char *start, const char *end) {
    while (start < end && isspace((unsigned char)*start))
        start++;
    while (end > start && isspace((unsigned char)end[-1]))
        end--;
    return (bytes){start, (size_t)(end - start)};
}

// libnats's own parser takes the next line for the value of a blank header, loses their order, and
// costs more than the handler. It keeps a message as "subject\0reply\0headers\0body", so the
// headers are read from there.
static bool put_headers(inbound *in, bytes reply, bytes body) {
    const char *at = reply.ptr + reply.len + 1, *end = body.ptr - 1;
    if (at == body.ptr)
        return true;
    if (at > end || !bytes_start_with((bytes){at, (size_t)(end - at)}, BYTES("NATS/1.0")))
        return false;
    at = memchr(at, '\n', (size_t)(end - at));
    for (const char *line_end; at && (line_end = memchr(at + 1, '\n', (size_t)(end - at - 1)));
         at = line_end) {
        const char *colon = memchr(at, ':', (size_t)(line_end - at));
        if (colon)
            inbound_header(in, trimmed(at, colon), trimmed(colon + 1, line_end));
        else if (trimmed(at, line_end).len)
            return false;
    }
    return true;
}

static bool take_message(session *s, natsMsg *m, const char *reply, fault *f) {
    uint64_t deliveries, sequence, time_ns;
    if (!read_reply(reply, &deliveries, &sequence, &time_ns))
        return fault_set(f, FAULT_INVALID, "%.200s is not a JetStream reply subject", reply);
    stop_awaiting(s, 1);
    // The time tells a message from one that had its sequence before the stream was made anew.
    uint64_t identity[] = {htobe64(time_ns), htobe64(sequence)};
    arrival a = {
        .body = {libnats.natsMsg_GetData(m), (size_t)libnats.natsMsg_GetDataLength(m)},
        .receipt = bytes_of(reply),
        .identity = {(const char *)identity, sizeof identity},
        .timestamp_ms = (int64_t)time_ns / NS_PER_MS,
        .redelivered = deliveries > 1,
    };
    inbound *in = s->link->in;
    inbound_begin(in, bytes_of(libnats.natsMsg_GetSubject(m)), NO_BYTES);
    if (!put_headers(in, a.receipt, a.body))
        a.defect = "the message's NATS headers are malformed";
    inbound_deliver(in, &a);
    return true;
}

// The server says why a pull has ended early.
static bool take_status(session *s, natsMsg *m, fault *f) {
    const char *code = header(m, "Status"), *description = header(m, "Description");
    bool cramped = strstr(description, "Message Size Exceeds MaxBytes") != NULL;
    if (strcmp(code, "408") != 0 && !cramped)
        return fault_set(f, FAULT_UNAVAILABLE, "JetStream refused a pull: %s %s", code,
                         *description ? description : "the consumer is unavailable");
    size_t unfilled = strtoull(header(m, "Nats-Pending-Messages"), NULL, 10);
    stop_awaiting(s, unfilled ? unfilled : s->awaited);
    s->cramped = cramped;
    return true;
}

static bool take_confirmation(session *s, natsMsg *m, fault *f) {
    uint64_t serial = strtoull(strrchr(libnats.natsMsg_GetSubject(m), '.') + 1, NULL, 10);
    stop_awaiting(s, 1);
    if (*header(m, "Status"))
        return fault_set(f, FAULT_UNAVAILABLE, "no stream is available for the subject %s",
                         s->scratch.ptr);
    // Either {"stream":...} or {"error":{"code":...,"err_code":...,"description":...},...}.
    const char *reply = libnats.natsMsg_GetData(m), *member = strstr(reply, "\"err_code\":");
    long code = member ? strtol(strchr(member, ':') + 1, NULL, 10) : 0;
    if (code == JSStreamMessageExceedsMaximumErr || code == HEADERS_TOO_LARGE)
        outbound_reject(s->link->out, serial, "the message is larger than the stream allows");
    else if (bytes_start_with(bytes_of(reply), BYTES("{\"stream\":")))
        outbound_confirm(s->link->out, serial);
    else
        return fault_set(f, FAULT_UNAVAILABLE, "JetStream did not store a message: %.300s", reply);
    return true;
}

static int64_t within(int64_t wanted, int64_t limit) {
    return limit > 0 && limit < wanted ? limit : wanted;
}

static bool pull(session *s, const demand *d, fault *f) {
    if (s->drained || d->room <= s->awaited || (s->awaited && d->room - s->awaited < d->window / 4))
        return true;
    int64_t count =
        s->cramped ? 1 : within((int64_t)(d->room - s->awaited), s->terms.most_messages);
    char request[128], reply[INBOX_SIZE];
    snprintf(request, sizeof request,
             "{\"batch\":%" PRId64 ",\"max_bytes\":%" PRId64 ",\"expires\":%" PRId64 "}", count,
             within(s->cramped ? LARGEST_MESSAGE_BYTES : PULL_BYTES, s->terms.most_bytes),
             within(PULL_WAIT_NS, s->terms.longest_wait_ns));
    snprintf(reply, sizeof reply, "%s.pull", s->inbox);
    s->cramped = false;
    await(s, (size_t)count);
    return nats_library_check(libnats.natsConnection_PublishRequestString(
                                  s->connection, s->terms.subject, reply, request),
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
    bool ok = !d || pull(s, d, f);
    // While a backlog drains, messages cross threads in batches, a millisecond late at worst.
    bool busy = d && d->window >= BUSY_WINDOW && clock_monotonic_ns() - s->heard_ns < 2 * NS_PER_MS;
    pthread_mutex_lock(&s->lock);
    message_list batch = s->arrived;
    s->arrived = s->spare;
    s->wake_at = busy ? d->window / 4 : 1;
    bool ended = s->ended;
    pthread_mutex_unlock(&s->lock);

    for (size_t i = 0; i < batch.count; i++) {
        natsMsg *m = batch.items[i];
        const char *reply = libnats.natsMsg_GetReply(m);
        ok &= !d ? take_confirmation(s, m, f)
                 : (reply ? take_message(s, m, reply, f) : take_status(s, m, f));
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
    link_wait(s->link, -1, busy ? 1 : timeout_ms);
    return true;
}

static bool is_plain(bytes text, const char *forbidden) {
    for (size_t i = 0; i < text.len; i++)
        if ((unsigned char)text.ptr[i] <= ' ' || strchr(forbidden, text.ptr[i]))
            return false;
    return text.len > 0;
}

// The server's own subjects start with `$`, and a handler's message must not become a command.
static bool is_subject(bytes name) {
    return is_plain(name, "*>") && name.len <= LONGEST_SUBJECT && name.ptr[0] != '.' &&
           name.ptr[name.len - 1] != '.' && !memmem(name.ptr, name.len, "..", 2) &&
           !bytes_start_with(name, BYTES("$JS.")) && !bytes_start_with(name, BYTES("$SYS."));
}

static natsStatus add_header(natsMsg *m, bytes name, bytes text) {
    char *name_copy = memory_text(name), *text_copy = memory_text(text);
    // libnats cannot read a blank value back.
    bool blank = !text_copy[strspn(text_copy, " \t\r\n\v\f")];
    natsStatus status = blank ? NATS_OK : libnats.natsMsgHeader_Add(m, name_copy, text_copy);
    free(name_copy);
    free(text_copy);
    return status;
}

static natsStatus add_headers(natsMsg *m, const departure *d) {
    // JetStream's ids count for the whole stream, and a dedup id for one destination.
    buffer id = {0};
    buffer_append(&id, d->name);
    buffer_put(&id, ' ');
    buffer_append(&id, d->headers[0].value);
    natsStatus status = add_header(m, BYTES("Nats-Msg-Id"), buffer_bytes(&id));
    buffer_free(&id);
    for (size_t i = 0; i < d->header_count && status == NATS_OK; i++) {
        if (!is_plain(d->headers[i].name, ":"))
            return NATS_INVALID_ARG;
        if (!bytes_start_with(d->headers[i].name, BYTES("Nats-")))
            status = add_header(m, d->headers[i].name, d->headers[i].value);
    }
    return status;
}

static bool send_message(void *self, const departure *d, fault *f) {
    session *s = self;
    if (!is_subject(d->name)) {
        outbound_reject(s->link->out, d->serial, "the destination is not a NATS subject");
        return true;
    }
    s->scratch.len = 0;
    buffer_append(&s->scratch, d->name);
    buffer_put(&s->scratch, '\0');
    char reply[INBOX_SIZE];
    snprintf(reply, sizeof reply, "%s.%" PRIu64, s->inbox, d->serial);
    bytes body = message_body(d->message);
    // No stream holds a requester's inbox, so nothing would confirm a reply to it.
    bool stored = !bytes_start_with(d->name, BYTES("_INBOX."));
    natsMsg *m = NULL;
    natsStatus status =
        libnats.natsMsg_Create(&m, s->scratch.ptr, stored ? reply : NULL, body.ptr, (int)body.len);
    status = status ? status : add_headers(m, d);
    status = status ? status : libnats.natsConnection_PublishMsg(s->connection, m);
    libnats.natsMsg_Destroy(m);
    if (status == NATS_INVALID_ARG || status == NATS_MAX_PAYLOAD) {
        outbound_reject(s->link->out, d->serial,
                        status == NATS_MAX_PAYLOAD
                            ? "the message is larger than the server's max_payload"
                            : "a property's name has a space or a colon, which NATS forbids");
        return true;
    }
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
