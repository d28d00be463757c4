#include "outbox/outbox_row.h"

#include "base/json_scan.h"
#include "base/limit.h"
#include "base/memory.h"
#include "base/position.h"
#include "message/dead_letter.h"
#include "message/destination.h"

#include <ctype.h>
#include <inttypes.h>

// Escapes can make the JSON six times as long as the headers that it holds.
#define JSON_BYTES_PER_BYTE 6

static bytes token_text(const json_scan *scan, const json_token *token) {
    if (token->kind == JSON_TRUE || token->kind == JSON_FALSE)
        return token->kind == JSON_TRUE ? BYTES("true") : BYTES("false");
    return (bytes){scan->text + token->offset, token->length};
}

// A null, as a value or as the whole text, is no header.
static bool apply_headers(draft *d, const json_scan *scan, fault *f) {
    const json_token *object = scan->tokens;
    if (object->kind != JSON_OBJECT)
        return object->kind == JSON_NULL ||
               fault_set(f, FAULT_INVALID, "headers: expected a JSON object");
    for (size_t i = 0; i < object->length; i++) {
        bytes name = token_text(scan, &object[1 + 2 * i]);
        const json_token *content = &object[2 + 2 * i];
        if (!name.len)
            return fault_set(f, FAULT_INVALID, "headers: a name is empty");
        if (content->kind == JSON_ARRAY || content->kind == JSON_OBJECT)
            return fault_set(f, FAULT_INVALID,
                             "headers: %.*s: expected a string, a number or a boolean",
                             BYTES_QUOTE(name));
        if (content->kind != JSON_NULL && !draft_header(d, name, token_text(scan, content), f))
            return false;
    }
    return true;
}

static bool read_headers(draft *d, bytes json, fault *f) {
    json = position_skip_bom(json);
    while (json.len && isspace((unsigned char)json.ptr[json.len - 1]))
        json.len--;
    if (!json.len)
        return true;
    if (json.len > limits.header_bytes * JSON_BYTES_PER_BYTE || json.len > JSON_SCAN_MAX_BYTES)
        return fault_set(f, FAULT_TOO_LARGE, "the headers are larger than the limit of %zu bytes",
                         limits.header_bytes);
    void *room = memory_alloc(json_scan_room(json.len, limits.nesting));
    json_scan scan = json_scan_in(room, json.len, limits.nesting);
    bool ok = json_scan_text(&scan, json)
                  ? apply_headers(d, &scan, f)
                  : fault_set(f, FAULT_INVALID, "headers: not JSON: %s at byte %zu",
                              scan.error ? scan.error : "nested too deeply", scan.error_offset + 1);
    free(room);
    return ok;
}

message *outbox_row_message(const outbox_row *row, draft *d, fault *f) {
    draft_begin(d);
    bool ok =
        (!row->destination.ptr || draft_header(d, BYTES("destination"), row->destination, f)) &&
        read_headers(d, row->headers, f);
    return ok ? draft_finish(d, row->body, f) : NULL;
}

static void add_text(draft *d, bytes name, bytes text) {
    if (text.ptr)
        draft_property(d, name, (value){.type = VALUE_STRING, .text = text});
}

// As much of the row as can be a message. One with no usable destination gets the outbox's name.
static message *salvage(const outbox_row *row, draft *d) {
    fault unusable;
    draft_begin(d);
    if (!row->destination.ptr || !draft_destination(d, row->destination, &unusable)) {
        draft_field(d, FIELD_DESTINATION, BYTES("/queue/" OUTBOX_TABLE));
        add_text(d, BYTES("outboxDestination"), row->destination);
    }
    add_text(d, BYTES("outboxHeaders"), row->headers);
    return draft_finish(d, row->body, &unusable);
}

message *outbox_row_dead_letter(const outbox_row *row, draft *d, const fault *reason, bool *whole) {
    fault explained = *reason;
    message *m = salvage(row, d);
    *whole = m != NULL;
    if (!m) {
        fault_set(&explained, FAULT_TOO_LARGE,
                  "%.400s; the row is kept in " OUTBOX_OVERSIZE_TABLE " with id %" PRId64,
                  reason->text, row->id);
        bytes destination = row->destination.len < DESTINATION_SIZE ? row->destination : NO_BYTES;
        m = salvage(&(outbox_row){.destination = destination}, d);
    }
    if (!m)
        return NULL;
    // With no origin it cannot be retried, which would send it without its headers.
    dead_letter letter = {.listener = OUTBOX_TABLE, .reason = bytes_of(explained.text)};
    message *dead = dead_letter_make(d, BYTES(""), m, &letter);
    free(m);
    return dead;
}
