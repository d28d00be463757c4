#ifdef MOONBEAN_HAS_KAFKA
#include "adapters/kafka_consumer.h"

#include "adapters/inbound.h"
#include "base/clock.h"

#include <endian.h>
#include <stdio.h>
#include <xxhash.h>

// How far a partition may be read ahead of its first unfinished message.
#define SPAN 2048
#define MOST_AT_ONCE 1024
#define MOST_BYTES_AT_ONCE (16 << 20)
#define COMMIT_INTERVAL_NS (100 * NS_PER_MS)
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
    int64_t position; // every message before this offset is finished; 0 until one is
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
    int64_t committed_ns, flowing_ns;
} session;

static rd_kafka_topic_partition_list_t *positions(const session *s) {
    rd_kafka_topic_partition_list_t *list = rdk.rd_kafka_topic_partition_list_new(1);
    for (size_t i = 0; i < s->partitions.count; i++) {
        const partition *p = s->partitions.items[i];
        if (!p->position)
            continue;
        rd_kafka_topic_partition_t *entry =
            rdk.rd_kafka_topic_partition_list_add(list, p->topic, p->number);
        entry->offset = p->position;
        entry->metadata = memory_text(bytes_of(inbound_mark(s->client.link->in)));
        entry->metadata_size = strlen(entry->metadata);
    }
    return list;
}

static void commit(session *s, bool wait) {
    rd_kafka_topic_partition_list_t *list = positions(s);
    if (list->cnt && wait) {
        rd_kafka_queue_t *replies = rdk.rd_kafka_queue_new(s->client.handle);
        if (!rdk.rd_kafka_commit_queue(s->client.handle, list, replies, NULL, NULL))
            rdk.rd_kafka_event_destroy(rdk.rd_kafka_queue_poll(replies, KAFKA_PATIENCE_MS));
        rdk.rd_kafka_queue_destroy(replies);
    } else if (list->cnt) {
        rdk.rd_kafka_commit(s->client.handle, list, true);
    }
    rdk.rd_kafka_topic_partition_list_destroy(list);
    s->dirty = false;
    s->committed_ns = clock_monotonic_ns();
}

static void on_commit(rd_kafka_t *handle, rd_kafka_resp_err_t error,
                      rd_kafka_topic_partition_list_t *offsets, void *opaque) {
    (void)handle, (void)offsets;
    session *s = opaque;
    s->dirty |= error != RD_KAFKA_RESP_ERR_NO_ERROR;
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
static bool check_marks(session *s, const rd_kafka_topic_partition_list_t *assigned) {
    kafka_client *c = &s->client;
    rd_kafka_topic_partition_list_t *list = rdk.rd_kafka_topic_partition_list_copy(assigned);
    bool ok = !list->cnt ||
              kafka_client_expect(c, rdk.rd_kafka_committed(c->handle, list, KAFKA_PATIENCE_MS),
                                  "cannot read the group's offsets");
    for (int i = 0; ok && i < list->cnt; i++) {
        const rd_kafka_topic_partition_t *entry = &list->elems[i];
        ok = inbound_may_share(c->link->in, (bytes){entry->metadata, entry->metadata_size},
                               &c->failure);
    }
    rdk.rd_kafka_topic_partition_list_destroy(list);
    return ok;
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
    if (s->closing || !check_marks(s, list)) {
        rdk.rd_kafka_assign(handle, NULL);
        return;
    }
    for (int i = 0; i < list->cnt; i++) {
        partition *p = NEW(partition);
        buffer group = {0};
        buffer_printf(&group, "%s/%d", list->elems[i].topic, (int)list->elems[i].partition);
        buffer_put(&group, '\0');
        p->group = group.ptr;
        p->topic = memory_text(bytes_of(list->elems[i].topic));
        p->number = list->elems[i].partition;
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

static void put_headers(inbound *in, const rd_kafka_message_t *m) {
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
    if (rdk.rd_kafka_message_headers(m, &headers))
        return;
    const char *name;
    const void *text;
    size_t size;
    for (size_t i = 0; !rdk.rd_kafka_header_get_all(headers, i, &name, &text, &size); i++)
        if (text)
            inbound_header(in, bytes_of(name), (bytes){text, size});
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
    put_headers(c->link->in, m);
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
    if (s->revoking && inbound_recall(c->link->in))
        give_up_partitions(s);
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
