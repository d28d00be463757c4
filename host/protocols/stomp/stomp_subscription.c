#include "base/log.h"
#include "protocols/stomp/stomp.h"

#include <inttypes.h>

#define SUBSCRIPTIONS_MAX 4096
#define PREFETCH_DEFAULT 100
#define PREFETCH_MAX 65535

static void ready(void *user) {
    loop_post(&((subscription *)user)->task);
}

static void on_ready(loop_task *task) {
    subscription *sub = CONTAINER_OF(task, subscription, task);
    delivery_wake(sub);
    delivery_proceed(sub->session);
}

subscription *subscription_find(const session *s, bytes id) {
    subscription *sub = NULL;
    if (id.ptr)
        HASH_FIND(hh, s->subscriptions, id.ptr, id.len, sub);
    return sub;
}

static void close_subscription(subscription *sub, outcome unacknowledged) {
    HASH_DEL(sub->session->subscriptions, sub);
    delivery_stop(sub, unacknowledged);
}

void subscription_close_all(session *s, outcome unacknowledged) {
    subscription *sub, *next;
    HASH_ITER(hh, s->subscriptions, sub, next) {
        close_subscription(sub, unacknowledged);
    }
    batch_submit(s);
}

bytes subscription_private_name(const session *s, bytes name, char out[DESTINATION_SIZE]) {
    bytes own = destination_name(name);
    // A name that is cut short here is still too long to be accepted.
    snprintf(out, DESTINATION_SIZE, TEMPORARY_PREFIX "%s.%.*s", s->id, (int)own.len, own.ptr);
    return bytes_of(out);
}

static bool read_destination(const session *s, bytes text, char out[DESTINATION_SIZE], fault *f) {
    char scratch[DESTINATION_SIZE];
    bytes name;
    if (!text.ptr)
        return fault_set(f, FAULT_INVALID, "SUBSCRIBE needs a destination header");
    if (bytes_start_with(text, BYTES(REMOTE_TEMPORARY_PREFIX)))
        return fault_set(f, FAULT_DENIED, "only its owner can subscribe to a temporary queue");
    if (!destination_parse(text, true, scratch, &name, f))
        return false;
    if (destination_kind_of(name) == DESTINATION_TEMPORARY)
        return destination_parse(subscription_private_name(s, name, out), false, scratch, &name, f);
    *(char *)mempcpy(out, name.ptr, name.len) = '\0';
    return true;
}

// The first of two synonymous headers that the frame has.
static bytes either(const frame *fr, const char *name, const char *synonym) {
    bytes text = frame_get(fr, bytes_of(name));
    return text.ptr ? text : frame_get(fr, bytes_of(synonym));
}

static bool read_flow(subscription *sub, const frame *fr, fault *f) {
    bytes mode = frame_get(fr, BYTES("ack"));
    if (bytes_equal(mode, BYTES("client")))
        sub->mode = ACK_CLIENT;
    else if (bytes_equal(mode, BYTES("client-individual")))
        sub->mode = ACK_INDIVIDUAL;
    else if (mode.ptr && !bytes_equal(mode, BYTES("auto")))
        return fault_set(f, FAULT_INVALID,
                         "ack: expected auto, client or client-individual, got '%.*s'",
                         BYTES_QUOTE(mode));
    bytes text = either(fr, "prefetch-count", "activemq.prefetchSize");
    uint64_t prefetch = PREFETCH_DEFAULT;
    if (text.ptr && !frame_number(text, &prefetch))
        return fault_set(f, FAULT_INVALID, "prefetch-count: expected a whole number, got '%.*s'",
                         BYTES_QUOTE(text));
    sub->credit = prefetch && prefetch < PREFETCH_MAX ? (int64_t)prefetch : PREFETCH_MAX;
    return true;
}

static bytes durable_name(const frame *fr) {
    return either(fr, "durable-subscription-name", "activemq.subscriptionName");
}

// The broker's name for a subscription, NUL-terminated. A user who is confined to some topics gets
// names of its own, as taking over another's subscription would give it that one's backlog.
static bool write_identity(session *s, bytes name, buffer *out, fault *f) {
    char user[ACCESS_NAME_SIZE];
    if (access_confined(&s->pass, user))
        buffer_printf(out, "%zu:%s:", strlen(user), user);
    if (s->client_id && s->client_id[0])
        buffer_printf(out, "%s.", s->client_id);
    buffer_append(out, name);
    if (out->len > DESTINATION_NAME_MAX)
        return fault_set(f, FAULT_TOO_LARGE, "a subscription's full name can have at most %d bytes",
                         DESTINATION_NAME_MAX);
    const char *error = destination_name_error(buffer_bytes(out), true);
    buffer_put(out, '\0');
    return !error || fault_set(f, FAULT_INVALID, "the subscription %s", error);
}

