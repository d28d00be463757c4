// Redis Streams through hiredis. Commands are encoded directly and pipelined, and the stream is
// never trimmed.
#include "modes.h"
#include "order.h"
#include "peer.h"
#include "run.h"
#include "table.h"

#include <hiredis/hiredis.h>
#include <stdio.h>
#include <sys/param.h>

static redisContext *producer, *consumer;
static redisReply *fetched;

static redisContext *connect_to_redis(void) {
    redisContext *c = redisConnect("127.0.0.1", (int)options.port);
    CHECK(c && !c->err, "cannot connect to Redis");
    c->reader->maxbuf = 0; // keep the read buffer between replies
    return c;
}

static redisReply *await_reply(redisContext *c) {
    void *untyped;
    CHECK(redisGetReply(c, &untyped) == REDIS_OK, "redis: %s", c->errstr);
    redisReply *reply = untyped;
    CHECK(reply->type != REDIS_REPLY_ERROR, "redis: %s", reply->str);
    return reply;
}

static void send_queued(redisContext *c, buffer *commands) {
    redisAppendFormattedCommand(c, commands->ptr, commands->len);
    commands->len = 0;
    for (int done = 0; !done;)
        CHECK(redisBufferWrite(c, &done) == REDIS_OK, "redis: %s", c->errstr);
}

static void append_length(buffer *out, char kind, size_t length) {
    buffer_put(out, kind);
    append_number(out, (int64_t)length);
    buffer_append(out, BYTES("\r\n"));
}

static void append_argument(buffer *out, bytes text) {
    append_length(out, '$', text.len);
    buffer_append(out, text);
    buffer_append(out, BYTES("\r\n"));
}

static void send_batch(int64_t first_id, int64_t count) {
    static buffer start, commands;
    if (!start.len) {
        const char *words[] = {"XADD",   "orders",       "*",   "tier", ORDER_TIER,
                               "region", options.region, "body"};
        append_length(&start, '*', 9);
        for (int i = 0; i < 8; i++)
            append_argument(&start, bytes_of(words[i]));
        append_length(&start, '$', (size_t)options.bytes);
    }
    if (count > 1)
        buffer_append(&commands, BYTES("*1\r\n$5\r\nMULTI\r\n"));
    for (int64_t i = 0; i < count; i++) {
        buffer_append(&commands, buffer_bytes(&start));
        order_body(&commands, first_id + i);
        buffer_append(&commands, BYTES("\r\n"));
    }
    if (count > 1)
        buffer_append(&commands, BYTES("*1\r\n$4\r\nEXEC\r\n"));
    send_queued(producer, &commands);
}

static void produce(int64_t first_id, int64_t count) {
    for (int64_t sent = 0, confirmed = 0; confirmed < count;) {
        while (sent < count && sent + options.batch - confirmed <= options.window) {
            int64_t size = MIN(options.batch, count - sent);
            send_batch(first_id + sent, size);
            sent += size;
        }
        int64_t size = MIN(options.batch, count - confirmed);
        for (int64_t replies = size > 1 ? size + 2 : 1; replies; replies--)
            freeReplyObject(await_reply(producer));
        confirmed += size;
    }
}

// A read's reply is [[stream, [[id, [name, value, ...]], ...]]], and the body is the last value.
static const redisReply *fetched_entries(void) {
    return fetched->element[0]->element[1];
}

static int64_t insert_fetched(void) {
    const redisReply *entries = fetched_entries();
    for (size_t i = 0; i < entries->elements; i++) {
        const redisReply *fields = entries->element[i]->element[1];
        const redisReply *body = fields->element[fields->elements - 1];
        table_insert((bytes){body->str, body->len});
    }
    return (int64_t)entries->elements;
}

// Asks for the next batch before inserting this one, so that Redis and SQLite work at once.
static void read_ahead(const char *command, const char *after) {
    redisAppendCommand(consumer, command, PEER_FETCH_COUNT, after);
    send_queued(consumer, &(buffer){.ptr = ""});
}

static const char group_read[] = "XREADGROUP GROUP shop one COUNT %d BLOCK 0 STREAMS orders %s";
static const char offset_read[] = "XREAD COUNT %d BLOCK 0 STREAMS orders %s";
static redisContext *acknowledger;

static int64_t fetch_in_group(void) {
    if (!fetched)
        read_ahead(group_read, ">");
    freeReplyObject(fetched);
    fetched = await_reply(consumer);
    read_ahead(group_read, ">");
    return insert_fetched();
}

// On a connection of its own, as the consumer's may be blocked in its next read. Its reply is
// collected a batch later, except with one order in flight.
static void acknowledge_in_group(void) {
    static buffer command;
    static bool unanswered;
    const redisReply *entries = fetched_entries();
    append_length(&command, '*', entries->elements + 3);
    buffer_append(&command, BYTES("$4\r\nXACK\r\n$6\r\norders\r\n$4\r\nshop\r\n"));
    for (size_t i = 0; i < entries->elements; i++) {
        const redisReply *id = entries->element[i]->element[0];
        append_argument(&command, (bytes){id->str, id->len});
    }
    send_queued(acknowledger, &command);
    if (unanswered || options.window == 1)
        freeReplyObject(await_reply(acknowledger));
    unanswered = true;
}

void redis_group(void) {
    producer = connect_to_redis();
    consumer = connect_to_redis();
    acknowledger = connect_to_redis();
    if (strcmp(options.phase, "drain") != 0) {
        redisAppendCommand(producer, "XGROUP CREATE orders shop 0 MKSTREAM");
        freeReplyObject(await_reply(producer));
    }
    peer_run(&(peer){produce, fetch_in_group, acknowledge_in_group});
}

static int64_t fetch_from_offset(void) {
    if (!fetched)
        read_ahead(offset_read, "0");
    freeReplyObject(fetched);
    fetched = await_reply(consumer);
    const redisReply *entries = fetched_entries();
    const char *offset = entries->element[entries->elements - 1]->element[0]->str;
    read_ahead(offset_read, offset);
    int64_t count = insert_fetched();
    table_set_offset(offset);
    return count;
}

// No consumer group, so no acknowledgements, redeliveries or second consumer: only a log.
void redis_offset(void) {
    producer = connect_to_redis();
    consumer = connect_to_redis();
    peer_run(&(peer){produce, fetch_from_offset, NULL});
}
