// Reading destinations as people and other brokers' clients spell them.
#include "message/destination.h"

#include "base/memory.h"

#define VIRTUAL_TOPIC "VirtualTopic"

typedef enum { WILDCARDS_NOWHERE, WILDCARDS_IN_TOPICS, WILDCARDS_ANYWHERE } wildcard_rule;

// In any letter case. Most prefixes fail at their first letter, with no call.
static inline bool skip(bytes *text, const char *prefix) {
    size_t length = strlen(prefix);
    if (text->len < length || (text->ptr[0] | 0x20) != (prefix[0] | 0x20) ||
        !bytes_is_word((bytes){text->ptr, length}, prefix))
        return false;
    *text = bytes_after(*text, length);
    return true;
}

static const char *find(bytes text, const char *part) {
    return memmem(text.ptr, text.len, part, strlen(part));
}

static bool skip_kind(destination_spelling *s, const char *prefix, destination_kind kind) {
    if (!skip(&s->name, prefix))
        return false;
    s->kind = kind;
    return s->stated = true;
}

static bool skip_queue_or_topic(destination_spelling *s) {
    return skip_kind(s, "queue/", DESTINATION_QUEUE) || skip_kind(s, "topic/", DESTINATION_TOPIC);
}

// Those of JNDI's namespaces that nothing but `java:` tells from the start of a name.
static bool skip_namespace(bytes *text) {
    return skip(text, "comp/") || skip(text, "module/") || skip(text, "jboss/");
}

bool destination_read(bytes text, destination_spelling *s) {
    *s = (destination_spelling){DESTINATION_QUEUE, false, text};
    bytes *name = &s->name;
    bool rooted = false;
    if (skip(name, "java:")) {
        skip(name, "/");
        (void)(skip(name, "global/") || skip(name, "app/") || skip(name, "comp/env/") ||
               skip(name, "module/env/") || skip(name, "jboss/exported/") || skip_namespace(name));
    } else {
        rooted = skip(name, "/");
    }
    bool jndi = skip(name, "jms/");
    return skip_queue_or_topic(s) || skip_kind(s, "queue://", DESTINATION_QUEUE) ||
           skip_kind(s, "topic://", DESTINATION_TOPIC) ||
           skip_kind(s, "temp-queue/", DESTINATION_TEMPORARY) ||
           skip_kind(s, "remote-temp-queue/", DESTINATION_TEMPORARY) || !rooted || jndi;
}

// What Java's servers put before a name. It is dropped wherever it begins one, so that a name that
// was copied without its `java:` still meets the name that has it.
static bool skip_server_prefix(destination_spelling *s) {
    destination_spelling rest = *s;
    bytes *name = &rest.name;
    bool found = skip_kind(&rest, "jms.queue.", DESTINATION_QUEUE) ||
                 skip_kind(&rest, "jms.topic.", DESTINATION_TOPIC) ||
                 skip_kind(&rest, "dynamicQueues/", DESTINATION_QUEUE) ||
                 skip_kind(&rest, "dynamicTopics/", DESTINATION_TOPIC);
    if (!found) {
        bool certain = skip(name, "jboss/exported/") || skip(name, "openejb/Resource/") ||
                       skip(name, "openejb:Resource/");
        if (!certain && !skip_namespace(name))
            return false;
        bool jndi = skip(name, "jms/");
        found = skip_queue_or_topic(&rest) || jndi || certain;
    }
    if (!found || !name->len || (s->kind != DESTINATION_QUEUE && rest.kind != s->kind))
        return false;
    *s = rest;
    return true;
}

static bool refuse(bytes text, const char *why, fault *f) {
    return fault_set(f, FAULT_INVALID, "destination '%.*s' %s", BYTES_QUOTE(text), why);
}

#define UNKNOWN_PREFIX "must start with /queue/, /topic/ or /temp-queue/"

// Returns what is wrong with the prefix, or NULL.
static const char *read_local(bytes text, destination_spelling *s) {
    static const char *const lacking[][2] = {
        {"/exchange/", "names one of RabbitMQ's exchanges, and there is only amq.topic: use "
                       "/topic/NAME or /queue/NAME"},
        {"/reply-queue/", "is one of RabbitMQ's reply queues: send to the request's own reply-to"},
        {"/temp-topic/", "is a temporary topic, and there are none: use /temp-queue/NAME"},
        {"/remote-temp-topic/", "is a temporary topic, and there are none: use /temp-queue/NAME"},
        {"temp-topic://", "is a temporary topic, and there are none: use /temp-queue/NAME"},
    };
    *s = (destination_spelling){.name = text};
    if (!skip_kind(s, "/amq/queue/", DESTINATION_QUEUE) &&
        !skip_kind(s, "/exchange/amq.topic/", DESTINATION_TOPIC) &&
        !skip_kind(s, "temp-queue://", DESTINATION_TEMPORARY)) {
        for (size_t i = 0; i < COUNT_OF(lacking); i++)
            if (skip(&s->name, lacking[i][0]))
                return lacking[i][1];
        if (!destination_read(text, s))
            return UNKNOWN_PREFIX;
    }
    while (skip_server_prefix(s)) {
    }
    return NULL;
}

