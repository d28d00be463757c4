#include "message/header.h"

#include "base/decimal.h"
#include "base/memory.h"

#define TEXT(literal)                                                                              \
    { literal, sizeof(literal) - 1 }

const header_name header_names[HEADER_COUNT] = {
    [FIELD_DESTINATION] = {TEXT("destination"), "destination", "JMSDestination", true},
    [FIELD_CONTENT_TYPE] = {TEXT("content-type"), "contentType", "", false},
    [FIELD_CORRELATION_ID] = {TEXT("correlation-id"), "correlationId", "JMSCorrelationID", false},
    [FIELD_REPLY_TO] = {TEXT("reply-to"), "replyTo", "JMSReplyTo", true},
    [FIELD_TYPE] = {TEXT("type"), "type", "JMSType", false},
    [FIELD_GROUP_ID] = {TEXT("JMSXGroupID"), "groupId", "JMSXGroupID", false},
    [FIELD_DEDUP_ID] = {TEXT("dedup-id"), "dedupId", "", false},
    [FIELD_LETTER_ID] = {TEXT(""), "letterId", "", false},
    [FIELD_PRODUCER_ID] = {TEXT(""), "producerId", "", false},
    [HEADER_PERSISTENT] = {TEXT("persistent"), "deliveryMode", "JMSDeliveryMode", true},
    [HEADER_PRIORITY] = {TEXT("priority"), "priority", "JMSPriority", true},
    [HEADER_EXPIRATION] = {TEXT("expires"), "expiration", "JMSExpiration", true},
    [HEADER_TTL] = {TEXT("ttl"), "timeToLive", "", false},
    [HEADER_DELAY] = {TEXT("delay"), "deliveryDelay", "", false},
    [HEADER_RECEIPT] = {TEXT("receipt"), "", "", true},
    [HEADER_CONTENT_LENGTH] = {TEXT("content-length"), "", "", true},
    [HEADER_TRANSACTION] = {TEXT("transaction"), "", "", true},
    [HEADER_MESSAGE_ID] = {TEXT("message-id"), "id", "JMSMessageID", true},
    [HEADER_TIMESTAMP] = {TEXT("timestamp"), "timestamp", "JMSTimestamp", false},
    [HEADER_DELIVERY_TIME] = {TEXT(""), "deliveryTime", "JMSDeliveryTime", false},
    [HEADER_REDELIVERED] = {TEXT("redelivered"), "redelivered", "JMSRedelivered", true},
    [HEADER_DELIVERY_COUNT] = {TEXT("JMSXDeliveryCount"), "deliveryCount", "JMSXDeliveryCount",
                               true},
    [HEADER_SUBSCRIPTION] = {TEXT("subscription"), "", "", true},
    [HEADER_ACK] = {TEXT("ack"), "", "", true},
};

// ActiveMQ's and Artemis's names.
static const struct {
    bytes text;
    int id;
} aliases[] = {
    {TEXT("AMQ_SCHEDULED_DELAY"), HEADER_DELAY},
    {TEXT("_AMQ_DUPL_ID"), FIELD_DEDUP_ID},
};

#define USE_SCHEDULES "a message is sent once: to repeat it, use `schedules` in the configuration"

static const foreign_header foreign_headers[] = {
    {TEXT("AMQ_SCHEDULED_TIME"), HEADER_DELIVERY_TIME, NULL},
    {TEXT("_AMQ_SCHED_DELIVERY"), HEADER_DELIVERY_TIME, NULL},
    {TEXT("_AMQ_GROUP_ID"), FIELD_GROUP_ID, NULL},
    {TEXT("_AMQ_CONTENT_TYPE"), FIELD_CONTENT_TYPE, NULL},
    {TEXT("JMSCorrelationID"), FIELD_CORRELATION_ID, NULL},
    {TEXT("JMSDeliveryMode"), HEADER_PERSISTENT, NULL},
    {TEXT("JMSExpiration"), HEADER_EXPIRATION, NULL},
    {TEXT("JMSPriority"), HEADER_PRIORITY, NULL},
    {TEXT("JMSReplyTo"), FIELD_REPLY_TO, NULL},
    {TEXT("JMSType"), FIELD_TYPE, NULL},
    {TEXT("AMQ_SCHEDULED_CRON"), HEADER_NONE, USE_SCHEDULES},
    {TEXT("AMQ_SCHEDULED_PERIOD"), HEADER_NONE, USE_SCHEDULES},
    {TEXT("AMQ_SCHEDULED_REPEAT"), HEADER_NONE, USE_SCHEDULES},
    {TEXT("AMQ_SCHEDULER_ACTION"), HEADER_NONE,
     "delayed messages wait in their queues: use `moonbean browse` and `moonbean purge`"},
    {TEXT("_AMQ_LVQ_NAME"), HEADER_NONE, "there are no last-value queues: every message is kept"},
};

