#ifdef MOONBEAN_HAS_NATS
#include "adapters/nats/nats_consumer.h"

#include "adapters/inbound.h"
#include "base/clock.h"

// How long the server keeps a non-durable subscription's consumer that nobody pulls from.
#define ABANDONED_NS (60000 * NS_PER_MS)

static char *find_stream(const adapter_link *l, jsCtx *js, fault *f) {
    if (link_text(l, "stream"))
        return memory_text(bytes_of(link_text(l, "stream")));
    jsOptions options;
    libnats.jsOptions_Init(&options);
    options.Stream.Info.SubjectsFilter = l->options.destination;
    jsStreamNamesList *names = NULL;
    natsStatus s = libnats.js_StreamNames(&names, js, &options, NULL);
    char *name = NULL;
    if (s == NATS_NOT_FOUND || (s == NATS_OK && names->Count != 1))
        fault_set(f, FAULT_NOT_FOUND, "%s stream holds the subject %s",
                  names && names->Count ? "more than one" : "no", l->options.destination);
    else if (nats_library_check(s, "cannot list JetStream's streams", f))
        name = memory_text(bytes_of(names->List[0]));
    libnats.jsStreamNamesList_Destroy(names);
    return name;
}

static bool check_retention(const adapter_link *l, jsCtx *js, const char *stream, fault *f) {
    if (!l->options.selector)
        return true;
    jsStreamInfo *info = NULL;
    bool ok = nats_library_check(libnats.js_GetStreamInfo(&info, js, stream, NULL, NULL),
                                 "cannot read the stream's settings", f);
    if (ok && info->Config->Retention == js_WorkQueuePolicy)
        ok = fault_set(f, FAULT_INVALID,
                       "stream %s is a work queue, where a selector would delete the messages "
                       "that it skips: select by subject, or use limits or interest retention",
                       stream);
    libnats.jsStreamInfo_Destroy(info);
    return ok;
}

// Returns whether that changed anything.
static bool configure(const adapter_link *l, jsConsumerConfig *config) {
    jsConsumerConfig before = *config;
    config->Description = inbound_mark(l->in);
    config->FilterSubject = l->options.destination;
    config->AckWait = link_number(l, "lease") * NS_PER_MS;
    config->MaxAckPending = link_number(l, "maxAckPending");
    config->MaxDeliver = -1;
    config->BackOff = NULL;
    config->BackOffLen = 0;
    return before.MaxDeliver > 0 || before.BackOffLen ||
           !bytes_equal(bytes_of(before.Description), bytes_of(config->Description)) ||
           !bytes_equal(bytes_of(before.FilterSubject), bytes_of(config->FilterSubject)) ||
           before.AckWait != config->AckWait || before.MaxAckPending != config->MaxAckPending;
}

static bool create(const adapter_link *l, jsCtx *js, const char *stream, jsConsumerInfo **info,
                   fault *f) {
    jsConsumerConfig config;
    libnats.jsConsumerConfig_Init(&config);
    configure(l, &config);
    config.Durable = link_text(l, "subscription");
    config.AckPolicy = js_AckExplicit;
    config.DeliverPolicy = link_text(l, "transient") ? js_DeliverNew : js_DeliverAll;
    config.InactiveThreshold = link_text(l, "transient") ? ABANDONED_NS : 0;
    return nats_library_check(libnats.js_AddConsumer(info, js, stream, &config, NULL, NULL),
                              "cannot make the consumer", f);
}

static bool refuse(const jsConsumerInfo *info, const char *why, fault *f) {
    return fault_set(f, FAULT_INVALID, "consumer %s %s", info->Name, why);
}

// The server can add a setting of its own, from the stream's consumer_limits.
static bool check_durability(const adapter_link *l, const jsConsumerInfo *info, fault *f) {
    const jsConsumerConfig *config = info->Config;
    if (config->MaxDeliver > 0)
        return refuse(info,
                      "has max_deliver, so the server would give up on messages that are only "
                      "handed back, as at a restart: set it to -1, and use the listener's "
                      "maxDeliveries",
                      f);
    if (link_text(l, "transient"))
        return true;
    if (config->InactiveThreshold > 0)
        return refuse(info,
                      "has inactive_threshold, so the server would delete it during a pause or an "
                      "outage: remove that, there and from the stream's consumer_limits",
                      f);
    return !config->MemoryStorage ||
           refuse(info, "has mem_storage, so a restart of the server would lose its place", f);
}

