#include "session/client.h"

#include <inttypes.h>
#include <stdio.h>

void client_make_secret(char out[CLIENT_SECRET_SIZE]) {
    uint64_t secret[2];
    arc4random_buf(secret, sizeof secret);
    snprintf(out, CLIENT_SECRET_SIZE, "%016" PRIx64 "%016" PRIx64, secret[0], secret[1]);
}

bytes client_private_queue(const client *c, bytes name, char out[DESTINATION_SIZE]) {
    bytes own = destination_name(name);
    // A name that is cut short here is still too long to be accepted.
    snprintf(out, DESTINATION_SIZE, TEMPORARY_PREFIX "%s.%.*s", c->secret, (int)own.len, own.ptr);
    return bytes_of(out);
}

bool client_source(const client *c, bytes text, char out[DESTINATION_SIZE], fault *f) {
    char scratch[DESTINATION_SIZE];
    bytes name;
    if (bytes_start_with(text, BYTES(REMOTE_TEMPORARY_PREFIX)))
        return fault_set(f, FAULT_DENIED, "only its owner can subscribe to a temporary queue");
    if (!destination_parse(text, true, scratch, &name, f))
        return false;
    if (destination_kind_of(name) == DESTINATION_TEMPORARY)
        return destination_parse(client_private_queue(c, name, out), false, scratch, &name, f);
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
bool client_subscription_name(client *c, bytes name, buffer *out, fault *f) {
    char user[ACCESS_NAME_SIZE];
    if (access_confined(&c->pass, user))
        buffer_printf(out, "%zu:%s:", strlen(user), user);
    if (c->id && c->id[0])
        buffer_printf(out, "%s.", c->id);
    buffer_append(out, name);
    if (out->len > DESTINATION_NAME_MAX)
        return fault_set(f, FAULT_TOO_LARGE, "a subscription's full name can have at most %d bytes",
                         DESTINATION_NAME_MAX);
    const char *error = destination_name_error(buffer_bytes(out), true);
    buffer_put(out, '\0');
    return !error || fault_set(f, FAULT_INVALID, "the subscription %s", error);
}
