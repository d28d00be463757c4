#ifdef MOONBEAN_HAS_KAFKA
#include "adapters/kafka/kafka_consumer.h"

#include "adapters/inbound.h"
#include "base/clock.h"
#include "base/log.h"

#include <endian.h>
#include <inttypes.h>
#include <stdio.h>
#include <xxhash.h>

// How far a partition may be read ahead of its first unfinished message.
#define SPAN 2048
#define MOST_AT_ONCE 1024
#define MOST_BYTES_AT_ONCE (16 << 20)
#define COMMIT_INTERVAL_NS (100 * NS_PER_MS)
#define WATCH_INTERVAL_NS (1000 * NS_PER_MS)
// A partition that blocks the others for this long is paused, which discards what was prefetched.
#define STALL_NS (250 * NS_PER_MS)

typedef struct {
    char *topic, *group;
    int32_t number;
    uint64_t oldest, next; // places in `read`
    struct {
        int64_t offset;
        bool finished;
    } read[SPAN];
    int64_t position; // every message before this offset is finished; negative if not known
    int64_t expected; // the offset after the last that was read; negative if not known
    bool paused;
} partition;

typedef struct {
    partition *partition;
    uint64_t place;
} claim;

typedef struct {
    kafka_client client;
    ARRAY(partition *) partitions;
    partition *recent; // messages come in runs
    bool revoking, closing;
    bool dirty; // some position is not committed
    int64_t committed_ns, flowing_ns, watched_ns;
} session;

static rd_kafka_topic_partition_list_t *positions(const session *s) {
    rd_kafka_topic_partition_list_t *list = rdk.rd_kafka_topic_partition_list_new(1);
    for (size_t i = 0; i < s->partitions.count; i++) {
        const partition *p = s->partitions.items[i];
        if (p->position < 0)
            continue;
        rd_kafka_topic_partition_t *entry =
            rdk.rd_kafka_topic_partition_list_add(list, p->topic, p->number);
        entry->offset = p->position;
        entry->metadata = memory_text(bytes_of(inbound_mark(s->client.link->in)));
        entry->metadata_size = strlen(entry->metadata);
    }
    return list;
}

static rd_kafka_resp_err_t commit_and_wait(session *s,
                                           const rd_kafka_topic_partition_list_t *list) {
    rd_kafka_queue_t *replies = rdk.rd_kafka_queue_new(s->client.handle);
    rd_kafka_resp_err_t error =
        rdk.rd_kafka_commit_queue(s->client.handle, list, replies, NULL, NULL);
    if (!error) {
        rd_kafka_event_t *reply = rdk.rd_kafka_queue_poll(replies, KAFKA_PATIENCE_MS);
        error = reply ? rdk.rd_kafka_event_error(reply) : RD_KAFKA_RESP_ERR__TIMED_OUT;
        rdk.rd_kafka_event_destroy(reply);
    }
    rdk.rd_kafka_queue_destroy(replies);
    return error;
}

static void commit(session *s, bool wait) {
    rd_kafka_topic_partition_list_t *list = positions(s);
    rd_kafka_resp_err_t error = RD_KAFKA_RESP_ERR_NO_ERROR;
    if (list->cnt)
        error = wait ? commit_and_wait(s, list) : rdk.rd_kafka_commit(s->client.handle, list, true);
    if (error && wait && s->dirty)
        log_warn("connection %s: cannot commit the offsets of %s, so another host may repeat its "
                 "last messages: %s",
                 s->client.link->options.connection, s->client.link->options.listener,
                 rdk.rd_kafka_err2str(error));
    rdk.rd_kafka_topic_partition_list_destroy(list);
    s->dirty = error != RD_KAFKA_RESP_ERR_NO_ERROR;
    s->committed_ns = clock_monotonic_ns();
}

// A request for several partitions can succeed, and fail for some of them.
static rd_kafka_resp_err_t first_error(rd_kafka_resp_err_t error,
                                       const rd_kafka_topic_partition_list_t *list) {
    for (int i = 0; !error && list && i < list->cnt; i++)
        error = list->elems[i].err;
    return error;
}

static void on_commit(rd_kafka_t *handle, rd_kafka_resp_err_t error,
                      rd_kafka_topic_partition_list_t *offsets, void *opaque) {
    (void)handle;
    session *s = opaque;
    s->dirty |= first_error(error, offsets) != RD_KAFKA_RESP_ERR_NO_ERROR;
}

static void forget_partitions(session *s) {
    for (size_t i = 0; i < s->partitions.count; i++) {
        free(s->partitions.items[i]->topic);
        free(s->partitions.items[i]->group);
        free(s->partitions.items[i]);
    }
    s->partitions.count = 0;
    s->recent = NULL;
}

