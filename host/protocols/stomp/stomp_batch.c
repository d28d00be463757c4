#include "protocols/stomp/stomp.h"

#include <utlist.h>

// Past either of these, a session is not read until its commits or its output catch up.
#define UNCOMMITTED_BYTES_MAX ((size_t)4 << 20)
#define REPLY_BYTES_MAX ((size_t)256 << 10)

// Work that has been submitted, and the frames to write once it is durable.
struct batch {
    confirm confirm;
    loop_task task;
    session *session;
    struct batch *prev, *next;
    bool commits, done;
    // The confirm sets one of these before it posts the task.
    const commit_proof *proof;
    fault *failure;
    size_t weight;
    size_t replies_len;
    char replies[];
};

// The open batch. Its settlements came before its messages, so a refusal does not concern them.
static struct {
    ARRAY(settlement) settlements;
    ARRAY(message *) messages;
    ARRAY(size_t) reply_starts; // for each message, how much of `replies` came before it
    buffer replies;
    bool awaits_commit;
} open;

// Appends an ERROR frame in place of `replies`, naming the first receipt that it withholds.
static void write_refusal(const session *s, buffer *out, bytes replies, const fault *f) {
    frame_parser parser = {.version = s->parser.version, .trusting = true};
    frame first;
    fault ignored;
    bool found = frame_parse(&parser, &replies, false, &first, &ignored) == FRAME_READY;
    frame_write_error(out, s->parser.version,
                      found ? frame_get(&first, BYTES("receipt-id")) : NO_BYTES, f);
    frame_parser_free(&parser);
}

void batch_regulate(session *s) {
    bool paused = s->reply_bytes > REPLY_BYTES_MAX ||
                  s->uncommitted_bytes > UNCOMMITTED_BYTES_MAX ||
                  (s->batches && broker_congested(s->broker));
    if (paused != s->peer.paused) {
        s->peer.paused = paused;
        peer_update(&s->peer);
    }
    if (s->ending && !s->batches)
        peer_finish(&s->peer);
}

static void reply(session *s, bytes frames) {
    if (s->refused || frames.len == 0)
        return;
    buffer_append(&s->peer.out, frames);
    s->reply_bytes += frames.len;
    peer_update(&s->peer);
}

static void reply_in_order(session *s) {
    while (s->batches && s->batches->done) {
        batch *b = s->batches;
        DL_DELETE(s->batches, b);
        s->uncommitted_bytes -= b->weight;
        bytes replies = {b->replies, b->replies_len};
        if (b->commits && !b->proof && !s->refused) {
            write_refusal(s, &s->peer.out, replies, b->failure);
            s->refused = true;
        }
        reply(s, replies);
        free(b->failure);
        free(b);
    }
    if (s->refused)
        session_end(s, OUTCOME_RETURNED);
    batch_regulate(s);
}

static void on_confirmed(loop_task *task) {
    batch *b = CONTAINER_OF(task, batch, task);
    b->done = true;
    reply_in_order(b->session);
}

static void committed(confirm *self, const commit_proof *proof) {
    batch *b = CONTAINER_OF(self, batch, confirm);
    b->proof = proof;
    loop_post(&b->task);
}

static void refused(confirm *self, const fault *why) {
    batch *b = CONTAINER_OF(self, batch, confirm);
    b->failure = memcpy(NEW(fault), why, sizeof *why);
    b->session->commit_failure = *why;
    loop_post(&b->task);
}

static bool submit(session *s, submission work, bytes replies, fault *f) {
    bool commits = work.message_count || work.settlement_count || open.awaits_commit;
    if (!commits && (!s->batches || replies.len == 0)) {
        reply(s, replies);
        return true;
    }
    work.earlier_failure = &s->commit_failure;
    if (s->ending) // it may be closed before a confirm would come
        return broker_submit(s->broker, &work, f);
    batch *b = memory_alloc(sizeof *b + replies.len);
    *b = (batch){.confirm = {.committed = committed, .refused = refused},
                 .task.run = on_confirmed,
                 .session = s,
                 .commits = commits,
                 .done = !commits,
                 .weight = sizeof *b + replies.len,
                 .replies_len = replies.len};
    memcpy(b->replies, replies.ptr, replies.len);
    for (size_t i = 0; i < work.message_count; i++)
        b->weight += work.messages[i]->size;
    work.confirm = &b->confirm;
    if (commits && !broker_submit(s->broker, &work, f)) {
        free(b);
        return false;
    }
    DL_APPEND(s->batches, b);
    s->uncommitted_bytes += b->weight;
    return true;
}

static submission open_work(message **messages, size_t count) {
    return (submission){.messages = messages,
                        .message_count = count,
                        .settlements = open.settlements.items,
                        .settlement_count = open.settlements.count};
}

static void empty_open_batch(void) {
    open.settlements.count = open.messages.count = open.reply_starts.count = open.replies.len = 0;
    open.awaits_commit = false;
}

// Returns false if a message was refused, as one will be unless room has appeared meanwhile.
static bool submit_singly(session *s, fault *f) {
    ARRAY_PUSH(open.reply_starts, open.replies.len);
    const size_t *starts = open.reply_starts.items;
    const char *replies = buffer_bytes(&open.replies).ptr;
    submit(s, open_work(NULL, 0), (bytes){replies, starts[0]}, f);
    for (size_t i = 0; i < open.messages.count; i++) {
        submission one = {.messages = &open.messages.items[i], .message_count = 1};
        bytes own = {replies + starts[i], starts[i + 1] - starts[i]};
        if (submit(s, one, own, f))
            continue;
        buffer error = {0};
        write_refusal(s, &error, own, f);
        submit(s, (submission){0}, buffer_bytes(&error), f);
        buffer_free(&error);
        while (i < open.messages.count)
            free(open.messages.items[i++]);
        return false;
    }
    return true;
}

void batch_submit(session *s) {
    fault f;
    bool accepted = submit(s, open_work(open.messages.items, open.messages.count),
                           buffer_bytes(&open.replies), &f) ||
                    submit_singly(s, &f);
    empty_open_batch();
    if (!accepted)
        session_end(s, OUTCOME_DROPPED);
    batch_regulate(s);
}

bool batch_submit_whole(session *s, message **messages, size_t count, bytes receipt, fault *f) {
    if (receipt.ptr)
        frame_write_receipt(&open.replies, s->parser.version, receipt);
    bool accepted = submit(s, open_work(messages, count), buffer_bytes(&open.replies), f);
    empty_open_batch();
    return accepted;
}

void batch_send(session *s, message *m, bytes receipt) {
    ARRAY_PUSH(open.messages, m);
    ARRAY_PUSH(open.reply_starts, open.replies.len);
    if (receipt.ptr)
        frame_write_receipt(&open.replies, s->parser.version, receipt);
}

size_t batch_message_count(void) {
    return open.messages.count;
}

void batch_settle(delivery *d, outcome result) {
    verdict v = {.outcome = result};
    if (result == OUTCOME_FAILED || result == OUTCOME_REJECTED)
        v.reason = BYTES("a STOMP consumer sent NACK");
    else if (result == OUTCOME_DROPPED)
        v.reason = BYTES("a STOMP consumer's connection ended before it acknowledged the message");
    ARRAY_PUSH(open.settlements, (settlement){d, v});
}

buffer *batch_replies(void) {
    return &open.replies;
}

void batch_await_commit(void) {
    open.awaits_commit = true;
}
