#include "message/destination.h"

#include "base/memory.h"
#include "base/utf8.h"

#define PREFIX(literal)                                                                            \
    { literal, sizeof(literal) - 1 }

// In the order of destination_kind.
static const bytes prefixes[] = {PREFIX(QUEUE_PREFIX),     PREFIX(TOPIC_PREFIX),
                                 PREFIX(TEMPORARY_PREFIX), PREFIX(SUBSCRIPTION_PREFIX),
                                 PREFIX(INBOUND_PREFIX),   PREFIX(OUTBOUND_PREFIX)};

bytes destination_next_word(bytes *name) {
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
        bytes word = destination_next_word(&pattern);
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
        bytes wanted = pattern.ptr ? destination_next_word(&pattern) : NO_BYTES;
        if (bytes_equal(wanted, BYTES("#"))) {
            retry_pattern = pattern;
            retry_name = name;
            can_retry = true;
            continue;
        }
        if (wanted.ptr && name.ptr) {
            bytes word = destination_next_word(&name);
            if (bytes_equal(wanted, BYTES("*")) || bytes_equal(wanted, word))
                continue;
        }
        if (!can_retry || !retry_name.ptr)
            return false;
        destination_next_word(&retry_name);
        pattern = retry_pattern;
        name = retry_name;
    }
    return true;
}