static void set_paused(session *s, partition *p, bool paused) {
    rd_kafka_topic_partition_list_t *list = rdk.rd_kafka_topic_partition_list_new(1);
    rdk.rd_kafka_topic_partition_list_add(list, p->topic, p->number);
    (paused ? rdk.rd_kafka_pause_partitions : rdk.rd_kafka_resume_partitions)(s->client.handle,
                                                                              list);
    rdk.rd_kafka_topic_partition_list_destroy(list);
    p->paused = paused;
}

static void give_up_partitions(session *s) {
    if (s->client.reachable)
        commit(s, true);
    // A pause would outlast the assignment.
    for (size_t i = 0; i < s->partitions.count; i++)
        if (s->partitions.items[i]->paused)
            set_paused(s, s->partitions.items[i], false);
    forget_partitions(s);
    if (s->revoking)
        rdk.rd_kafka_assign(s->client.handle, NULL);
    s->revoking = false;
}

// Each committed offset carries the mark of the selector that skipped messages up to it.
static bool read_offsets(kafka_client *c, rd_kafka_topic_partition_list_t *list) {
    rd_kafka_resp_err_t error = rdk.rd_kafka_committed(c->handle, list, KAFKA_PATIENCE_MS);
    bool ok = kafka_client_expect(c, first_error(error, list), "cannot read the group's offsets");
    for (int i = 0; ok && i < list->cnt; i++) {
        const rd_kafka_topic_partition_t *entry = &list->elems[i];
        ok = inbound_may_share(c->link->in, (bytes){entry->metadata, entry->metadata_size},
                               &c->failure);
    }
    return ok;
}

// A partition that the group has no offset for gets one at once, which shows later what retention
// has taken. If its leader does not answer, the library finds the start, and the first message
// tells.
static void choose_starts(kafka_client *c, rd_kafka_topic_partition_list_t *list) {
    int64_t edge =
        kafka_library_starts_at_end(c->link) ? RD_KAFKA_OFFSET_END : RD_KAFKA_OFFSET_BEGINNING;
    rd_kafka_topic_partition_list_t *edges = rdk.rd_kafka_topic_partition_list_new(1);
    for (int i = 0; i < list->cnt; i++)
        if (list->elems[i].offset < 0)
            rdk.rd_kafka_topic_partition_list_add(edges, list->elems[i].topic,
                                                  list->elems[i].partition)
                ->offset = edge;
    bool found = edges->cnt && !rdk.rd_kafka_offsets_for_times(c->handle, edges, KAFKA_PATIENCE_MS);
    const rd_kafka_topic_partition_t *next = edges->elems;
    for (int i = 0; i < list->cnt; i++) {
        if (list->elems[i].offset >= 0)
            continue;
        if (found && !next->err && next->offset >= 0)
            list->elems[i].offset = next->offset;
        else
            list->elems[i].offset = edge;
        next++;
    }
    rdk.rd_kafka_topic_partition_list_destroy(edges);
}

static void on_rebalance(rd_kafka_t *handle, rd_kafka_resp_err_t event,
                         rd_kafka_topic_partition_list_t *list, void *opaque) {
    session *s = opaque;
    bool assigned = event == RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS;
    if (!assigned && !s->closing) {
        // The pump answers, once running handlers have finished and their offsets are committed.
        s->revoking = true;
        return;
    }
    if (s->closing || (list->cnt && !read_offsets(&s->client, list))) {
        rdk.rd_kafka_assign(handle, NULL);
        return;
    }
    choose_starts(&s->client, list);
    s->client.joining = false;
    s->dirty = true;
    for (int i = 0; i < list->cnt; i++) {
        partition *p = NEW(partition);
        buffer group = {0};
        buffer_printf(&group, "%s/%d", list->elems[i].topic, (int)list->elems[i].partition);
        buffer_put(&group, '\0');
        p->group = group.ptr;
        p->topic = memory_text(bytes_of(list->elems[i].topic));
        p->number = list->elems[i].partition;
        p->position = p->expected = list->elems[i].offset;
        ARRAY_PUSH(s->partitions, p);
    }
    kafka_client_expect(&s->client, rdk.rd_kafka_assign(handle, list), "cannot take partitions");
}

// The others get the partitions at once, where silence would make them wait out the lease.
static void leave_group(session *s) {
    kafka_client *c = &s->client;
    rd_kafka_error_t *error = rdk.rd_kafka_consumer_close_queue(c->handle, c->queue);
    int64_t deadline_ns = clock_monotonic_ns() + KAFKA_PATIENCE_MS * NS_PER_MS;
    while (!error && !rdk.rd_kafka_consumer_closed(c->handle) &&
           clock_monotonic_ns() < deadline_ns) {
        rd_kafka_message_t *m = rdk.rd_kafka_consumer_poll(c->handle, 10);
        if (m)
            rdk.rd_kafka_message_destroy(m);
    }
    rdk.rd_kafka_error_destroy(error);
}

