// Chooses a dialect, and translates destinations into it.
#include "adapters/stomp/stomp_dialect.h"

static void subscribe_plainly(stomp_session *s, frame_writer w) {
    bytes name = stomp_session_durable_name(s, false);
    frame_put_number(w, BYTES("prefetch-count"), s->prefetch);
    frame_put_number(w, BYTES("activemq.prefetchSize"), s->prefetch);
    frame_put(w, BYTES("activemq.subscriptionName"), name);
    frame_put(w, BYTES("durable-subscription-name"), name);
    if (s->dialect->selects)
        frame_put(w, BYTES("selector"), bytes_of(s->link->options.selector));
}

// With these first, properties named as other brokers' lifetimes and delays stay properties.
static void send_to_moonbean(stomp_session *s, frame_writer w, const departure *d) {
    (void)s, (void)d;
    frame_put(w, BYTES("ttl"), BYTES("0"));
    frame_put(w, BYTES("delay"), BYTES("0"));
}

static const stomp_dialect moonbean_dialect = {
    .name = "moonbean",
    .signature = "moonbean",
    .selects = true,
    .producer_id_header = "message-id",
    .steering = (const char *const[]){"ttl", "delay", NULL},
    .subscribe = subscribe_plainly,
    .send = send_to_moonbean,
};

static const stomp_dialect other_dialect = {
    .name = "other",
    .signature = "",
    .producer_id_header = "message-id",
    .dedup_header = "_AMQ_DUPL_ID",
    .subscribe = subscribe_plainly,
};

const stomp_dialect *stomp_dialect_choose(const char *name, const char *server) {
    // Artemis calls itself ActiveMQ too.
    static const stomp_dialect *const dialects[] = {&artemis_dialect, &activemq_dialect,
                                                    &rabbitmq_dialect, &moonbean_dialect};
    for (size_t i = 0; i < COUNT_OF(dialects); i++)
        if (name ? strcmp(name, dialects[i]->name) == 0
                 : strcasestr(server, dialects[i]->signature) != NULL)
            return dialects[i];
    return &other_dialect;
}

bool stomp_listed(const char *const *list, bytes text) {
    for (; list && *list; list++)
        if (bytes_equal(text, bytes_of(*list)))
            return true;
    return false;
}

static bool is_own_form(const stomp_dialect *d, bytes text) {
    for (const char *const *prefix = d->own_prefixes; prefix && *prefix; prefix++)
        if (bytes_start_with(text, bytes_of(*prefix)))
            return true;
    return false;
}

static bool holds_any(bytes text, const char *characters) {
    for (; characters && *characters; characters++)
        if (memchr(text.ptr, *characters, text.len))
            return true;
    return false;
}

static bool ends_in_word(bytes name, char word) {
    return name.len && name.ptr[name.len - 1] == word &&
           (name.len == 1 || name.ptr[name.len - 2] == '.');
}

// A broker that can't match a pattern is given a wider one, and the rest is matched here.
static bool spell_pattern(stomp_address *a, const stomp_dialect *d, bytes name, fault *f) {
    const char *hash = destination_find_hash(name), *wildcard = NULL;
    if (hash && holds_any(name, d->separators))
        return fault_set(f, FAULT_INVALID, "%s cannot match '%.*s', which has # and one of %s",
                         d->signature, BYTES_QUOTE(name), d->separators);
    if (hash && d->final_wildcard_only) {
        if (hash + 1 < name.ptr + name.len || holds_any(name, "*"))
            buffer_append(&a->pattern, name);
        wildcard = hash;
    } else if (ends_in_word(name, '>')) {
        wildcard = name.ptr + name.len - 1;
    }
    d->spell(a->kind, wildcard ? (bytes){name.ptr, (size_t)(wildcard - name.ptr)} : name, &a->text);
    if (wildcard)
        buffer_append(&a->text, bytes_of(d->any_words));
    return true;
}

// The local store has no pattern for queues, and a shorter limit on names than some brokers.
static bool is_beyond_local(const stomp_dialect *d, bytes text, bool subscribing) {
    bool queue = bytes_start_with(text, BYTES(QUEUE_PREFIX));
    if (!queue && !bytes_start_with(text, BYTES(TOPIC_PREFIX)))
        return false;
    bytes name = destination_name(text);
    if (name.len > DESTINATION_NAME_MAX)
        return d->wildcard_queues;
    return queue && subscribing && d->wildcard_queues && !destination_name_error(name, true) &&
           (!destination_find_hash(name) || *d->any_words == '#');
}

bool stomp_address_set(stomp_address *a, const stomp_dialect *d, bytes text, bool subscribing,
                       fault *f) {
    char scratch[DESTINATION_SIZE];
    bytes canonical = text;
    a->text.len = a->pattern.len = 0;
    a->foreign = is_own_form(d, text);
    bool parsed =
        !a->foreign && destination_parse_outside(text, subscribing, scratch, &canonical, f);
    a->kind = destination_kind_of(canonical);
    if (!parsed && !a->foreign && !destination_name(text).len)
        return false;
    if (a->foreign || !d->any_words) {
        // A temporary queue has more than one prefix, and only its broker knows which it meant.
        bool as_written =
            bytes_start_with(text, BYTES("/")) && (!parsed || a->kind == DESTINATION_TEMPORARY);
        if (!parsed && !as_written && !a->foreign)
            buffer_append(&a->text, BYTES(QUEUE_PREFIX));
        buffer_append(&a->text, as_written ? text : canonical);
        return true;
    }
    if (!parsed && !is_beyond_local(d, text, subscribing))
        return false;
    if (subscribing && a->kind == DESTINATION_TOPIC)
        return spell_pattern(a, d, destination_name(canonical), f);
    return d->spell(a->kind, destination_name(canonical), &a->text) ||
           fault_set(f, FAULT_INVALID,
                     "destination '%.*s' is a temporary queue that no other client of %s can reach",
                     BYTES_QUOTE(text), d->signature);
}

bool stomp_spell_prefixed(destination_kind kind, bytes name, buffer *out) {
    buffer_append(out, kind == DESTINATION_TOPIC ? BYTES(TOPIC_PREFIX) : BYTES(QUEUE_PREFIX));
    buffer_append(out, name);
    return kind != DESTINATION_TEMPORARY;
}

void stomp_address_free(stomp_address *a) {
    buffer_free(&a->text);
    buffer_free(&a->pattern);
}