// ActiveMQ's `>`, and Spring's and Apollo's `**`.
static bool is_final_wildcard(bytes word) {
    return bytes_equal(word, BYTES(">")) || bytes_equal(word, BYTES("**"));
}

static bool is_wildcard(bytes word) {
    return bytes_equal(word, BYTES("*")) || bytes_equal(word, BYTES("#")) ||
           is_final_wildcard(word);
}

static bool has_wildcard_between_slashes(bytes name) {
    for (const char *slash; (slash = memrchr(name.ptr, '/', name.len));) {
        bytes part = bytes_after(name, (size_t)(slash - name.ptr) + 1);
        name.len -= part.len + 1;
        if (is_wildcard(part) || is_wildcard(name) || bytes_equal(part, BYTES("+")))
            return true;
    }
    return false;
}

// In ActiveMQ, the queue Consumer.NAME.VirtualTopic.X gets what is sent to VirtualTopic.X.
static bytes virtual_topic_of(const destination_spelling *s) {
    bytes rest = s->name;
    if (s->kind != DESTINATION_QUEUE ||
        !bytes_equal(destination_next_word(&rest), BYTES("Consumer")) || !rest.ptr)
        return NO_BYTES;
    destination_next_word(&rest);
    return bytes_start_with(rest, BYTES(VIRTUAL_TOPIC ".")) ? rest : NO_BYTES;
}

// The name of something that another broker would treat specially, and this one cannot.
static const char *foreign_name_error(const destination_spelling *s) {
    static const char *const services[] = {"ActiveMQ.Advisory.", "ActiveMQ.Statistics.",
                                           "ActiveMQ.Scheduler.Management", "activemq.management",
                                           "activemq.notifications"};
    bytes name = s->name;
    const char *query = find(name, "?");
    if (query && find(bytes_after(name, (size_t)(query - name.ptr)), "="))
        return "has ActiveMQ's options after its ?: give them as headers or settings";
    if (find(name, ","))
        return "has a comma, which makes it a composite: name one destination at a time. Only "
               "STOMP's SEND takes a list, as in /queue/a,/topic/b";
    if (find(name, "::"))
        return "is a fully qualified queue name: name the queue alone, or subscribe to "
               "/topic/ADDRESS::QUEUE";
    if (has_wildcard_between_slashes(name))
        return "has a wildcard beside a slash, but words are split on dots, as in a.*.c and a.#";
    if (virtual_topic_of(s).ptr)
        return "is a consumer's queue of a virtual topic, which can only be consumed from: send to "
               "/topic/" VIRTUAL_TOPIC ".NAME";
    for (size_t i = 0; i < COUNT_OF(services); i++)
        if (bytes_start_with(name, bytes_of(services[i])))
            return "is one of ActiveMQ's own services, and there are none: see `moonbean status`";
    return NULL;
}

// Splits Artemis's ADDRESS::QUEUE, and leaves the address.
static bytes take_qualified_queue(bytes *name) {
    const char *colons = find(*name, "::");
    if (!colons)
        return NO_BYTES;
    bytes queue = bytes_after(*name, (size_t)(colons - name->ptr) + 2);
    name->len -= queue.len + 2;
    return queue;
}

// An anycast address has a queue of its own name.
static void drop_own_queue(destination_spelling *s) {
    bytes address = s->name, queue = take_qualified_queue(&address);
    if (s->kind == DESTINATION_QUEUE && queue.ptr && bytes_equal(address, queue))
        s->name = address;
}

static bytes write_canonical(const destination_spelling *s, bytes ending,
                             char out[DESTINATION_SIZE]) {
    bytes prefix = destination_prefix(s->kind);
    char *end = mempcpy(mempcpy(out, prefix.ptr, prefix.len), s->name.ptr, s->name.len);
    end = mempcpy(end, ending.ptr, ending.len);
    *end = '\0';
    return (bytes){out, (size_t)(end - out)};
}

