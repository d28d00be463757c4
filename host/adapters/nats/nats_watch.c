#ifdef MOONBEAN_HAS_NATS
#include "adapters/nats/nats_watch.h"

#include "base/clock.h"
#include "base/log.h"

#define INTERVAL_NS (2000 * NS_PER_MS)
// A request that the account forbids gets no answer, so each look then costs a whole wait.
#define BLIND_INTERVAL_NS (60000 * NS_PER_MS)

// Stored as it is.
typedef struct {
    uint64_t reach;      // no message up to this sequence is still to be delivered a first time
    uint64_t deliveries; // by the consumer, to any host, repeats included
    uint64_t waiting;    // for a first delivery
    uint64_t handed_back, first_handed_back;
} progress;

struct nats_watch {
    adapter_link *link;
    jsCtx *js;
    const char *stream, *consumer;
    buffer key;
    progress last, stored;
    bool known;      // `last` is set
    bool was_absent; // since `last`
    int64_t next_ns;
};

static uint64_t excess(uint64_t a, uint64_t b) {
    return a > b ? a - b : 0;
}

static uint64_t greater(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

static bool covers(bytes filter, bytes subject) {
    return bytes_equal(filter, subject) ||
           (filter.len && filter.ptr[filter.len - 1] == '>' &&
            bytes_start_with(subject, (bytes){filter.ptr, filter.len - 1}));
}

// Whether every sequence number stands for a message that the consumer wants.
static bool wants_all(const nats_watch *w, const jsStreamConfig *stream,
                      const jsConsumerConfig *consumer) {
    bool all =
        !stream->Mirror && !stream->SourcesLen &&
        (consumer->DeliverPolicy == js_DeliverAll || consumer->DeliverPolicy == js_DeliverNew);
    for (int i = 0; all && i < stream->SubjectsLen; i++)
        all = covers(bytes_of(w->link->options.destination), bytes_of(stream->Subjects[i]));
    return all;
}

// `removed` is the last sequence that the stream has dropped from its front.
static uint64_t count_unseen(const nats_watch *w, const jsStreamInfo *stream,
                             const jsConsumerInfo *consumer, uint64_t removed, bool exact) {
    const progress *last = &w->last;
    uint64_t deliveries = excess(consumer->Delivered.Consumer, last->deliveries);
    // A purge moves the consumer on too, so its own place counts only if it has delivered.
    uint64_t reach = deliveries ? greater(last->reach, consumer->Delivered.Stream) : last->reach;
    uint64_t overtaken = excess(removed, reach);
    if (exact) {
        uint64_t passed = excess(greater(removed, consumer->Delivered.Stream), last->reach);
        return greater(overtaken, excess(passed, deliveries));
    }
    // There, other consumers' acknowledgements remove messages too.
    if (stream->Config->Retention != js_LimitsPolicy)
        return overtaken ? excess(last->waiting, deliveries + consumer->NumPending) : 0;
    // A consumer that is up to date and pulled from has only passed over other subjects.
    return consumer->NumPending || (w->was_absent && !consumer->NumWaiting) ? overtaken : 0;
}

static void compare(nats_watch *w, const jsStreamInfo *stream, const jsConsumerInfo *consumer) {
    uint64_t removed = excess(stream->State.FirstSeq, 1), deliveries = consumer->Delivered.Consumer;
    progress *last = &w->last;
    // A stream that was made anew starts its sequences again.
    w->known &= stream->State.LastSeq >= last->reach;
    if (!w->known)
        *last = (progress){.reach = deliveries ? consumer->Delivered.Stream
                                               : greater(removed, consumer->Delivered.Stream),
                           .deliveries = deliveries};
    bool exact = wants_all(w, stream->Config, consumer->Config) && deliveries >= last->deliveries &&
                 (last->deliveries || consumer->Config->DeliverPolicy == js_DeliverAll);
    uint64_t lost = count_unseen(w, stream, consumer, removed, exact);
    if (last->handed_back && deliveries == last->deliveries) {
        uint64_t gone = excess(removed + 1, last->first_handed_back);
        lost += gone < last->handed_back ? gone : last->handed_back;
    }
    if (lost)
        link_lose(w->link, lost, "stream %s discarded them before consumer %s had finished them%s",
                  w->stream, w->consumer,
                  exact ? "" : "; the count may include messages on its other subjects");
    uint64_t reach = greater(greater(last->reach, removed), consumer->Delivered.Stream);
    *last =
        (progress){.reach = consumer->NumPending ? reach : greater(reach, stream->State.LastSeq),
                   .deliveries = deliveries,
                   .waiting = consumer->NumPending};
    // Where each sequence counts, only the consumer's own word may move its place.
    if (exact)
        last->reach = reach;
    w->known = true;
    w->was_absent = false;
}

void nats_watch_look(nats_watch *w, bool now) {
    if (!now && clock_monotonic_ns() < w->next_ns)
        return;
    jsStreamInfo *stream = NULL;
    jsConsumerInfo *consumer = NULL;
    // In this order, what has gone from the stream had gone by the time the consumer was read.
    natsStatus s = libnats.js_GetStreamInfo(&stream, w->js, w->stream, NULL, NULL);
    s = s ? s : libnats.js_GetConsumerInfo(&consumer, w->js, w->stream, w->consumer, NULL, NULL);
    fault f;
    nats_library_check(s, "cannot tell what the stream has discarded", &f);
    if (s == NATS_OK)
        compare(w, stream, consumer);
    else if (w->was_absent)
        log_warn("connection %s: %s", w->link->options.connection, f.text);
    w->next_ns = clock_monotonic_ns() + (s == NATS_TIMEOUT ? BLIND_INTERVAL_NS : INTERVAL_NS);
    libnats.jsConsumerInfo_Destroy(consumer);
    libnats.jsStreamInfo_Destroy(stream);
}

void nats_watch_hand_back(nats_watch *w, uint64_t sequence) {
    if (!w->last.handed_back++ || sequence < w->last.first_handed_back)
        w->last.first_handed_back = sequence;
}

// If this fails, a later look compares with an older one.
static void save(nats_watch *w) {
    if (!w->known || memcmp(&w->last, &w->stored, sizeof w->last) == 0)
        return;
    fault ignored;
    keyed_value entry = {buffer_bytes(&w->key), {(const char *)&w->last, sizeof w->last}};
    if (broker_submit_and_wait(w->link->broker, &(submission){.values = &entry, .value_count = 1},
                               &ignored))
        w->stored = w->last;
}

nats_watch *nats_watch_open(adapter_link *l, jsCtx *js, const char *stream, const char *consumer) {
    nats_watch *w = NEW(nats_watch);
    *w = (nats_watch){
        .link = l, .js = js, .stream = stream, .consumer = consumer, .was_absent = true};
    buffer_printf(&w->key, "progress/%s/%s/%s", l->options.connection, stream, consumer);
    char *stored = NULL;
    size_t size;
    fault unknown;
    w->known = broker_read_value(l->broker, buffer_bytes(&w->key), &stored, &size, &unknown) &&
               stored && size == sizeof w->stored;
    if (w->known)
        memcpy(&w->stored, stored, size);
    w->last = w->stored;
    free(stored);
    nats_watch_look(w, true);
    save(w);
    return w;
}

void nats_watch_close(nats_watch *w) {
    save(w);
    buffer_free(&w->key);
    free(w);
}
#endif
