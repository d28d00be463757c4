#ifdef MOONBEAN_HAS_NATS
#include "adapters/nats_consumer.h"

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
    return !bytes_equal(bytes_of(before.Description), bytes_of(config->Description)) ||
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

// A consumer that a host made follows the listener's settings. Any other is left as it is.
static bool adopt(const adapter_link *l, jsCtx *js, jsConsumerInfo **info, fault *f) {
    jsConsumerConfig config = *(*info)->Config;
    bytes description = bytes_of(config.Description), filter = bytes_of(config.FilterSubject);
    if (bytes_of(config.DeliverSubject).len || config.AckPolicy != js_AckExplicit ||
        config.HeadersOnly)
        return fault_set(f, FAULT_INVALID,
                         "consumer %s must be a pull consumer of whole messages, with explicit "
                         "acknowledgement",
                         (*info)->Name);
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

bool nats_consumer_bind(adapter_link *l, natsConnection *connection, pull_terms *terms, fault *f) {
    jsOptions options;
    libnats.jsOptions_Init(&options);
    options.Wait = NATS_PATIENCE_MS;
    jsCtx *js = NULL;
    jsConsumerInfo *info = NULL;
    char *stream = NULL;
    bool ok = nats_library_check(libnats.natsConnection_JetStream(&js, connection, &options),
                                 "cannot use JetStream", f) &&
              (stream = find_stream(l, js, f)) && check_retention(l, js, stream, f);
    if (ok) {
        natsStatus s =
            libnats.js_GetConsumerInfo(&info, js, stream, link_text(l, "subscription"), NULL, NULL);
        ok = s == NATS_NOT_FOUND
                 ? create(l, js, stream, &info, f)
                 : nats_library_check(s, "cannot read the consumer", f) && adopt(l, js, &info, f);
    }
    if (ok) {
        buffer subject = {0};
        buffer_printf(&subject, "$JS.API.CONSUMER.MSG.NEXT.%s.%s", stream, info->Name);
        buffer_put(&subject, '\0');
        const jsConsumerConfig *config = info->Config;
        *terms = (pull_terms){subject.ptr, config->AckWait / NS_PER_MS, config->MaxRequestBatch,
                              config->MaxRequestMaxBytes, config->MaxRequestExpires};
    }
    libnats.jsConsumerInfo_Destroy(info);
    libnats.jsCtx_Destroy(js);
    free(stream);
    return ok;
}
#endif