static bool finish_local(bytes text, destination_spelling s, wildcard_rule rule,
                         char scratch[DESTINATION_SIZE], bytes *canonical, fault *f) {
    bool wildcards =
        rule == WILDCARDS_ANYWHERE || (rule == WILDCARDS_IN_TOPICS && s.kind == DESTINATION_TOPIC);
    drop_own_queue(&s);
    const char *error = destination_name_error(s.name, wildcards);
    if (error || (s.kind != DESTINATION_TEMPORARY && (error = foreign_name_error(&s))))
        return refuse(text, error, f);
    bytes ending = BYTES("");
    for (bytes rest = s.name; rest.ptr;) {
        bytes word = destination_next_word(&rest);
        if (!is_final_wildcard(word))
            continue;
        if (!wildcards)
            return refuse(text, destination_name_error(BYTES("#"), false), f);
        if (rest.ptr)
            return refuse(text, "has > or ** before its last word: # can stand anywhere", f);
        s.name.len -= word.len;
        ending = BYTES("#");
    }
    *canonical = write_canonical(&s, ending, scratch);
    return true;
}

// Whether no rule above can be about the name, as is nearly always so.
static bool is_plain(bytes name) {
    if (name.len == 0 || name.len > DESTINATION_NAME_MAX)
        return false;
    for (size_t i = 0; i < name.len; i++) {
        unsigned char byte = (unsigned char)name.ptr[i];
        if ((unsigned)(byte | 0x20) - 'a' >= 26 && (unsigned)byte - '0' >= 10 && byte != '_' &&
            byte != '-' && byte != '.')
            return false;
    }
    return !skip(&name, "jms.") && !skip(&name, "Consumer.") && !skip(&name, "ActiveMQ.");
}

bool destination_parse(bytes text, bool pattern, char scratch[DESTINATION_SIZE], bytes *canonical,
                       fault *f) {
    bool topic = bytes_start_with(text, BYTES(TOPIC_PREFIX));
    bool usual = topic || bytes_start_with(text, BYTES(QUEUE_PREFIX));
    destination_spelling s = {topic ? DESTINATION_TOPIC : DESTINATION_QUEUE, usual,
                              usual ? bytes_after(text, strlen(QUEUE_PREFIX)) : text};
    if (is_plain(s.name)) {
        *canonical = usual ? text : write_canonical(&s, BYTES(""), scratch);
        return true;
    }
    const char *error = read_local(text, &s);
    return error ? refuse(text, error, f)
                 : finish_local(text, s, pattern ? WILDCARDS_IN_TOPICS : WILDCARDS_NOWHERE, scratch,
                                canonical, f);
}

bool destination_parse_outside(bytes text, bool pattern, char scratch[DESTINATION_SIZE],
                               bytes *canonical, fault *f) {
    destination_spelling s;
    const char *error = destination_read(text, &s)
                            ? destination_name_error(s.name, pattern && s.kind == DESTINATION_TOPIC)
                            : UNKNOWN_PREFIX;
    if (error)
        return refuse(text, error, f);
    *canonical = write_canonical(&s, BYTES(""), scratch);
    return true;
}

bool destination_parse_grant(bytes text, char scratch[DESTINATION_SIZE], bytes *canonical,
                             fault *f) {
    destination_spelling s, written;
    const char *error = read_local(text, &s);
    bytes words = s.name;
    if (!error && destination_read(text, &written) && written.name.len > s.name.len &&
        is_wildcard(destination_next_word(&words)))
        error = "would admit far more than it seems to, as all before its wildcard is a prefix";
    return error ? refuse(text, error, f)
                 : finish_local(text, s, WILDCARDS_ANYWHERE, scratch, canonical, f);
}

bool destination_parse_source(bytes text, destination_kind usual, destination_source *out,
                              fault *f) {
    destination_spelling s;
    const char *error = read_local(text, &s);
    if (error)
        return refuse(text, error, f);
    if (!s.stated)
        s.kind = usual;
    bytes subscription = NO_BYTES, topic = virtual_topic_of(&s), canonical;
    if (topic.ptr) {
        subscription = s.name;
        s = (destination_spelling){DESTINATION_TOPIC, true, topic};
    } else if (s.kind == DESTINATION_TOPIC) {
        subscription = take_qualified_queue(&s.name);
    }
    if (subscription.ptr && (error = destination_name_error(subscription, true)))
        return refuse(text, error, f);
    *(char *)mempcpy(out->subscription, subscription.ptr ? subscription.ptr : "",
                     subscription.len) = '\0';
    return finish_local(text, s, WILDCARDS_IN_TOPICS, out->canonical, &canonical, f);
}

bool destination_read_routing(bytes text, destination_kind *kind) {
    bool multicast = bytes_is_word(text, "MULTICAST");
    if (!multicast && !bytes_is_word(text, "ANYCAST"))
        return false;
    *kind = multicast ? DESTINATION_TOPIC : DESTINATION_QUEUE;
    return true;
}
