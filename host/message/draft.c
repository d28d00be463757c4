#include "message/draft.h"

#include "base/clock.h"
#include "base/limit.h"
#include "base/memory.h"
#include "message/destination.h"
#include "message/header.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <sys/random.h>

// Far beyond any real time or duration, and small enough that sums of them cannot overflow.
#define TIME_MAX_MS (INT64_C(1) << 60)

_Static_assert(HEADER_DELIVERY_TIME < 32,
               "headers_seen has a bit for each header that a producer sets");

static uint64_t this_process;
static _Atomic uint64_t last_serial;

__attribute__((constructor)) static void draw_process_id(void) {
    if (getrandom(&this_process, sizeof this_process, 0) != sizeof this_process)
        abort();
}

static message_id new_id(void) {
    return (message_id){this_process, ++last_serial};
}

void draft_begin(draft *d) {
    buffer fields = {d->fields.ptr, 0, d->fields.capacity};
    *d = (draft){.priority = PRIORITY_DEFAULT, .persistent = true, .fields = fields};
}

void draft_begin_copy(draft *d, const message *original, unsigned kept) {
    draft_begin(d);
    d->original = original;
    d->unlimited = true;
    d->priority = original->priority;
    d->persistent = original->persistent;
    d->body_type = original->body_type;
    for (field id = 0; id < FIELD_COUNT; id++)
        if (kept >> id & 1 && message_has(original, id))
            draft_field(d, id, message_field(original, id));
}

static char *write_string(char *out, bytes text) {
    uint32_t length = (uint32_t)text.len;
    out = mempcpy(out, &length, sizeof length);
    return text.len ? mempcpy(out, text.ptr, text.len) : out;
}

// Past the limit it only counts, and draft_finish refuses.
static void add_entry(draft *d, uint8_t tag, bytes content, const bytes *name) {
    d->header_bytes += content.len + (name ? name->len + 1 : 0);
    if (d->header_bytes > limits.header_bytes && !d->unlimited)
        return;
    size_t size = 1 + sizeof(uint32_t) + content.len + (name ? sizeof(uint32_t) + name->len : 0);
    char *out = buffer_extend(&d->fields, size);
    *out = (char)tag;
    out = write_string(out + 1, content);
    if (name)
        write_string(out, *name);
}

void draft_field(draft *d, field id, bytes text) {
    // An empty id would put unrelated messages in one group, or drop them as duplicates.
    if (d->fields_present >> id & 1 || !text.ptr ||
        (text.len == 0 && (id == FIELD_GROUP_ID || id == FIELD_DEDUP_ID)))
        return;
    d->fields_present |= 1U << id;
    add_entry(d, (uint8_t)id, text, NULL);
}

void draft_letter_id(draft *d) {
    message_id id = new_id();
    draft_field(d, FIELD_LETTER_ID, (bytes){(const char *)&id, sizeof id});
}

void draft_property(draft *d, bytes name, value v) {
    bytes content = {(const char *)&v.integer, sizeof v.integer};
    if (v.type == VALUE_TEXT || v.type == VALUE_STRING)
        content = v.text;
    else if (v.type == VALUE_BOOLEAN)
        content = v.boolean ? BYTES("\1") : BYTES("\0");
    if (v.type != VALUE_NULL)
        add_entry(d, MESSAGE_PROPERTY_TAG | v.declared << MESSAGE_DECLARED_SHIFT | v.type, content,
                  &name);
}

bool draft_destination(draft *d, bytes text, fault *f) {
    char scratch[DESTINATION_SIZE];
    bytes canonical;
    if (!destination_parse(text, false, scratch, &canonical, f))
        return false;
    if (!(d->fields_present >> FIELD_DESTINATION & 1))
        d->bare = canonical.len == strlen(QUEUE_PREFIX) + text.len;
    draft_field(d, FIELD_DESTINATION, canonical);
    return true;
}

static bool read_milliseconds(bytes name, bytes text, int64_t *out, fault *f) {
    int64_t sum = 0;
    size_t i = 0;
    for (; i < text.len && text.ptr[i] >= '0' && text.ptr[i] <= '9'; i++)
        sum = sum > TIME_MAX_MS / 10 ? TIME_MAX_MS : sum * 10 + (text.ptr[i] - '0');
    if (i == 0 || i < text.len)
        return fault_set(f, FAULT_INVALID,
                         "%.*s: expected a whole number of milliseconds, got '%.*s'",
                         BYTES_QUOTE(name), BYTES_QUOTE(text));
    *out = sum;
    return true;
}