// Artemis's names in a selector, and a frame's own where they need quotes.
static const struct {
    const char *identifier;
    int id;
} selector_aliases[] = {
    {"AMQCorrelationID", FIELD_CORRELATION_ID},
    {"AMQExpiration", HEADER_EXPIRATION},
    {"AMQGroupID", FIELD_GROUP_ID},
    {"AMQPriority", HEADER_PRIORITY},
    {"AMQTimestamp", HEADER_TIMESTAMP},
    {"AMQUserID", HEADER_MESSAGE_ID},
    {"content-type", FIELD_CONTENT_TYPE},
    {"correlation-id", FIELD_CORRELATION_ID},
    {"dedup-id", FIELD_DEDUP_ID},
    {"reply-to", FIELD_REPLY_TO},
};

_Static_assert(HEADER_EXPIRATION < 31, "header_next has a bit for each header that it gives");
_Static_assert(DECIMAL_SIZE <= VALUE_TEXT_SIZE, "a cursor's scratch holds any number");

// Unrolled, each name is a constant, and is compared with no call. Every header passes through
// here.
__attribute__((always_inline)) static inline int find_between(int first, int end, bytes name) {
#pragma GCC unroll 32
    for (int id = first; id < end; id++)
        if (name.len == HEADER_TEXT(id).len && name.len && bytes_equal(HEADER_TEXT(id), name))
            return id;
    return HEADER_NONE;
}

int header_find(bytes name) {
    int id = find_between(0, FIELD_FIRST_OF_HOST, name);
    if (id == HEADER_NONE)
        id = find_between(FIELD_COUNT, HEADER_MESSAGE_ID, name);
    for (size_t i = 0; id == HEADER_NONE && i < COUNT_OF(aliases); i++)
        if (bytes_equal(name, aliases[i].text))
            id = aliases[i].id;
    return id;
}

const foreign_header *header_find_foreign(bytes name) {
    if (name.len == 0 || (name.ptr[0] != 'A' && name.ptr[0] != '_' && name.ptr[0] != 'J'))
        return NULL;
    for (size_t i = 0; i < COUNT_OF(foreign_headers); i++)
        if (bytes_equal(name, foreign_headers[i].text))
            return &foreign_headers[i];
    return NULL;
}

int header_find_in_selector(bytes identifier) {
    for (int id = 0; identifier.len && id < HEADER_COUNT; id++)
        if (bytes_equal(identifier, bytes_of(header_names[id].selector)))
            return id;
    for (size_t i = 0; i < COUNT_OF(selector_aliases); i++)
        if (bytes_equal(identifier, bytes_of(selector_aliases[i].identifier)))
            return selector_aliases[i].id;
    return HEADER_NONE;
}

static bool is_taken(const message *m, bytes name) {
    int id = find_between(0, FIELD_FIRST_OF_HOST, name);
    if (id != HEADER_NONE)
        return header_names[id].reserved || message_has(m, id);
    id = find_between(FIELD_COUNT, HEADER_COUNT, name);
    return id != HEADER_NONE && header_names[id].reserved;
}

// Absent if the message has no such header.
static bytes read_text(header_cursor *c, int id) {
    const message *m = c->message;
    switch (id) {
    case HEADER_PERSISTENT:
        return m->persistent ? BYTES("true") : BYTES("false");
    case HEADER_PRIORITY:
        return decimal_write_digits(m->priority, c->scratch);
    case HEADER_EXPIRATION:
        return m->expiration_ms ? decimal_write_digits((uint64_t)m->expiration_ms, c->scratch)
                                : NO_BYTES;
    default:
        return message_field(m, id);
    }
}

bool header_next(header_cursor *c) {
    unsigned wanted = c->message->fields_present & ~c->omitted & ((1U << FIELD_FIRST_OF_HOST) - 1);
    wanted |= 1U << HEADER_PERSISTENT | 1U << HEADER_PRIORITY | 1U << HEADER_EXPIRATION;
    while (wanted >> c->next) {
        int id = c->id = c->next + __builtin_ctz(wanted >> c->next);
        c->next = id + 1;
        c->name = HEADER_TEXT(id);
        c->text = read_text(c, id);
        if (c->text.ptr)
            return true;
    }
    c->id = HEADER_NONE;
    for (value v; message_next_property(c->message, &c->property, &c->name, &v);) {
        if (c->name.len && !is_taken(c->message, c->name)) {
            c->text = value_text(v, c->scratch);
            return true;
        }
    }
    return false;
}