static consumer *attach(session *s, subscription *sub, const frame *fr, fault *f) {
    bool topic = destination_kind_of(bytes_of(sub->destination)) == DESTINATION_TOPIC;
    bytes durable = topic ? durable_name(fr) : NO_BYTES;
    bytes name = durable.len || !topic ? durable : frame_get(fr, BYTES("subscription-name"));
    buffer identity = {0};
    bool shared = false;
    if (!command_flag(fr, "shared", &shared, f) ||
        (name.len && !write_identity(s, name, &identity, f))) {
        buffer_free(&identity);
        return NULL;
    }
    char label[80], *selector = memory_text(frame_get(fr, BYTES("selector")));
    snprintf(label, sizeof label, "stomp:%.8s", s->id);
    consumer_options options = {.name = label,
                                .destination = sub->destination,
                                .selector = selector,
                                .subscription = identity.ptr,
                                .durable = durable.len > 0,
                                .shared = shared,
                                .remote = true,
                                .retry = RETRY_DEFAULTS,
                                .ready = ready,
                                .user = sub};
    consumer *c = consumer_attach(s->broker, &options, f);
    if (c && options.durable)
        batch_await_commit();
    free(selector);
    buffer_free(&identity);
    return c;
}

static subscription *find_by_destination(const session *s, const char *destination) {
    subscription *sub = s->subscriptions;
    while (sub && strcmp(sub->destination, destination) != 0)
        sub = sub->hh.next;
    return sub;
}

static bool subscribe(session *s, const frame *fr, bool implicit, fault *f) {
    if (HASH_COUNT(s->subscriptions) >= SUBSCRIPTIONS_MAX)
        return fault_set(f, FAULT_TOO_LARGE, "a connection can have at most %d subscriptions",
                         SUBSCRIPTIONS_MAX);
    bytes id = either(fr, "id", "destination");
    subscription *sub = NEW(subscription), *namesake = subscription_find(s, id);
    *sub = (subscription){
        .task.run = on_ready, .session = s, .references = 1, .open = true, .implicit = implicit};
    bool ok = read_destination(s, frame_get(fr, BYTES("destination")), sub->destination, f) &&
              read_flow(sub, fr, f) &&
              access_allows(&s->pass, ACCESS_CONSUME, bytes_of(sub->destination), f);
    subscription *replaced = ok ? find_by_destination(s, sub->destination) : NULL;
    replaced = replaced && replaced->implicit ? replaced : NULL;
    if (ok && namesake && namesake != replaced)
        ok = fault_set(f, FAULT_CONFLICT, "the subscription id '%.*s' is in use", BYTES_QUOTE(id));
    sub->consumer = ok ? attach(s, sub, fr, f) : NULL;
    if (!sub->consumer) {
        free(sub);
        return false;
    }
    if (replaced)
        close_subscription(replaced, OUTCOME_RETURNED);
    sub->id = (bytes){memory_text(id), id.len};
    HASH_ADD_KEYPTR(hh, s->subscriptions, sub->id.ptr, sub->id.len, sub);
    delivery_wake(sub);
    return true;
}

bool subscription_open(session *s, const frame *fr, fault *f) {
    return subscribe(s, fr, false, f);
}

bool subscription_expect_reply(session *s, bytes name, fault *f) {
    char own[DESTINATION_SIZE];
    frame_header header = {BYTES("destination"), name};
    return find_by_destination(s, subscription_private_name(s, name, own).ptr) ||
           subscribe(s, &(frame){.headers = &header, .header_count = 1}, true, f);
}

static bool delete_durable(session *s, bytes name, fault *f) {
    char user[ACCESS_NAME_SIZE];
    if (!access_confined(&s->pass, user) && !access_allows(&s->pass, ACCESS_CONSUME, NO_BYTES, f))
        return false;
    buffer identity = {0}, queue = {0};
    int64_t discarded;
    bool ok = write_identity(s, name, &identity, f);
    if (ok) {
        buffer_printf(&queue, SUBSCRIPTION_PREFIX "%s", identity.ptr);
        ok = broker_delete(s->broker, buffer_bytes(&queue), &discarded, f);
    }
    if (ok) {
        batch_await_commit();
        log_info("a STOMP client deleted the subscription %s and its %" PRId64 " messages",
                 identity.ptr, discarded);
    }
    buffer_free(&queue);
    buffer_free(&identity);
    return ok;
}

bool subscription_close(session *s, const frame *fr, fault *f) {
    bytes id = either(fr, "id", "destination");
    subscription *sub = subscription_find(s, id);
    char destination[DESTINATION_SIZE];
    if (!sub && !frame_get(fr, BYTES("id")).ptr && read_destination(s, id, destination, f))
        sub = find_by_destination(s, destination);
    if (sub)
        close_subscription(sub, OUTCOME_RETURNED);
    if (durable_name(fr).len)
        return delete_durable(s, durable_name(fr), f);
    return sub || fault_set(f, FAULT_NOT_FOUND, "UNSUBSCRIBE: there is no subscription '%.*s'",
                            BYTES_QUOTE(id));
}

bool subscription_check_access(session *s, fault *f) {
    for (subscription *sub = s->subscriptions; sub; sub = sub->hh.next)
        if (!access_allows(&s->pass, ACCESS_CONSUME, bytes_of(sub->destination), f))
            return false;
    return true;
}
