#include "message/dead_letter.h"

#include "base/clock.h"
#include "base/utf8.h"

#include <stdio.h>

#define REASON_BYTES 2048
#define TRACE_BYTES 8192

enum { REASON, TRACE, LISTENER, TIME, ORIGINAL_DESTINATION, ADDED_COUNT };

static const char *const added[ADDED_COUNT] = {"deadLetterReason", "deadLetterTrace",
                                               "deadLetterListener", "deadLetterTime",
                                               "originalDestination"};

static void begin_copy(draft *d, const message *m) {
    draft_begin_copy(d, m, ~FIELDS_OF_A_COPY);
    bytes name;
    value v;
    for (size_t cursor = 0; message_next_property(m, &cursor, &name, &v);) {
        bool own = true;
        for (int i = 0; i < ADDED_COUNT && own; i++)
            own = !bytes_equal(name, bytes_of(added[i]));
        if (own)
            draft_property(d, name, v);
    }
}

static int64_t time_to_live_ms(const message *m) {
    int64_t ttl_ms = m->expiration_ms > m->timestamp_ms ? m->expiration_ms - m->timestamp_ms : 0;
    bytes kept = message_field(m, FIELD_TTL);
    if (kept.len == sizeof ttl_ms)
        memcpy(&ttl_ms, kept.ptr, sizeof ttl_ms);
    return ttl_ms;
}

// Copies keep their timestamp, so the time to live has to travel with them.
static message *finish_copy(draft *d, const message *m) {
    int64_t ttl_ms = time_to_live_ms(m);
    if (ttl_ms)
        draft_field(d, FIELD_TTL, (bytes){(const char *)&ttl_ms, sizeof ttl_ms});
    fault impossible;
    return draft_finish(d, message_body(m), &impossible);
}

static void add_text(draft *d, int which, bytes text) {
    draft_property(d, bytes_of(added[which]),
                   (value){.type = VALUE_STRING, .text = text.ptr ? text : BYTES("")});
}

static bool set_default_destination(draft *d, bytes source) {
    size_t added = strlen(DEAD_LETTER_PREFIX) - strlen(QUEUE_PREFIX);
    bytes name = utf8_cut(destination_name(source), DESTINATION_NAME_MAX - added);
    char text[DESTINATION_SIZE];
    snprintf(text, sizeof text, DEAD_LETTER_PREFIX "%.*s", (int)name.len, name.ptr);
    fault invalid;
    return draft_destination(d, bytes_of(text), &invalid);
}

message *dead_letter_make(draft *d, bytes origin, const message *m, const dead_letter *letter) {
    bytes original = message_field(m, FIELD_DESTINATION);
    begin_copy(d, m);
    // An outside broker's name for a destination may not be a valid one here.
    if (letter->destination)
        draft_field(d, FIELD_DESTINATION, bytes_of(letter->destination));
    else if (!set_default_destination(d, original) && !set_default_destination(d, origin))
        draft_field(d, FIELD_DESTINATION, BYTES(QUEUE_PREFIX "DLQ"));
    draft_field(d, FIELD_ORIGIN, origin);
    draft_letter_id(d);
    add_text(d, REASON, utf8_cut(letter->reason, REASON_BYTES));
    add_text(d, TRACE, utf8_cut(letter->trace, TRACE_BYTES));
    add_text(d, LISTENER, bytes_of(letter->listener));
    draft_property(d, bytes_of(added[TIME]),
                   (value){.type = VALUE_INTEGER, .integer = clock_wall_ms()});
    add_text(d, ORIGINAL_DESTINATION, original);
    return finish_copy(d, m);
}

message *dead_letter_revive(draft *d, const message *m) {
    value original = message_property(m, bytes_of(added[ORIGINAL_DESTINATION]));
    if (message_field(m, FIELD_ORIGIN).len == 0 || original.type != VALUE_STRING)
        return NULL;
    begin_copy(d, m);
    draft_field(d, FIELD_DESTINATION, original.text);
    // A queue's name may have come to mean another since the letter was made.
    bytes origin = message_field(m, FIELD_ORIGIN);
    char scratch[DESTINATION_SIZE];
    if (destination_kind_of(origin) == DESTINATION_QUEUE)
        destination_parse(origin, false, scratch, &origin, &(fault){0});
    draft_field(d, FIELD_ROUTE, origin);
    d->ttl_ms = time_to_live_ms(m);
    return finish_copy(d, m);
}

message *dead_letter_stand_in(bytes remains) {
    draft d = {0};
    fault impossible;
    draft_begin(&d);
    d.unlimited = true;
    draft_field(&d, FIELD_DESTINATION, BYTES(DAMAGED_QUEUE));
    draft_field(&d, FIELD_CONTENT_TYPE, BYTES("application/octet-stream"));
    message *m = draft_finish(&d, remains, &impossible);
    draft_free(&d);
    return m;
}
