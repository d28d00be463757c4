#include "adapters/postgres/handover.h"

#include "postgres/sends.h"
#include "postgres/visit.h"

#include <stdio.h>

#define HAND_OVER_SQL "SELECT moonbean.hand_over($1::text, $2::int8[], $3::bytea[])"

// A copy is a series of these, each followed by its message.
typedef struct {
    int64_t place;
    char id[16];
} entry_head;

typedef ARRAY(message *) message_list;

static bytes key_of(const adapter_link *l, char key[DESTINATION_SIZE]) {
    snprintf(key, DESTINATION_SIZE, "handover/%s", l->options.connection);
    return bytes_of(key);
}

void handover_add(buffer *copy, int64_t place, bytes id, const message *m) {
    entry_head head = {.place = place};
    memcpy(head.id, id.ptr, sizeof head.id);
    buffer_append(copy, (bytes){(const char *)&head, sizeof head});
    buffer_append(copy, (bytes){(const char *)m, m->size});
}

// Fails if the copy is damaged.
static bool unpack(bytes copy, buffer *places, buffer *ids, message_list *messages, fault *f) {
    pg_array_start(places, PG_INT8);
    pg_array_start(ids, PG_BYTEA);
    while (copy.len) {
        const entry_head *head = (const entry_head *)copy.ptr;
        const message *m = (const message *)(head + 1);
        if (copy.len < sizeof *head || !message_valid(m, copy.len - sizeof *head))
            return fault_set(f, FAULT_DAMAGED,
                             "the store's copy of sends from PostgreSQL is damaged");
        pg_array_add_integer(places, head->place);
        pg_array_add(ids, (bytes){head->id, sizeof head->id});
        ARRAY_PUSH(*messages, memcpy(memory_alloc(m->size), m, m->size));
        copy = bytes_after(copy, sizeof *head + m->size);
    }
    return true;
}

static bool conclude(adapter_link *l, bytes copy, bool *ours, fault *f) {
    buffer places = {0}, ids = {0};
    message_list messages = {0};
    pg_rows *answer = NULL;
    if (unpack(copy, &places, &ids, &messages, f))
        answer = pg_visit(pg_server_named(l->options.connection), &l->stopping, HAND_OVER_SQL,
                          PG_VALUES(PG_TEXT(pg_sends_local_queue()),
                                    PG_BYTES(buffer_bytes(&places)), PG_BYTES(buffer_bytes(&ids))),
                          f);
    *ours = answer && pg_integer(answer, 0, 0);
    while (!*ours && messages.count)
        free(messages.items[--messages.count]);
    char key[DESTINATION_SIZE];
    submission s = {messages.items, messages.count,
                    .values = &(keyed_value){key_of(l, key), NO_BYTES}, .value_count = 1,
                    .overfills = true};
    if (!answer && f->code == FAULT_DAMAGED)
        link_lose(l, 1, "%s; they are lost if their rows had been deleted", f->text);
    bool concluded =
        (answer || f->code == FAULT_DAMAGED) && broker_submit_and_wait(l->broker, &s, f);
    l->counters.forwarded += concluded ? messages.count : 0;
    pg_rows_free(answer);
    free(messages.items);
    buffer_free(&places);
    buffer_free(&ids);
    return concluded;
}

bool handover_make(adapter_link *l, const buffer *copy, fault *f) {
    char key[DESTINATION_SIZE];
    submission s = {.values = &(keyed_value){key_of(l, key), buffer_bytes(copy)}, .value_count = 1};
    bool ours;
    return broker_submit_and_wait(l->broker, &s, f) && conclude(l, buffer_bytes(copy), &ours, f) &&
           (ours ||
            fault_set(f, FAULT_UNAVAILABLE, "another host has taken over this one's sends"));
}

bool handover_resume(adapter_link *l, fault *f) {
    char key[DESTINATION_SIZE], *copy;
    size_t size;
    if (!broker_read_value(l->broker, key_of(l, key), &copy, &size, f))
        return false;
    bool resumed = !copy || conclude(l, (bytes){copy, size}, &(bool){0}, f);
    free(copy);
    return resumed;
}
