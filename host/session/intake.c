#include "session/intake.h"

#include "base/memory.h"

#include <assert.h>

// The settlements came before the messages, so a refusal does not concern them.
static struct {
    ARRAY(settlement) settlements;
    ARRAY(message *) messages;
    ARRAY(size_t) reply_starts; // for each message, how much of `replies` came before it
    buffer replies;
    bool awaits_commit;
} intake;

void intake_add_message(message *m) {
    ARRAY_PUSH(intake.messages, m);
    ARRAY_PUSH(intake.reply_starts, intake.replies.len);
}

size_t intake_message_count(void) {
    return intake.messages.count;
}

void intake_add_settlement(delivery *d, verdict v) {
    assert(!intake.messages.count);
    ARRAY_PUSH(intake.settlements, (settlement){d, v});
}

buffer *intake_replies(void) {
    return &intake.replies;
}

void intake_await_commit(void) {
    intake.awaits_commit = true;
}

static bool submit(receipts *r, message **messages, size_t count, bytes replies, fault *f) {
    submission work = {.messages = messages,
                       .message_count = count,
                       .settlements = intake.settlements.items,
                       .settlement_count = intake.settlements.count};
    if (count || work.settlement_count || intake.awaits_commit)
        return receipts_submit(r, &work, replies, f);
    if (replies.len)
        receipts_follow(r, replies);
    return true;
}

static void empty(receipts *r) {
    intake.settlements.count = intake.messages.count = intake.reply_starts.count = 0;
    intake.replies.len = 0;
    intake.awaits_commit = false;
    receipts_regulate(r);
}

// Returns false if a message was refused, as one will be unless room has appeared meanwhile.
static bool submit_singly(receipts *r, fault *f) {
    ARRAY_PUSH(intake.reply_starts, intake.replies.len);
    const size_t *starts = intake.reply_starts.items;
    const char *replies = buffer_bytes(&intake.replies).ptr;
    submit(r, NULL, 0, (bytes){replies, starts[0]}, f);
    intake.settlements.count = 0;
    for (size_t i = 0; i < intake.messages.count; i++) {
        bytes own = {replies + starts[i], starts[i + 1] - starts[i]};
        if (submit(r, &intake.messages.items[i], 1, own, f))
            continue;
        receipts_refuse(r, own, f);
        while (i < intake.messages.count)
            free(intake.messages.items[i++]);
        return false;
    }
    return true;
}

bool intake_submit(receipts *r) {
    fault f;
    bool accepted = submit(r, intake.messages.items, intake.messages.count,
                           buffer_bytes(&intake.replies), &f) ||
                    submit_singly(r, &f);
    empty(r);
    return accepted;
}

bool intake_submit_with(receipts *r, message **messages, size_t count, fault *f) {
    assert(!intake.messages.count);
    bool accepted = submit(r, messages, count, buffer_bytes(&intake.replies), f);
    empty(r);
    return accepted;
}
