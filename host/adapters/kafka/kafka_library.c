#ifdef MOONBEAN_HAS_KAFKA
#include "adapters/kafka/kafka_library.h"

#include "base/clock.h"
#include "base/limit.h"

#include <stdio.h>
#include <strings.h>

#define PROPERTY_PREFIX "properties."
#define PROBE_MS 1000
// Before 2.6.1 the library sent SCRAM's nonce back with a part repeated.
#define SOUND_SCRAM_VERSION 0x02060100
// The library's ceiling for a message, and its default for an answer.
#define MOST_MESSAGE_BYTES 1000000000
#define USUAL_ANSWER_BYTES 100000000
#define FRAMING_BYTES (1 << 20)

kafka_functions rdk;

bool kafka_library_load(fault *f) {
    static const char *const names[] = {KAFKA_FUNCTIONS(DYNAMIC_NAME) NULL};
    static dynamic_library library = {"librdkafka.so.1", names, &rdk, false};
    return dynamic_load(&library, f);
}

// The broker can only say that the credentials are wrong.
static bool may_be_old_scram(const kafka_client *c, int error, const char *reason) {
    const char *mechanism = link_text(c->link, PROPERTY_PREFIX "sasl.mechanism");
    return error == RD_KAFKA_RESP_ERR__AUTHENTICATION &&
           strstr(reason, "SASL authentication error") &&
           bytes_start_with(bytes_of(mechanism), BYTES("SCRAM")) &&
           rdk.rd_kafka_version() < SOUND_SCRAM_VERSION;
}

static void on_error(rd_kafka_t *handle, int error, const char *reason, void *opaque) {
    (void)handle;
    kafka_client *c = opaque;
    if (error == RD_KAFKA_RESP_ERR__FATAL)
        fault_set(&c->failure, FAULT_UNAVAILABLE, "%s", reason);
    if (error == RD_KAFKA_RESP_ERR__ALL_BROKERS_DOWN)
        c->reachable = false;
    // The library says how long each attempt took, which would make every complaint look new.
    const char *timing = strstr(reason, " (after ");
    int length = (int)(timing ? (size_t)(timing - reason) : strlen(reason));
    if (may_be_old_scram(c, error, reason))
        fault_set(&c->outage, FAULT_UNAVAILABLE,
                  "librdkafka %s cannot log in to Kafka 4 with SCRAM, whatever the password: that "
                  "takes 2.6.1, as in the image or Debian 13. %.*s",
                  rdk.rd_kafka_version_str(), length, reason);
    else if (error != RD_KAFKA_RESP_ERR__ALL_BROKERS_DOWN || !c->outage.code)
        fault_set(&c->outage, FAULT_UNAVAILABLE, "%.*s", length, reason);
}

bool kafka_library_starts_at_end(const adapter_link *l) {
    const char *reset = link_text(l, PROPERTY_PREFIX "auto.offset.reset");
    return reset && (strcasecmp(reset, "latest") == 0 || strcasecmp(reset, "largest") == 0 ||
                     strcasecmp(reset, "end") == 0);
}

static bool set_property(rd_kafka_conf_t *conf, const char *name, const char *text, fault *f) {
    // The library's own text would quote the value, which may be a secret.
    char unused[1];
    rd_kafka_conf_res_t result = rdk.rd_kafka_conf_set(conf, name, text, unused, sizeof unused);
    return result == RD_KAFKA_CONF_OK ||
           fault_set(f, FAULT_INVALID, "librdkafka %s %s",
                     result == RD_KAFKA_CONF_UNKNOWN ? "has no property" : "refuses the value of",
                     name);
}

// Whatever the host's limits let through is the broker's to refuse.
static bool set_size_limit(const adapter_link *l, rd_kafka_conf_t *conf, fault *f) {
    size_t size = limits.body_bytes + limits.header_bytes + FRAMING_BYTES;
    if (l->in && size <= USUAL_ANSWER_BYTES)
        return true;
    char text[VALUE_TEXT_SIZE];
    snprintf(text, sizeof text, "%zu", size < MOST_MESSAGE_BYTES ? size : MOST_MESSAGE_BYTES);
    return set_property(conf, l->in ? "receive.message.max.bytes" : "message.max.bytes", text, f);
}

static bool set_properties(const adapter_link *l, rd_kafka_conf_t *conf, fault *f) {
    bool ok = set_size_limit(l, conf, f) && (!l->in || set_property(conf, "check.crcs", "true", f));
    for (size_t i = 0; ok && i < l->options.setting_count; i++) {
        const link_setting *setting = &l->options.settings[i];
        if (bytes_start_with(bytes_of(setting->name), BYTES(PROPERTY_PREFIX)))
            ok = set_property(conf, setting->name + strlen(PROPERTY_PREFIX), setting->value, f);
    }
    // The consumer picks its own start. When retention passes it, it must not skip what is left.
    return ok && (!kafka_library_starts_at_end(l) ||
                  set_property(conf, "auto.offset.reset", "earliest", f));
}

bool kafka_client_open(kafka_client *c, adapter_link *l, rd_kafka_conf_t *conf, fault *f) {
    c->link = l;
    rdk.rd_kafka_conf_set_opaque(conf, c);
    rdk.rd_kafka_conf_set_error_cb(conf, on_error);
    rdk.rd_kafka_conf_set_log_cb(conf, NULL);
    char why[sizeof f->text];
    if (set_properties(l, conf, f) &&
        !(c->handle = rdk.rd_kafka_new(l->in ? RD_KAFKA_CONSUMER : RD_KAFKA_PRODUCER, conf, why,
                                       sizeof why)))
        fault_set(f, FAULT_INVALID, "%s", why);
    if (!c->handle) {
        rdk.rd_kafka_conf_destroy(conf);
        return false;
    }
    if (l->in)
        rdk.rd_kafka_poll_set_consumer(c->handle);
    c->queue =
        l->in ? rdk.rd_kafka_queue_get_consumer(c->handle) : rdk.rd_kafka_queue_get_main(c->handle);
    uint64_t wake = 1;
    rdk.rd_kafka_queue_io_event_enable(c->queue, l->wake_fd, &wake, sizeof wake);
    return true;
}

void kafka_client_close(kafka_client *c) {
    if (!c->handle)
        return;
    rdk.rd_kafka_queue_destroy(c->queue);
    rdk.rd_kafka_destroy_flags(c->handle, RD_KAFKA_DESTROY_F_NO_CONSUMER_CLOSE);
}

bool kafka_client_expect(kafka_client *c, rd_kafka_resp_err_t error, const char *what) {
    if (error && !c->failure.code)
        fault_set(&c->failure, FAULT_UNAVAILABLE, "%s: %s", what, rdk.rd_kafka_err2str(error));
    return !error;
}

bool kafka_client_check(kafka_client *c, fault *f) {
    if (c->failure.code) {
        *f = c->failure;
        return false;
    }
    // The library announces an outage but not its end, so ask.
    if (!c->reachable && clock_monotonic_ns() - c->probed_ns > PROBE_MS * NS_PER_MS &&
        !link_halting(c->link)) {
        const struct rd_kafka_metadata *metadata;
        c->reachable = !rdk.rd_kafka_metadata(c->handle, 0, NULL, &metadata, PROBE_MS);
        c->probed_ns = clock_monotonic_ns();
        if (c->reachable)
            rdk.rd_kafka_metadata_destroy(metadata);
    }
    if (c->reachable ? !c->joining : c->outage.code != FAULT_NONE)
        link_report(c->link, c->reachable ? NULL : &c->outage);
    return true;
}
#endif
