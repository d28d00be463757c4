#include "session/session.h"

#include "base/memory.h"
#include "message/header.h"
#include "net/server.h"
#include "session/client_transactions.h"
#include "session/intake.h"
#include "session/subscriptions.h"

#include <assert.h>

// Listeners start on this many while the rest of a large read is being parsed.
#define MESSAGES_PER_SUBMISSION 128
#define UNCOMMITTED_BYTES_MAX ((size_t)4 << 20)

typedef enum { SESSION_OPEN, SESSION_STOPPED, SESSION_ENDED } session_state;

struct session {
    session_state state; // it only moves forwards
    client client;
    receipts *receipts;
    dispatch *dispatch;
    subscriptions *subscriptions;
    client_transactions *transactions;
};

static void on_reached(void *user, bytes replies) {
    const client *c = &((session *)user)->client;
    c->protocol->reply(c->peer, replies);
}

static void on_committed(void *user, bytes replies, const commit_proof *proof) {
    assert(proof);
    on_reached(user, replies);
}

static void on_refused(void *user, bytes replies, const fault *why) {
    const client *c = &((session *)user)->client;
    c->protocol->refuse(c->peer, replies, why);
}

static void on_failed(void *user) {
    session_end(user, OUTCOME_RETURNED);
}

session *session_open(broker *b, peer *p, const session_protocol *protocol, bytes token,
                      bytes client_id, fault *f) {
    static const receipts_terms terms = {.in_order = true,
                                         .max_count = SIZE_MAX,
                                         .max_bytes = UNCOMMITTED_BYTES_MAX,
                                         .committed = on_committed,
                                         .refused = on_refused,
                                         .reached = on_reached,
                                         .failed = on_failed};
    access_pass pass = {0};
    if (!access_login(&pass, token, f))
        return NULL;
    peer_trust(p);
    session *s = NEW(session);
    s->client = (client){
        .broker = b, .peer = p, .protocol = protocol, .pass = pass, .id = memory_text(client_id)};
    client_make_secret(s->client.secret);
    s->receipts = receipts_open(b, p, &terms, s);
    s->dispatch = dispatch_open(&s->client, s->receipts);
    s->subscriptions = subscriptions_open(&s->client, s->dispatch);
    s->transactions = client_transactions_open(&s->client, s->receipts);
    return s;
}

void session_close(session *s) {
    assert(s->state == SESSION_ENDED);
    client_transactions_close(s->transactions);
    subscriptions_close(s->subscriptions);
    dispatch_close(s->dispatch);
    receipts_close(s->receipts);
    free(s->client.id);
    free(s);
}

const char *session_id(const session *s) {
    return s->client.secret;
}

void session_stop(session *s) {
    if (s->state == SESSION_OPEN)
        s->state = SESSION_STOPPED;
    dispatch_stop(s->dispatch);
}

static void end(session *s, outcome unacknowledged) {
    s->state = SESSION_ENDED;
    dispatch_stop(s->dispatch);
    receipts_end(s->receipts);
    client_transactions_abort_all(s->transactions);
    subscriptions_remove_all(s->subscriptions, unacknowledged);
    intake_submit(s->receipts);
}

bool session_flush(session *s) {
    if (!intake_submit(s->receipts))
        end(s, OUTCOME_DROPPED);
    return s->state != SESSION_ENDED;
}

void session_end(session *s, outcome unacknowledged) {
    if (session_flush(s))
        end(s, unacknowledged);
}

bool session_ended(const session *s) {
    return s->state == SESSION_ENDED;
}

void session_proceed(session *s) {
    session_flush(s);
    subscriptions_tidy(s->subscriptions);
    dispatch_proceed(s->dispatch);
    if (dispatch_failed(s->dispatch))
        session_end(s, OUTCOME_RETURNED);
}

buffer *session_replies(session *s) {
    assert(s->state != SESSION_ENDED);
    return intake_replies();
}

bool session_allowed(session *s, fault *f) {
    return access_valid(&s->client.pass, f) && subscriptions_allowed(s->subscriptions, f);
}

// For a call that must share no submission with those before it.
static bool stand_apart(session *s, fault *f) {
    return session_flush(s) || fault_set(f, FAULT_UNAVAILABLE, "an earlier message was refused");
}

// For a call that must have no effect if a message before it is refused.
static bool follow_sends(session *s, fault *f) {
    return !intake_message_count() || stand_apart(s, f);
}

bool session_address(session *s, draft *d, bytes destination, bytes reply_to, fault *f) {
    const client *c = &s->client;
    char name[DESTINATION_SIZE];
    if (client_owns(destination))
        destination = client_private_queue(c, destination, name);
    if (destination.ptr && !draft_header(d, HEADER_TEXT(FIELD_DESTINATION), destination, f))
        return false;
    if (bytes_start_with(reply_to, BYTES("/temp-topic/")))
        return fault_set(f, FAULT_INVALID,
                         "reply-to: there are no temporary topics: use /temp-queue/NAME");
    return !client_owns(reply_to) || (subscriptions_expect_reply(s->subscriptions, reply_to, f) &&
                                      draft_header(d, HEADER_TEXT(FIELD_REPLY_TO),
                                                   client_private_queue(c, reply_to, name), f));
}

static bool may_send(session *s, const message *m, fault *f) {
    if (s->state != SESSION_OPEN)
        return server_stopping(f);
    return access_allows_message(&s->client.pass, m, f) &&
           (intake_message_count() < MESSAGES_PER_SUBMISSION || stand_apart(s, f));
}

bool session_send(session *s, message *m, bytes transaction, fault *f) {
    if (!may_send(s, m, f)) {
        free(m);
        return false;
    }
    if (transaction.ptr)
        return client_transactions_send(s->transactions, transaction, m, f);
    intake_add_message(m);
    return true;
}

bool session_subscribe(session *s, const subscription_request *request, fault *f) {
    return stand_apart(s, f) && subscriptions_add(s->subscriptions, request, f);
}

bool session_unsubscribe(session *s, const subscription_request *request, fault *f) {
    return stand_apart(s, f) && subscriptions_remove(s->subscriptions, request, f);
}

bool session_browses(const session *s, bytes subscription_id) {
    return subscriptions_browses(s->subscriptions, subscription_id);
}

held_delivery *session_find_number(const session *s, bytes subscription_id, uint64_t number) {
    return subscriptions_find_number(s->subscriptions, subscription_id, number);
}

held_delivery *session_find_message(const session *s, bytes subscription_id, bytes message_id) {
    return subscriptions_find_message(s->subscriptions, subscription_id, message_id);
}

bool session_acknowledge(session *s, held_delivery *h, outcome result, bytes transaction,
                         fault *f) {
    if (!follow_sends(s, f)) // which has freed the delivery
        return false;
    if (transaction.ptr)
        return client_transactions_acknowledge(s->transactions, transaction, h, result, f);
    held_delivery *decided = NULL;
    dispatch_decide(h, result, &decided);
    dispatch_settle(decided);
    dispatch_release(decided);
    return true;
}

bool session_begin(session *s, bytes transaction, fault *f) {
    return follow_sends(s, f) && client_transactions_begin(s->transactions, transaction, f);
}

bool session_commit(session *s, bytes transaction, bytes reply, fault *f) {
    if (!stand_apart(s, f))
        return false;
    if (s->state != SESSION_OPEN && client_transactions_has_sends(s->transactions, transaction))
        return server_stopping(f);
    return client_transactions_commit(s->transactions, transaction, reply, f);
}

bool session_abort(session *s, bytes transaction, fault *f) {
    return stand_apart(s, f) && client_transactions_abort(s->transactions, transaction, f);
}