// Jakarta Messaging has names and numbers for the two modes.
static bool read_mode(bytes name, bytes text, bool *persistent, fault *f) {
    static const char *const words[] = {"true", "false", "PERSISTENT", "NON_PERSISTENT", "2", "1"};
    size_t known = bytes_equal(name, HEADER_TEXT(HEADER_PERSISTENT)) ? 2 : COUNT_OF(words);
    for (size_t i = 0; i < known; i++) {
        *persistent = i % 2 == 0;
        if (bytes_is_word(text, words[i]))
            return true;
    }
    return fault_set(f, FAULT_INVALID, "%.*s: expected true or false, got '%.*s'",
                     BYTES_QUOTE(name), BYTES_QUOTE(text));
}

bool draft_has_header(const draft *d, int id) {
    return d->headers_seen >> id & 1;
}

static bool apply_header(draft *d, int target, bytes name, bytes text, fault *f) {
    d->headers_seen |= 1U << target;
    switch (target) {
    case FIELD_DESTINATION:
        return draft_destination(d, text, f);
    case HEADER_EXPIRATION:
        return read_milliseconds(name, text, &d->expiration_ms, f);
    case HEADER_TTL:
        return read_milliseconds(name, text, &d->ttl_ms, f);
    case HEADER_DELAY:
        return read_milliseconds(name, text, &d->delay_ms, f);
    case HEADER_DELIVERY_TIME:
        return read_milliseconds(name, text, &d->due_ms, f);
    case HEADER_PERSISTENT:
        return read_mode(name, text, &d->persistent, f);
    case HEADER_PRIORITY:
        if (text.len != 1 || text.ptr[0] < '0' || text.ptr[0] > '9')
            return fault_set(f, FAULT_INVALID, "%.*s: expected 0 to 9, got '%.*s'",
                             BYTES_QUOTE(name), BYTES_QUOTE(text));
        d->priority = text.ptr[0] - '0';
        return true;
    default:
        draft_field(d, (field)target, text);
        return true;
    }
}

static bool add_property(draft *d, bytes name, bytes text, fault *f) {
    destination_kind kind;
    if (bytes_equal(name, BYTES("destination-type")) && destination_read_routing(text, &kind)) {
        d->routing = d->routing.ptr ? d->routing : destination_prefix(kind);
        return true;
    }
    draft_property(d, name, (value){.type = VALUE_TEXT, .text = text});
    const foreign_header *foreign = header_find_foreign(name);
    if (!foreign || text.len == 0)
        return true;
    if (foreign->id != HEADER_NONE)
        return draft_has_header(d, foreign->id) || apply_header(d, foreign->id, name, text, f);
    return bytes_equal(text, BYTES("0")) ||
           fault_set(f, FAULT_INVALID, "%.*s: %s", BYTES_QUOTE(name), foreign->instead);
}

bool draft_header(draft *d, bytes name, bytes text, fault *f) {
    int target = header_find(name);
    if (target == HEADER_NONE)
        return add_property(d, name, text, f);
    if (target >= HEADER_RECEIPT || draft_has_header(d, target))
        return true;
    if (target == HEADER_PRIORITY || target == FIELD_TYPE)
        draft_property(d, name, (value){.type = VALUE_TEXT, .text = text});
    return apply_header(d, target, name, text, f);
}

// Artemis's destination-type says what a bare name is, and may come before or after it.
static bool apply_routing(const draft *d, message *m, fault *f) {
    _Static_assert(sizeof QUEUE_PREFIX == sizeof TOPIC_PREFIX, "one is written over the other");
    bytes destination = message_field(m, FIELD_DESTINATION);
    bool multicast = bytes_equal(d->routing, BYTES(TOPIC_PREFIX));
    if (d->bare)
        memcpy((char *)destination.ptr, d->routing.ptr, d->routing.len);
    return multicast == (destination_kind_of(destination) == DESTINATION_TOPIC) ||
           fault_set(f, FAULT_INVALID, "destination-type: says %s, but %.*s is a %s",
                     multicast ? "MULTICAST" : "ANYCAST", BYTES_QUOTE(destination),
                     multicast ? "queue" : "topic");
}

