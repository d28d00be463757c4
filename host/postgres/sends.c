#include "postgres/sends.h"

#include "postgres/lookout.h"
#include "postgres/record.h"
#include "postgres/server.h"

#include <stdio.h>

static char local_queue[DESTINATION_SIZE] = PENDING_LOCAL_PREFIX "host";

void pg_sends_name_host(const char *id) {
    snprintf(local_queue, sizeof local_queue, PENDING_LOCAL_PREFIX "%s", id);
}

const char *pg_sends_local_queue(void) {
    return local_queue;
}

bool pg_sends_target(const message *m, char scratch[DESTINATION_SIZE], bytes *target, fault *f) {
    bytes written = message_field(m, FIELD_DESTINATION);
    return destination_parse_outside(written, false, scratch, target, f) &&
           (destination_kind_of(*target) != DESTINATION_TEMPORARY ||
            fault_set(f, FAULT_INVALID, "destination '%.*s' must start with /queue/ or /topic/",
                      BYTES_QUOTE(written)));
}

// Absent for a message to the local store.
static bytes connection_of(const message *m) {
    bytes route = message_field(m, FIELD_ROUTE);
    return bytes_start_with(route, BYTES(OUTBOUND_PREFIX)) ? destination_name(route) : NO_BYTES;
}

static bool stays_in(const pg_server *s, const message *m) {
    return bytes_equal(connection_of(m), bytes_of(pg_server_name(s)));
}

bool pg_sends_check(const pg_server *s, const message *m, fault *f) {
    char scratch[DESTINATION_SIZE];
    return !stays_in(s, m) || pg_sends_target(m, scratch, &(bytes){0}, f);
}

void pg_sends_store(pg_connection *c, message *const *messages, size_t count) {
    pg_batch batch = {0};
    for (size_t i = 0; i < count; i++) {
        const message *m = messages[i];
        char name[DESTINATION_SIZE];
        bytes target, connection = connection_of(m);
        if (stays_in(c->server, m) && pg_sends_target(m, name, &target, &(fault){0})) {
            pg_batch_add(&batch, target, m, message_field(m, FIELD_DEDUP_ID));
            continue;
        }
        if (connection.ptr)
            snprintf(name, sizeof name, PENDING_PREFIX "%.*s", (int)connection.len, connection.ptr);
        target = bytes_of(connection.ptr ? name : local_queue);
        pg_lookout_expect(c->server, target);
        pg_batch_add(&batch, target, m, NO_BYTES);
    }
    pg_batch_send(&batch, c);
}

void pg_sends_committed(const pg_server *s) {
    pg_lookout_ring(s);
}