void kafka_consumer_close(void *self) {
    session *s = self;
    s->closing = true;
    if (s->client.handle) {
        give_up_partitions(s);
        leave_group(s);
    }
    kafka_client_close(&s->client);
    free(s->partitions.items);
    free(s);
}

void *kafka_consumer_open(adapter_link *l, fault *f) {
    session *s = NEW(session);
    s->client.joining = true;
    rd_kafka_conf_t *conf = rdk.rd_kafka_conf_new();
    rdk.rd_kafka_conf_set_rebalance_cb(conf, on_rebalance);
    rdk.rd_kafka_conf_set_offset_commit_cb(conf, on_commit);
    if (!kafka_client_open(&s->client, l, conf, f)) {
        kafka_consumer_close(s);
        return NULL;
    }
    rd_kafka_topic_partition_list_t *topics = rdk.rd_kafka_topic_partition_list_new(1);
    rdk.rd_kafka_topic_partition_list_add(topics, l->options.destination, RD_KAFKA_PARTITION_UA);
    kafka_client_expect(&s->client, rdk.rd_kafka_subscribe(s->client.handle, topics),
                        "cannot subscribe");
    rdk.rd_kafka_topic_partition_list_destroy(topics);
    return s;
}

void kafka_consumer_acknowledge(void *self, bytes receipt) {
    session *s = self;
    claim c;
    memcpy(&c, receipt.ptr, sizeof c);
    partition *p = c.partition;
    p->read[c.place % SPAN].finished = true;
    for (; p->oldest < p->next && p->read[p->oldest % SPAN].finished; p->oldest++) {
        p->position = p->read[p->oldest % SPAN].offset + 1;
        s->dirty = true;
    }
}

static bool is_full(const partition *p) {
    return p->next - p->oldest == SPAN;
}

static bool holds(const partition *p, const char *topic, int32_t number) {
    return p && p->number == number && strcmp(p->topic, topic) == 0;
}

static partition *find_partition(session *s, const char *topic, int32_t number) {
    for (size_t i = 0; !holds(s->recent, topic, number); i++) {
        if (i == s->partitions.count)
            return NULL;
        s->recent = s->partitions.items[i];
    }
    return s->recent;
}

// Moves past offsets that hold no message.
static void advance(session *s, partition *p, int64_t offset) {
    p->expected = offset;
    if (p->oldest == p->next) {
        p->position = offset;
        s->dirty = true;
    }
}

// Where the partition began at the last fetch, or a negative number.
static int64_t first_offset(const session *s, const partition *p) {
    int64_t low, high;
    return rdk.rd_kafka_get_watermark_offsets(s->client.handle, p->topic, p->number, &low, &high)
               ? -1
               : low;
}

// Compaction and transactions leave gaps too, but only retention moves the partition's beginning.
static void note_beginning(session *s, partition *p, int64_t first) {
    if (p->expected < 0 || first <= p->expected)
        return;
    link_lose(s->client.link, (uint64_t)(first - p->expected),
              "Kafka's retention deleted offsets %" PRId64 " to %" PRId64
              " of %s before the group had finished them",
              p->expected, first - 1, p->group);
    advance(s, p, first);
}

// No message comes to show the gap in a partition that retention has emptied.
static void watch_retention(session *s, int64_t now_ns) {
    if (now_ns - s->watched_ns < WATCH_INTERVAL_NS || s->revoking)
        return;
    s->watched_ns = now_ns;
    rd_kafka_topic_partition_list_t *read = rdk.rd_kafka_topic_partition_list_new(1);
    for (size_t i = 0; i < s->partitions.count; i++)
        rdk.rd_kafka_topic_partition_list_add(read, s->partitions.items[i]->topic,
                                              s->partitions.items[i]->number);
    rdk.rd_kafka_position(s->client.handle, read);
    for (size_t i = 0; i < s->partitions.count; i++) {
        partition *p = s->partitions.items[i];
        int64_t first = first_offset(s, p);
        // What was fetched before it was deleted is still to come.
        if (rdk.rd_kafka_queue_length(s->client.queue))
            break;
        note_beginning(s, p, first);
        // The library passes over a transaction's last marker. Until this assignment has had a
        // message, its position may be an earlier one's.
        if (p->next && !read->elems[i].err && read->elems[i].offset > p->expected)
            advance(s, p, read->elems[i].offset);
    }
    rdk.rd_kafka_topic_partition_list_destroy(read);
}