static bool check(const draft *d, bytes body, fault *f) {
    if (d->header_bytes > limits.header_bytes && !d->unlimited)
        return fault_set(f, FAULT_TOO_LARGE, "the headers are larger than the limit of %zu bytes",
                         limits.header_bytes);
    if (body.len > limits.body_bytes && !d->unlimited)
        return fault_set(f, FAULT_TOO_LARGE,
                         "the body of %zu bytes is larger than the limit of %zu bytes", body.len,
                         limits.body_bytes);
    if (!(d->fields_present >> FIELD_DESTINATION & 1))
        return fault_set(f, FAULT_INVALID, "the message has no destination");
    if (d->priority < 0 || d->priority >= PRIORITY_COUNT)
        return fault_set(f, FAULT_INVALID, "priority: expected 0 to 9, got %d", d->priority);
    if (d->ttl_ms < 0 || d->delay_ms < 0 || d->expiration_ms < 0)
        return fault_set(f, FAULT_INVALID, "a time to live, delay or expiry cannot be negative");
    return true;
}

static int64_t bounded(int64_t time_ms) {
    return time_ms < TIME_MAX_MS ? time_ms : TIME_MAX_MS;
}

message *draft_finish(draft *d, bytes body, fault *f) {
    if (!check(d, body, f))
        return NULL;
    int64_t now_ms = clock_wall_ms();
    int64_t expiration_ms = bounded(d->expiration_ms);
    if (d->ttl_ms && (!expiration_ms || d->ttl_ms < expiration_ms - now_ms))
        expiration_ms = now_ms + bounded(d->ttl_ms);
    int64_t delay_ms = bounded(d->due_ms - now_ms > d->delay_ms ? d->due_ms - now_ms : d->delay_ms);
    int64_t due_ms = now_ms + delay_ms;
    if (delay_ms && expiration_ms && expiration_ms <= due_ms) {
        fault_set(f, FAULT_INVALID,
                  "the message would expire before its delay of %" PRId64 " ms is over", delay_ms);
        return NULL;
    }
    size_t size = (sizeof(message) + d->fields.len + body.len + 7) & ~(size_t)7;
    message *m = memory_alloc(size);
    memset((char *)m + size - 8, 0, 8);
    int64_t sent_ms = d->original ? d->original->timestamp_ms : now_ms;
    *m = (message){
        .size = (uint32_t)size,
        .fields_len = (uint32_t)d->fields.len,
        .body_len = (uint32_t)body.len,
        .fields_present = d->fields_present,
        .priority = (uint8_t)d->priority,
        .persistent = d->persistent,
        .body_type = (uint8_t)d->body_type,
        .id = d->original ? d->original->id : new_id(),
        .timestamp_ms = sent_ms,
        .expiration_ms = expiration_ms,
        .delivery_time_ms = delay_ms ? due_ms : sent_ms,
        .skew_ms = expiration_ms || delay_ms ? clock_steady_ms() - now_ms : 0,
    };
    memcpy(m->data, d->fields.ptr, d->fields.len);
    if (body.len)
        memcpy(m->data + d->fields.len, body.ptr, body.len);
    if (d->routing.ptr && !apply_routing(d, m, f)) {
        free(m);
        return NULL;
    }
    return m;
}

message *draft_readdress(draft *d, const message *m, bytes destination) {
    draft_begin_copy(d, m, ~(1U << FIELD_DESTINATION | 1U << FIELD_ROUTE));
    draft_field(d, FIELD_DESTINATION, destination);
    bytes name;
    value v;
    for (size_t cursor = 0; message_next_property(m, &cursor, &name, &v);)
        draft_property(d, name, v);
    message *copy = draft_finish(d, message_body(m), &(fault){0});
    copy->expiration_ms = m->expiration_ms;
    copy->delivery_time_ms = m->delivery_time_ms;
    copy->skew_ms = m->skew_ms;
    return copy;
}

void draft_free(draft *d) {
    buffer_free(&d->fields);
}
