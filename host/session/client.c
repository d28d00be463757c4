#include "session/client.h"

#include <inttypes.h>
#include <stdio.h>

void client_make_secret(char out[CLIENT_SECRET_SIZE]) {
    uint64_t secret[2];
    arc4random_buf(secret, sizeof secret);
    snprintf(out, CLIENT_SECRET_SIZE, "%016" PRIx64 "%016" PRIx64, secret[0], secret[1]);
}

bool client_owns(bytes text) {
    destination_spelling s;
    if (!text.ptr || bytes_start_with(text, BYTES(QUEUE_PREFIX)) ||
        !memchr(text.ptr, '/', text.len) || !destination_read(text, &s) ||
        s.kind != DESTINATION_TEMPORARY)
        return false;
    size_t prefix_len = text.len - s.name.len, remote_len = strlen(REMOTE_TEMPORARY_PREFIX) - 1;
    return prefix_len < remote_len || !bytes_is_word((bytes){s.name.ptr - remote_len, remote_len},
                                                     &REMOTE_TEMPORARY_PREFIX[1]);
}

bytes client_private_queue(const client *c, bytes name, char out[DESTINATION_SIZE]) {
    destination_spelling s;
    destination_read(name, &s);
    bytes own = s.name;
    // A name that is cut short here is still too long to be accepted.
    snprintf(out, DESTINATION_SIZE, TEMPORARY_PREFIX "%s.%.*s", c->secret, (int)own.len, own.ptr);
    return bytes_of(out);
}

bool client_source(const client *c, bytes text, char out[DESTINATION_SIZE], fault *f) {
    char scratch[DESTINATION_SIZE];
    bytes name;
    if (!destination_parse(text, true, scratch, &name, f))
        return false;
    if (client_owns(text))
        return destination_parse(client_private_queue(c, name, out), false, scratch, &name, f);
    if (destination_kind_of(name) == DESTINATION_TEMPORARY)
        return fault_set(f, FAULT_DENIED, "only its owner can subscribe to a temporary queue");
    *(char *)mempcpy(out, name.ptr, name.len) = '\0';
    return true;
}

bytes client_alias(const char *source, char out[DESTINATION_SIZE]) {
    if (destination_kind_of(bytes_of(source)) != DESTINATION_TEMPORARY)
        return NO_BYTES;
    snprintf(out, DESTINATION_SIZE, TEMPORARY_PREFIX "%s",
             source + strlen(TEMPORARY_PREFIX) + CLIENT_SECRET_SIZE);
    return bytes_of(out);
}

// A user who is confined to some topics gets names of its own, as taking over another's
// subscription would give it that one's backlog.
bool client_subscription_name(client *c, bytes name, bool unscoped, buffer *out, fault *f) {
    char user[ACCESS_NAME_SIZE];
    if (access_confined(&c->pass, user))
        buffer_printf(out, "%zu:%s:", strlen(user), user);
    if (!unscoped && c->id && c->id[0])
        buffer_printf(out, "%s.", c->id);
    buffer_append(out, name);
    if (out->len > DESTINATION_NAME_MAX)
        return fault_set(f, FAULT_TOO_LARGE, "a subscription's full name can have at most %d bytes",
                         DESTINATION_NAME_MAX);
    const char *error = destination_name_error(buffer_bytes(out), true);
    buffer_put(out, '\0');
    return !error || fault_set(f, FAULT_INVALID, "the subscription %s", error);
}
