// record-properties PROPERTY SEED: checks the stored record on random messages, and prints "ok".
#include "base/memory.h"
#include "broker/queues/segment.h"
#include "message/dead_letter.h"
#include "message/destination.h"

#include <assert.h>
#include <stdio.h>

#define ROUNDS 2000
#define MOST_PROPERTIES 6

// What a message was made from.
typedef struct {
    bytes fields[FIELD_COUNT];
    value properties[MOST_PROPERTIES];
    size_t property_count;
    body_type body_type;
    bytes body;
} recipe;

static char noise[4096];
static draft scratch;

static size_t below(size_t bound) {
    return (size_t)random() % bound;
}

static bytes any_bytes(size_t longest) {
    return (bytes){noise + below(sizeof noise - longest), 1 + below(longest)};
}

static bytes property_name(size_t index) {
    return (bytes){&"abcdef"[index], 1};
}

static value any_value(void) {
    value v = {VALUE_TEXT + below(VALUE_BOOLEAN), below(DECLARED_ENCODED + 1), .integer = random()};
    if (v.type == VALUE_TEXT || v.type == VALUE_STRING)
        v.text = any_bytes(40);
    else if (v.type == VALUE_BOOLEAN)
        v.boolean = below(2);
    return v;
}

static message *any_message(recipe *r) {
    *r = (recipe){.property_count = below(MOST_PROPERTIES + 1),
                  .body_type = below(BODY_TYPE_COUNT),
                  .body = any_bytes(300)};
    draft_begin(&scratch);
    scratch.body_type = r->body_type;
    draft_field(&scratch, FIELD_DESTINATION, BYTES("/queue/q"));
    for (field id = 0; id < FIELD_COUNT; id++)
        if (!(FIELDS_OF_A_COPY >> id & 1) && below(2))
            draft_field(&scratch, id, r->fields[id] = any_bytes(20));
    for (size_t i = 0; i < r->property_count; i++)
        draft_property(&scratch, property_name(i), r->properties[i] = any_value());
    return draft_finish(&scratch, r->body, &(fault){0});
}

static void assert_made_from(const message *m, const recipe *r) {
    assert(message_valid(m, m->size));
    assert(m->body_type == r->body_type && bytes_equal(message_body(m), r->body));
    for (field id = 0; id < FIELD_COUNT; id++)
        assert(FIELDS_OF_A_COPY >> id & 1 || bytes_equal(message_field(m, id), r->fields[id]));
    for (size_t i = 0; i < r->property_count; i++) {
        char text[VALUE_TEXT_SIZE], wanted_text[VALUE_TEXT_SIZE];
        value got = message_property(m, property_name(i)), wanted = r->properties[i];
        assert(got.type == wanted.type && got.declared == wanted.declared);
        assert(bytes_equal(value_text(got, text), value_text(wanted, wanted_text)));
    }
}

static void copies_keep_everything(void) {
    recipe r;
    char first_id[MESSAGE_ID_SIZE], second_id[MESSAGE_ID_SIZE];
    const dead_letter why = {.reason = BYTES("no")};
    message *m = any_message(&r);
    message *first = dead_letter_make(&scratch, BYTES("/queue/q"), m, &why);
    message *second = dead_letter_make(&scratch, BYTES("/queue/q"), m, &why);
    message *revived = dead_letter_revive(&scratch, first);
    assert(!bytes_equal(message_letter_id_text(first, first_id),
                        message_letter_id_text(second, second_id)));
    assert(!message_has(revived, FIELD_LETTER_ID) && revived->id.serial == m->id.serial);
    message *all[] = {m, first, second, revived};
    for (size_t i = 0; i < COUNT_OF(all); i++) {
        assert_made_from(all[i], &r);
        free(all[i]);
    }
}

static void one_flipped_bit_costs_one_message(void) {
    static buffer slots, messages;
    recipe recipes[SEGMENT_SLOTS];
    segment *s = segment_new(random());
    for (size_t count = 1 + below(SEGMENT_SLOTS); s->count < count; s->count++) {
        s->messages[s->count] = any_message(&recipes[s->count]);
        s->wanted |= s->count + 1 == count || below(4) ? BIT(s->count) : 0;
    }
    stored_segment stored = segment_encode(s, &slots, &messages);
    size_t at = below(stored.slots.len + stored.messages.len);
    bool in_table = at < stored.slots.len;
    char *byte =
        (char *)(in_table ? stored.slots.ptr + at : stored.messages.ptr + at - stored.slots.len);
    *byte = (char)(*byte ^ 1 << below(8));
    segment *read = segment_decode(stored, s->wanted);
    // The entry of a slot that is not stored is never read.
    assert(__builtin_popcountll(read->damaged) == (!in_table || s->wanted & BIT(at / 8)));
    for (uint64_t sound = s->wanted & ~read->damaged; sound; sound &= sound - 1)
        assert_made_from(read->messages[FIRST_SLOT(sound)], &recipes[FIRST_SLOT(sound)]);
    segment_release(read);
    stored.id++;
    read = segment_decode(stored, s->wanted);
    assert(read->damaged == s->wanted);
    segment_release(read);
    segment_release(s);
}

static void canonical_names_are_stable(void) {
    static const char *const parts[] = {"/queue/",
                                        "/topic/",
                                        "queue://",
                                        "java:",
                                        "comp/",
                                        "jms/",
                                        "jboss/exported/",
                                        "jms.topic.",
                                        "topic/",
                                        "/amq/queue/",
                                        "temp-queue/",
                                        "Consumer.",
                                        "VirtualTopic.",
                                        "a",
                                        "a",
                                        "a",
                                        ".",
                                        ".",
                                        "/",
                                        "::",
                                        ">",
                                        "#",
                                        "**",
                                        "?",
                                        "=",
                                        " ",
                                        "\u00e9"};
    for (int attempt = 0; attempt < 50; attempt++) {
        buffer text = {0};
        for (size_t n = below(7); n > 0; n--)
            buffer_append(&text, bytes_of(parts[below(COUNT_OF(parts))]));
        for (size_t n = below(10) ? 0 : DESTINATION_NAME_MAX - below(12); n > 0; n--)
            buffer_put(&text, 'x');
        char first[DESTINATION_SIZE], second[DESTINATION_SIZE];
        bytes name, again;
        destination_source source;
        fault f;
        bool sends = destination_parse(buffer_bytes(&text), false, first, &name, &f);
        assert(!sends ||
               (destination_parse(name, false, second, &again, &f) && bytes_equal(name, again)));
        if (destination_parse_source(buffer_bytes(&text), DESTINATION_QUEUE, &source, &f)) {
            bytes canonical = bytes_of(source.canonical);
            assert(!sends || bytes_equal(name, canonical));
            assert(destination_parse(canonical, true, second, &again, &f) &&
                   bytes_equal(canonical, again));
        } else {
            assert(!sends);
        }
        buffer_free(&text);
    }
}

int main(int count, char **arguments) {
    assert(count == 3);
    srandom((unsigned)strtoul(arguments[2], NULL, 10));
    for (size_t i = 0; i < sizeof noise; i++)
        noise[i] = (char)random();
    void (*property)(void) = strcmp(arguments[1], "copies") == 0 ? copies_keep_everything
                             : strcmp(arguments[1], "names") == 0
                                 ? canonical_names_are_stable
                                 : one_flipped_bit_costs_one_message;
    for (int round = 0; round < ROUNDS; round++)
        property();
    puts("ok");
    return 0;
}
