// The part of librdkafka that the kafka adapter uses, and the client that both directions share.
#pragma once

#include "adapters/link.h"
#include "base/dynamic.h"

#include <librdkafka/rdkafka.h>

// clang-format off
#define KAFKA_FUNCTIONS(X)                                                                         \
    X(rd_kafka_assign) X(rd_kafka_commit) X(rd_kafka_commit_queue) X(rd_kafka_committed)           \
    X(rd_kafka_conf_destroy) X(rd_kafka_conf_new) X(rd_kafka_conf_set)                             \
    X(rd_kafka_conf_set_dr_msg_cb) X(rd_kafka_conf_set_error_cb) X(rd_kafka_conf_set_log_cb)       \
    X(rd_kafka_conf_set_offset_commit_cb) X(rd_kafka_conf_set_opaque)                              \
    X(rd_kafka_conf_set_rebalance_cb) X(rd_kafka_consumer_close_queue) X(rd_kafka_consumer_closed) \
    X(rd_kafka_consumer_poll) X(rd_kafka_destroy_flags) X(rd_kafka_err2str)                        \
    X(rd_kafka_error_destroy) X(rd_kafka_event_destroy) X(rd_kafka_event_error)                    \
    X(rd_kafka_get_watermark_offsets) X(rd_kafka_offsets_for_times) X(rd_kafka_position)           \
    X(rd_kafka_header_add) X(rd_kafka_header_get_all) X(rd_kafka_headers_destroy)                  \
    X(rd_kafka_headers_new) X(rd_kafka_message_destroy) X(rd_kafka_message_errstr)                 \
    X(rd_kafka_message_headers) X(rd_kafka_message_timestamp) X(rd_kafka_metadata)                 \
    X(rd_kafka_metadata_destroy) X(rd_kafka_new) X(rd_kafka_pause_partitions) X(rd_kafka_poll)     \
    X(rd_kafka_poll_set_consumer) X(rd_kafka_producev) X(rd_kafka_queue_destroy)                   \
    X(rd_kafka_queue_get_consumer) X(rd_kafka_queue_get_main) X(rd_kafka_queue_io_event_enable)    \
    X(rd_kafka_queue_length) X(rd_kafka_queue_new) X(rd_kafka_queue_poll)                          \
    X(rd_kafka_resume_partitions) X(rd_kafka_subscribe) X(rd_kafka_topic_name)                     \
    X(rd_kafka_topic_partition_list_add) X(rd_kafka_topic_partition_list_copy)                     \
    X(rd_kafka_topic_partition_list_destroy) X(rd_kafka_topic_partition_list_new)                  \
    X(rd_kafka_version) X(rd_kafka_version_str)
// clang-format on

typedef struct {
    KAFKA_FUNCTIONS(DYNAMIC_POINTER)
} kafka_functions;

extern kafka_functions rdk;

// How long a broker may take to answer.
#define KAFKA_PATIENCE_MS 3000

// The start of either direction's session, which is every callback's `opaque`.
typedef struct {
    adapter_link *link;
    rd_kafka_t *handle;
    rd_kafka_queue_t *queue; // its events wake the link
    bool reachable;
    bool joining; // a consumer that has had no assignment yet
    int64_t probed_ns;
    fault outage;  // the library's last complaint about a broker
    fault failure; // set by a callback to end the session
} kafka_client;

bool kafka_library_load(fault *f);
// Whether a consumer's partitions start at their end where the group has no offset.
bool kafka_library_starts_at_end(const adapter_link *l);
// Takes `conf`, and adds the link's librdkafka properties to it.
bool kafka_client_open(kafka_client *c, adapter_link *l, rd_kafka_conf_t *conf, fault *f);
// Does not wait for the brokers. It accepts a client that failed to open.
void kafka_client_close(kafka_client *c);
// Reports whether the cluster can be reached, and returns false once the session must end.
bool kafka_client_check(kafka_client *c, fault *f);
// Ends the session at the next check, unless `error` is none. Returns whether it is none.
bool kafka_client_expect(kafka_client *c, rd_kafka_resp_err_t error, const char *what);
