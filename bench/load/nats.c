// NATS JetStream through libnats: a file stream, which this server never fsyncs before it
// confirms, and a pull consumer. By default it acknowledges a whole batch through its last message,
// which is safe only while it is the one consumer.
#include "modes.h"
#include "order.h"
#include "peer.h"
#include "run.h"
#include "table.h"

#include <nats/nats.h>
#include <stdio.h>

static jsCtx *producer;
static natsSubscription *subscription;
static natsMsgList fetched;

static void must(natsStatus status) {
    CHECK(status == NATS_OK, "nats: %s", nats_GetLastError(NULL));
}

static void on_refusal(jsCtx *js, jsPubAckErr *error, void *unused) {
    (void)js, (void)unused;
    run_fail("nats: %s", error->ErrText);
}

// libnats gathers writes for a millisecond unless it is told to send at once.
static jsCtx *connect_to_nats(bool at_once) {
    char url[64];
    snprintf(url, sizeof url, "nats://127.0.0.1:%d", (int)options.port);
    natsOptions *settings;
    must(natsOptions_Create(&settings));
    must(natsOptions_SetURL(settings, url));
    must(natsOptions_SetSendAsap(settings, at_once));
    natsConnection *connection;
    must(natsConnection_Connect(&connection, settings));
    natsOptions_Destroy(settings);
    jsOptions js_settings;
    jsOptions_Init(&js_settings);
    js_settings.PublishAsync.MaxPending = options.window;
    js_settings.PublishAsync.StallWait = 60000;
    js_settings.PublishAsync.ErrHandler = on_refusal;
    jsCtx *js;
    must(natsConnection_JetStream(&js, connection, &js_settings));
    return js;
}

static void produce(int64_t first_id, int64_t count) {
    static buffer body;
    for (int64_t i = 0; i < count; i++) {
        body.len = 0;
        order_body(&body, first_id + i);
        natsMsg *message;
        must(natsMsg_Create(&message, "orders", NULL, body.ptr, (int)body.len));
        must(natsMsgHeader_Set(message, "tier", ORDER_TIER));
        must(natsMsgHeader_Set(message, "region", options.region));
        must(js_PublishMsgAsync(producer, &message, NULL));
    }
    must(js_PublishAsyncComplete(producer, NULL));
}

static int64_t fetch(void) {
    natsMsgList_Destroy(&fetched);
    int most = options.window == 1 ? 1 : PEER_FETCH_COUNT;
    must(natsSubscription_Fetch(&fetched, subscription, most, 60000, NULL));
    for (int i = 0; i < fetched.Count; i++) {
        natsMsg *message = fetched.Msgs[i];
        table_insert((bytes){natsMsg_GetData(message), (size_t)natsMsg_GetDataLength(message)});
    }
    return fetched.Count;
}

static bool acks_each(void) {
    return strcmp(options.acks, "each") == 0;
}

static void acknowledge(void) {
    for (int i = acks_each() ? 0 : fetched.Count - 1; i < fetched.Count; i++)
        must(natsMsg_Ack(fetched.Msgs[i], NULL));
}

void jetstream(void) {
    producer = connect_to_nats(options.window == 1);
    jsStreamConfig stream;
    jsStreamConfig_Init(&stream);
    stream.Name = "orders";
    stream.Storage = js_FileStorage;
    must(js_AddStream(NULL, producer, &stream, NULL, NULL));
    if (strcmp(options.phase, "store") != 0) {
        jsSubOptions settings;
        jsSubOptions_Init(&settings);
        settings.Config.AckPolicy = acks_each() ? js_AckExplicit : js_AckAll;
        settings.Config.MaxAckPending = 10 * PEER_FETCH_COUNT;
        must(js_PullSubscribe(&subscription, connect_to_nats(!acks_each()), "orders", "shop", NULL,
                              &settings, NULL));
    }
    peer_run(&(peer){produce, fetch, acknowledge});
}
