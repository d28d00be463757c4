#ifdef MOONBEAN_HAS_NATS
#include "adapters/nats/nats_message.h"

#include "adapters/inbound.h"
#include "adapters/outside_header.h"
#include "base/clock.h"
#include "base/decimal.h"

#include <ctype.h>
#include <endian.h>

#define LONGEST_SUBJECT 1024

// The reply subject is $JS.ACK.stream.consumer.deliveries.sequence.delivery.time.pending. Newer
// servers may put a domain and an account before the stream, and more words at the end.
bool nats_message_read_reply(bytes reply, nats_delivery *d) {
    bytes words[11];
    size_t count = 0;
    for (bytes rest = reply; rest.len && count < COUNT_OF(words); count++) {
        const char *dot = memchr(rest.ptr, '.', rest.len);
        words[count] = (bytes){rest.ptr, dot ? (size_t)(dot - rest.ptr) : rest.len};
        rest = bytes_after(rest, words[count].len + (dot != NULL));
    }
    if (count != 9 && count != 11)
        return false;
    d->stream = words[count - 7];
    return decimal_read_digits(words[count - 5], &d->deliveries) &&
           decimal_read_digits(words[count - 4], &d->sequence) &&
           decimal_read_digits(words[count - 2], &d->time_ns);
}

static bytes trimmed(const char *start, const char *end) {
    while (start < end && isspace((unsigned char)*start))
        start++;
    while (end > start && isspace((unsigned char)end[-1]))
        end--;
    return (bytes){start, (size_t)(end - start)};
}

// libnats's own parser takes the next line for the value of a blank header, loses their order, and
// costs more than the handler. It keeps a message as "subject\0reply\0headers\0body", so the
// headers are read from there.
static bool put_headers(inbound *in, bytes reply, bytes body) {
    const char *at = reply.ptr + reply.len + 1, *end = body.ptr - 1;
    if (at == body.ptr)
        return true;
    if (at > end || !bytes_start_with((bytes){at, (size_t)(end - at)}, BYTES("NATS/1.0")))
        return false;
    at = memchr(at, '\n', (size_t)(end - at));
    for (const char *line_end; at && (line_end = memchr(at + 1, '\n', (size_t)(end - at - 1)));
         at = line_end) {
        const char *colon = memchr(at, ':', (size_t)(line_end - at));
        if (colon)
            inbound_header(in, trimmed(at, colon), trimmed(colon + 1, line_end));
        else if (trimmed(at, line_end).len)
            return false;
    }
    return true;
}

bool nats_message_deliver(inbound *in, natsMsg *m, fault *f) {
    bytes reply = bytes_of(libnats.natsMsg_GetReply(m));
    nats_delivery d;
    if (!nats_message_read_reply(reply, &d))
        return fault_set(f, FAULT_INVALID, "%.*s is not a JetStream reply subject",
                         BYTES_QUOTE(reply));
    // The time tells a message from one that had its sequence before the stream was made anew.
    uint64_t identity[] = {htobe64(d.time_ns), htobe64(d.sequence)};
    arrival a = {
        .body = {libnats.natsMsg_GetData(m), (size_t)libnats.natsMsg_GetDataLength(m)},
        .receipt = reply,
        .identity = {(const char *)identity, sizeof identity},
        .timestamp_ms = (int64_t)d.time_ns / NS_PER_MS,
        .redelivered = d.deliveries > 1,
    };
    inbound_begin(in, bytes_of(libnats.natsMsg_GetSubject(m)), NO_BYTES);
    char digits[DECIMAL_SIZE];
    inbound_header(in, BYTES("natsStream"), d.stream);
    inbound_header(in, BYTES("natsSequence"), decimal_write_digits(d.sequence, digits));
    if (!put_headers(in, a.receipt, a.body))
        a.defect = "the message's NATS headers are malformed";
    inbound_deliver(in, &a);
    return true;
}

static bool is_plain(bytes text, const char *forbidden) {
    for (size_t i = 0; i < text.len; i++)
        if ((unsigned char)text.ptr[i] <= ' ' || strchr(forbidden, text.ptr[i]))
            return false;
    return text.len > 0;
}

// The server's own subjects start with `$`, and a handler's message must not become a command.
static bool is_subject(bytes name) {
    return is_plain(name, "*>") && name.len <= LONGEST_SUBJECT && name.ptr[0] != '.' &&
           name.ptr[name.len - 1] != '.' && !memmem(name.ptr, name.len, "..", 2) &&
           !bytes_start_with(name, BYTES("$JS.")) && !bytes_start_with(name, BYTES("$SYS."));
}

const char *nats_message_defect(const departure *d) {
    if (!is_subject(d->name))
        return "the destination is not a NATS subject";
    for (header_cursor h = departure_headers(d); header_next(&h);)
        if (!is_plain(h.name, ":"))
            return "a property's name has a space or a colon, which NATS forbids";
    return NULL;
}

static natsStatus add_header(natsMsg *m, bytes name, bytes text) {
    char *name_copy = memory_text(name), *text_copy = outside_header_copy(text);
    // libnats cannot read a blank value back.
    bool blank = !text_copy[strspn(text_copy, " \t\r\n\v\f")];
    natsStatus status = blank ? NATS_OK : libnats.natsMsgHeader_Add(m, name_copy, text_copy);
    free(name_copy);
    free(text_copy);
    return status;
}

natsStatus nats_message_add_headers(natsMsg *m, const departure *d) {
    // JetStream's ids count for the whole stream, and a dedup id for one destination.
    buffer id = {0};
    buffer_append(&id, d->name);
    buffer_put(&id, ' ');
    buffer_append(&id, d->dedup_id);
    natsStatus status = add_header(m, BYTES("Nats-Msg-Id"), buffer_bytes(&id));
    buffer_free(&id);
    if (status == NATS_OK)
        status = add_header(m, HEADER_TEXT(FIELD_DEDUP_ID), d->dedup_id);
    for (header_cursor h = departure_headers(d); status == NATS_OK && header_next(&h);)
        if (!bytes_start_with(h.name, BYTES("Nats-")))
            status = add_header(m, h.name, h.text);
    return status;
}
#endif
