#include "message/destination.h"

#include "base/memory.h"
#include "base/utf8.h"

#include <strings.h>

#define PREFIX(literal)                                                                            \
    { literal, sizeof(literal) - 1 }

// In the order of destination_kind.
static const bytes prefixes[] = {PREFIX(QUEUE_PREFIX),     PREFIX(TOPIC_PREFIX),
                                 PREFIX(TEMPORARY_PREFIX), PREFIX(SUBSCRIPTION_PREFIX),
                                 PREFIX(INBOUND_PREFIX),   PREFIX(OUTBOUND_PREFIX)};

static bool skip(bytes *text, const char *prefix) {
    size_t length = strlen(prefix);
    if (text->len < length || strncasecmp(text->ptr, prefix, length) != 0)
        return false;
    *text = bytes_after(*text, length);
    return true;
}

// Takes the next word off a dotted name, which is absent after its last word.
static bytes next_word(bytes *name) {
    const char *dot = memchr(name->ptr, '.', name->len);
    bytes word = {name->ptr, dot ? (size_t)(dot - name->ptr) : name->len};
    *name = dot ? bytes_after(*name, word.len + 1) : NO_BYTES;
    return word;
}

const char *destination_name_error(bytes name, bool wildcards) {
    if (name.len == 0)
        return "has no name";
    if (name.len > DESTINATION_NAME_MAX)
        return "has a name longer than 255 bytes";
    if (name.ptr[0] == ' ' || name.ptr[name.len - 1] == ' ')
        return "has a name that starts or ends with a space";
    for (size_t i = 0, length; i < name.len; i += length) {
        unsigned char byte = (unsigned char)name.ptr[i];
        length = utf8_length(bytes_after(name, i));
        if (length == 0 || byte < ' ' || byte == 0x7F)
            return "has a control character or invalid UTF-8 in its name";
        if ((byte == '*' || byte == '#') && !wildcards && (i == 0 || name.ptr[i - 1] == '.') &&
            (i + 1 == name.len || name.ptr[i + 1] == '.'))
            return "has a wildcard, which only a subscription to a topic may use";
    }
    return NULL;
}

// Leaves the name in `text`. Returns false for a prefix that means nothing.
bool destination_read_prefix(bytes *text, destination_kind *kind) {
    *kind = DESTINATION_QUEUE;
    if (!memchr(text->ptr, '/', text->len) && !memchr(text->ptr, ':', text->len))
        return true;
    bool rooted = false;
    if (skip(text, "java:")) {
        skip(text, "/");
        (void)(skip(text, "global/") || skip(text, "app/") || skip(text, "comp/env/"));
    } else {
        rooted = skip(text, "/");
    }
    bool jndi = skip(text, "jms/");
    if (skip(text, "topic/") || skip(text, "topic://"))
        *kind = DESTINATION_TOPIC;
    else if (skip(text, "temp-queue/") || skip(text, "remote-temp-queue/"))
        *kind = DESTINATION_TEMPORARY;
    else if (!skip(text, "queue/") && !skip(text, "queue://"))
        return !rooted || jndi;
    return true;
}

bool destination_parse(bytes text, bool pattern, char scratch[DESTINATION_SIZE], bytes *canonical,
                       fault *f) {
    destination_kind kind = DESTINATION_QUEUE;
    bytes name = text;
    bool usual = bytes_start_with(text, prefixes[kind]);
    if (usual)
        name = bytes_after(text, prefixes[kind].len);
    else if (!destination_read_prefix(&name, &kind))
        return fault_set(f, FAULT_INVALID,
                         "destination '%.*s' must start with /queue/, /topic/ or /temp-queue/",
                         BYTES_QUOTE(text));
    const char *error = destination_name_error(name, pattern && kind == DESTINATION_TOPIC);
    if (error)
        return fault_set(f, FAULT_INVALID, "destination '%.*s' %s", BYTES_QUOTE(text), error);
    *canonical = text;
    if (!usual) {
        memcpy(mempcpy(scratch, prefixes[kind].ptr, prefixes[kind].len), name.ptr, name.len);
        *canonical = (bytes){scratch, prefixes[kind].len + name.len};
        scratch[canonical->len] = '\0';
    }
    return true;
}

destination_kind destination_kind_of(bytes canonical) {
    for (size_t kind = 0; kind < COUNT_OF(prefixes); kind++)
        if (bytes_start_with(canonical, prefixes[kind]))
            return (destination_kind)kind;
    return DESTINATION_QUEUE;
}

bytes destination_prefix(destination_kind kind) {
    return prefixes[kind];
}

bytes destination_name(bytes canonical) {
    bytes prefix = prefixes[destination_kind_of(canonical)];
    return bytes_start_with(canonical, prefix) ? bytes_after(canonical, prefix.len) : canonical;
}

const char *destination_find_hash(bytes pattern) {
    while (pattern.ptr) {
        bytes word = next_word(&pattern);
        if (bytes_equal(word, BYTES("#")))
            return word.ptr;
    }
    return NULL;
}

bool destination_matches(bytes pattern, bytes name) {
    // Only the latest # ever needs to take more words, so there is one place to go back to.
    bytes retry_pattern = NO_BYTES, retry_name = NO_BYTES;
    bool can_retry = false;
    while (pattern.ptr || name.ptr) {
        bytes wanted = pattern.ptr ? next_word(&pattern) : NO_BYTES;
        if (bytes_equal(wanted, BYTES("#"))) {
            retry_pattern = pattern;
            retry_name = name;
            can_retry = true;
            continue;
        }
        if (wanted.ptr && name.ptr) {
            bytes word = next_word(&name);
            if (bytes_equal(wanted, BYTES("*")) || bytes_equal(wanted, word))
                continue;
        }
        if (!can_retry || !retry_name.ptr)
            return false;
        next_word(&retry_name);
        pattern = retry_pattern;
        name = retry_name;
    }
    return true;
}
