// Kafka: the driver, and its outbound half, an idempotent producer.
#ifdef MOONBEAN_HAS_KAFKA
#include "adapters/kafka/kafka_consumer.h"
#include "adapters/outbound.h"
#include "adapters/outside_header.h"

#define USUAL_HEADERS 8
#define LONGEST_TOPIC 249

static bool is_hopeless(rd_kafka_resp_err_t error) {
    return error == RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE ||
           error == RD_KAFKA_RESP_ERR_RECORD_LIST_TOO_LARGE ||
           error == RD_KAFKA_RESP_ERR_TOPIC_EXCEPTION || error == RD_KAFKA_RESP_ERR_INVALID_RECORD;
}

// The library words its own limit as the broker's.
static void reject(kafka_client *c, uint64_t serial, rd_kafka_resp_err_t error, bool by_broker) {
    const char *too_large =
        by_broker ? "the broker refused the message for its size: see the topic's max.message.bytes"
                  : "the message is larger than message.max.bytes in the connection's properties";
    outbound_reject(c->link->out, serial,
                    error == RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE ? too_large
                                                                  : rdk.rd_kafka_err2str(error));
}

static void settle(kafka_client *c, uint64_t serial, rd_kafka_resp_err_t error, const char *topic) {
    // A broker refuses a whole batch for one message's fault. The next session sends one alone.
    if (is_hopeless(error) && outbound_alone(c->link->out))
        reject(c, serial, error, true);
    else if (kafka_client_expect(c, error, topic))
        outbound_confirm(c->link->out, serial);
}

static void on_delivery(rd_kafka_t *handle, const rd_kafka_message_t *m, void *opaque) {
    (void)handle;
    settle(opaque, (uintptr_t)m->_private, m->err, rdk.rd_kafka_topic_name(m->rkt));
}

static void *open_session(adapter_link *l, fault *f) {
    if (l->in)
        return kafka_consumer_open(l, f);
    kafka_client *c = NEW(kafka_client);
    rd_kafka_conf_t *conf = rdk.rd_kafka_conf_new();
    rdk.rd_kafka_conf_set_dr_msg_cb(conf, on_delivery);
    if (kafka_client_open(c, l, conf, f))
        return c;
    free(c);
    return NULL;
}

static void close_session(void *self) {
    kafka_client *c = self;
    if (c->link->in) {
        kafka_consumer_close(self);
        return;
    }
    kafka_client_close(c);
    free(c);
}

static bool pump(void *self, const demand *d, int timeout_ms, fault *f) {
    if (d)
        return kafka_consumer_pump(self, d, timeout_ms, f);
    kafka_client *c = self;
    int served = rdk.rd_kafka_poll(c->handle, 0);
    if (!kafka_client_check(c, f))
        return false;
    if (!served)
        link_wait(c->link, -1, timeout_ms);
    return true;
}

static bool is_topic(const char *name, size_t len) {
    return len > 0 && len <= LONGEST_TOPIC &&
           strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-") == len;
}

static void add_header(rd_kafka_headers_t *headers, bytes name, bytes text) {
    char *name_copy = outside_header_copy(name), *text_copy = outside_header_copy(text);
    rdk.rd_kafka_header_add(headers, name_copy, (ssize_t)name.len, text_copy, (ssize_t)text.len);
    free(name_copy);
    free(text_copy);
}

static rd_kafka_resp_err_t produce(kafka_client *c, const char *topic, const departure *d) {
    rd_kafka_headers_t *headers = rdk.rd_kafka_headers_new(USUAL_HEADERS);
    add_header(headers, HEADER_TEXT(FIELD_DEDUP_ID), d->dedup_id);
    for (header_cursor h = departure_headers(d); header_next(&h);)
        add_header(headers, h.name, h.text);
    bytes key = message_field(d->message, FIELD_GROUP_ID), body = message_body(d->message);
    rd_kafka_resp_err_t error =
        rdk.rd_kafka_producev(c->handle, RD_KAFKA_V_TOPIC(topic), RD_KAFKA_V_KEY(key.ptr, key.len),
                              RD_KAFKA_V_VALUE((void *)body.ptr, body.len),
                              RD_KAFKA_V_MSGFLAGS(RD_KAFKA_MSG_F_COPY), RD_KAFKA_V_HEADERS(headers),
                              RD_KAFKA_V_OPAQUE((void *)(uintptr_t)d->serial), RD_KAFKA_V_END);
    if (error)
        rdk.rd_kafka_headers_destroy(headers);
    return error;
}

static bool send_message(void *self, const departure *d, fault *f) {
    kafka_client *c = self;
    char *topic = memory_text(d->name);
    rd_kafka_resp_err_t error =
        is_topic(topic, d->name.len) ? produce(c, topic, d) : RD_KAFKA_RESP_ERR_TOPIC_EXCEPTION;
    if (is_hopeless(error))
        reject(c, d->serial, error, false);
    else
        kafka_client_expect(c, error, topic);
    free(topic);
    return !c->failure.code || kafka_client_check(c, f);
}

const driver kafka_driver = {
    .name = "kafka",
    .reports = true,
    .load = kafka_library_load,
    .open = open_session,
    .close = close_session,
    .pump = pump,
    .acknowledge = kafka_consumer_acknowledge,
    .send = send_message,
};
#endif