static bool put_headers(inbound *in, const rd_kafka_message_t *m) {
    char scratch[VALUE_TEXT_SIZE];
    if (m->key)
        inbound_header(in, BYTES("kafkaKey"), (bytes){m->key, m->key_len});
    inbound_header(in, BYTES("kafkaPartition"),
                   value_text((value){.type = VALUE_INTEGER, .integer = m->partition}, scratch));
    inbound_header(in, BYTES("kafkaOffset"),
                   value_text((value){.type = VALUE_INTEGER, .integer = m->offset}, scratch));
    if (!m->payload)
        inbound_header(in, BYTES("kafkaTombstone"), BYTES("true"));
    rd_kafka_headers_t *headers;
    rd_kafka_resp_err_t error = rdk.rd_kafka_message_headers(m, &headers);
    if (error)
        return error == RD_KAFKA_RESP_ERR__NOENT;
    const char *name;
    const void *text;
    size_t size;
    for (size_t i = 0; !rdk.rd_kafka_header_get_all(headers, i, &name, &text, &size); i++)
        if (text)
            inbound_header(in, bytes_of(name), (bytes){text, size});
    return true;
}

static void take(session *s, const rd_kafka_message_t *m) {
    kafka_client *c = &s->client;
    if (m->err) {
        fault_set(&c->failure, FAULT_UNAVAILABLE, "%s", rdk.rd_kafka_message_errstr(m));
        return;
    }
    partition *p = find_partition(s, rdk.rd_kafka_topic_name(m->rkt), m->partition);
    if (!p || is_full(p) || s->revoking) {
        fault_set(&c->failure, FAULT_UNAVAILABLE,
                  "a message came from a partition that is stopped");
        return;
    }
    if (m->offset > p->expected) {
        int64_t first = first_offset(s, p);
        note_beginning(s, p, first < m->offset ? first : m->offset);
        advance(s, p, m->offset);
    }
    p->expected = m->offset + 1;
    claim receipt = {p, p->next++};
    p->read[receipt.place % SPAN].offset = m->offset;
    p->read[receipt.place % SPAN].finished = false;
    arrival a = {
        .body = {m->payload ? m->payload : "", m->len},
        .receipt = {(const char *)&receipt, sizeof receipt},
        .timestamp_ms = rdk.rd_kafka_message_timestamp(m, NULL),
    };
    // The time and the body tell a message from one that had its offset before the topic was made
    // anew.
    uint64_t identity[] = {XXH3_64bits(p->group, strlen(p->group)), htobe64((uint64_t)m->offset),
                           XXH3_64bits_withSeed(a.body.ptr, a.body.len, (uint64_t)a.timestamp_ms)};
    a.identity = (bytes){(const char *)identity, sizeof identity};
    inbound_begin(c->link->in, bytes_of(p->topic), bytes_of(p->group));
    if (!put_headers(c->link->in, m))
        a.defect = "the message's Kafka headers are malformed";
    inbound_deliver(c->link->in, &a);
}

// All partitions share one queue, which also brings the group's events, so it must keep moving.
// Returns whether the next message, whichever partition it is from, can be taken.
static bool regulate(session *s, const demand *d, int64_t now_ns) {
    bool stalled = now_ns - s->flowing_ns > STALL_NS, clear = true;
    for (size_t i = 0; i < s->partitions.count; i++) {
        partition *p = s->partitions.items[i];
        bool blocked = !d->room || is_full(p);
        if (p->paused ? d->room && p->next - p->oldest <= SPAN / 2 : blocked && stalled)
            set_paused(s, p, !p->paused);
        clear &= p->paused || !blocked;
    }
    if (clear)
        s->flowing_ns = now_ns;
    return clear;
}

bool kafka_consumer_pump(void *self, const demand *d, int timeout_ms, fault *f) {
    session *s = self;
    kafka_client *c = &s->client;
    int64_t now_ns = clock_monotonic_ns();
    if (s->revoking && inbound_hand_back(c->link->in))
        give_up_partitions(s);
    watch_retention(s, now_ns);
    if (s->dirty && c->reachable && now_ns - s->committed_ns > COMMIT_INTERVAL_NS)
        commit(s, false);
    bool clear = regulate(s, d, now_ns);
    size_t count = 0, size = 0;
    for (rd_kafka_message_t *m; clear && (m = rdk.rd_kafka_consumer_poll(c->handle, 0));) {
        take(s, m);
        size += m->len;
        rdk.rd_kafka_message_destroy(m);
        clear = ++count < d->room && count < MOST_AT_ONCE && size < MOST_BYTES_AT_ONCE &&
                !c->failure.code && !is_full(s->recent);
    }
    if (!kafka_client_check(c, f))
        return false;
    if (!count && !(clear && rdk.rd_kafka_queue_length(c->queue)))
        link_wait(c->link, -1, s->dirty || s->revoking ? INBOUND_TICK_MS : timeout_ms);
    return true;
}
#endif