// libnats does not know of filter_subjects, and shows such a consumer as one with no filter.
static bool check_subjects(const adapter_link *l, natsConnection *connection,
                           const jsConsumerInfo *info, fault *f) {
    if (bytes_of(info->Config->FilterSubject).len)
        return true;
    buffer subject = {0};
    buffer_printf(&subject, "$JS.API.CONSUMER.INFO.%s.%s", info->Stream, info->Name);
    buffer_put(&subject, '\0');
    natsMsg *m = NULL;
    natsStatus s =
        libnats.natsConnection_RequestString(&m, connection, subject.ptr, "", NATS_PATIENCE_MS);
    buffer_free(&subject);
    if (!nats_library_check(s, "cannot read the consumer", f))
        return false;
    yajl_val reply = yajl_tree_parse(libnats.natsMsg_GetData(m), NULL, 0);
    yajl_val filters = NATS_MEMBER(reply, yajl_t_array, "config", "filter_subjects");
    bool read = NATS_MEMBER(reply, yajl_t_object, "config") != NULL, listed = !filters;
    for (size_t i = 0; !listed && i < filters->u.array.len; i++)
        listed = bytes_equal(bytes_of(YAJL_GET_STRING(filters->u.array.values[i])),
                             bytes_of(l->options.destination));
    yajl_tree_free(reply);
    libnats.natsMsg_Destroy(m);
    if (!read)
        return refuse(info, "could not be read", f);
    return listed || fault_set(f, FAULT_CONFLICT, "consumer %s has filter_subjects without %s",
                               info->Name, l->options.destination);
}

// Each redelivery waits for its own step of a backoff.
static int64_t shortest_wait_ns(const jsConsumerConfig *config) {
    int64_t wait_ns = config->AckWait;
    for (int i = 0; i < config->BackOffLen; i++)
        wait_ns = config->BackOff[i] < wait_ns ? config->BackOff[i] : wait_ns;
    return wait_ns;
}

// A consumer that a host made follows the listener's settings. Any other is left as it is.
static bool adopt(const adapter_link *l, jsCtx *js, jsConsumerInfo **info, fault *f) {
    jsConsumerConfig config = *(*info)->Config;
    bytes description = bytes_of(config.Description), filter = bytes_of(config.FilterSubject);
    if (bytes_of(config.DeliverSubject).len)
        return refuse(*info, "has deliver_subject, and must be a pull consumer", f);
    if (config.AckPolicy != js_AckExplicit)
        return refuse(*info, "must have the ack_policy explicit", f);
    if (config.HeadersOnly)
        return refuse(*info, "has headers_only, so its messages would have no bodies", f);
    if (!inbound_may_share(l->in, description, f))
        return false;
    if (!bytes_start_with(description, BYTES(INBOUND_MARK_PREFIX))) {
        if (l->options.selector)
            return fault_set(f, FAULT_CONFLICT,
                             "consumer %s was made by another program, which may be owed what a "
                             "selector skips: give this listener its own subscriptionName",
                             (*info)->Name);
        return !filter.len || bytes_equal(filter, bytes_of(l->options.destination)) ||
               fault_set(f, FAULT_CONFLICT, "consumer %s is for the subject %s, not %s",
                         (*info)->Name, filter.ptr, l->options.destination);
    }
    if (!configure(l, &config))
        return true;
    jsConsumerInfo *old = *info;
    *info = NULL;
    natsStatus s = libnats.js_UpdateConsumer(info, js, old->Stream, &config, NULL, NULL);
    libnats.jsConsumerInfo_Destroy(old);
    return nats_library_check(s, "cannot update the consumer", f);
}

static bool find_consumer(const nats_consumer *c, const adapter_link *l, jsConsumerInfo **info,
                          fault *f) {
    natsStatus s = libnats.js_GetConsumerInfo(info, c->js, c->stream, link_text(l, "subscription"),
                                              NULL, NULL);
    if (s == NATS_NOT_FOUND)
        return create(l, c->js, c->stream, info, f);
    return nats_library_check(s, "cannot read the consumer", f) && adopt(l, c->js, info, f);
}

bool nats_consumer_bind(nats_consumer *c, adapter_link *l, natsConnection *connection, fault *f) {
    jsOptions options;
    libnats.jsOptions_Init(&options);
    options.Wait = NATS_PATIENCE_MS;
    jsConsumerInfo *info = NULL;
    bool ok = nats_library_check(libnats.natsConnection_JetStream(&c->js, connection, &options),
                                 "cannot use JetStream", f) &&
              (c->stream = find_stream(l, c->js, f)) && check_retention(l, c->js, c->stream, f) &&
              find_consumer(c, l, &info, f) && check_durability(l, info, f) &&
              check_subjects(l, connection, info, f);
    if (ok) {
        buffer subject = {0};
        buffer_printf(&subject, "$JS.API.CONSUMER.MSG.NEXT.%s.%s", c->stream, info->Name);
        buffer_put(&subject, '\0');
        const jsConsumerConfig *config = info->Config;
        c->subject = subject.ptr;
        c->ack_wait_ms = shortest_wait_ns(config) / NS_PER_MS;
        c->most_messages = config->MaxRequestBatch;
        c->most_bytes = config->MaxRequestMaxBytes;
        c->longest_wait_ns = config->MaxRequestExpires;
        if (!link_text(l, "transient"))
            c->watch = nats_watch_open(l, c->js, c->stream, link_text(l, "subscription"));
    }
    libnats.jsConsumerInfo_Destroy(info);
    return ok;
}

void nats_consumer_free(nats_consumer *c) {
    if (c->watch)
        nats_watch_close(c->watch);
    libnats.jsCtx_Destroy(c->js);
    free(c->stream);
    free(c->subject);
}
#endif
