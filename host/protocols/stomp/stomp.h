// What the parts of the STOMP server share. All of it runs on the loop's thread.
//
//   stomp_server.c        the lives of sessions
//   stomp_command.c       one function for each frame that a client sends
//   stomp_batch.c         gathers a chunk's work into submissions, and replies in order
//   stomp_subscription.c  opens and closes subscriptions
//   stomp_delivery.c      delivers, and keeps what is not yet acknowledged
#pragma once

#include "access/access.h"
#include "broker/delivery/consumer.h"
#include "frame/frame.h"
#include "message/destination.h"
#include "net/server.h"

#include <uthash.h>

#define TEMPORARY_PREFIX "/temp-queue/"
// How another connection's temporary queue is spelled, as in ActiveMQ.
#define REMOTE_TEMPORARY_PREFIX "/remote-temp-queue/"
#define SESSION_ID_SIZE 33

typedef struct subscription subscription;
typedef struct transaction transaction;
typedef struct batch batch;
typedef struct held held;

typedef struct session {
    peer peer;
    broker *broker;
    frame_parser parser; // holds the version
    access_pass pass;
    char id[SESSION_ID_SIZE]; // unguessable, as it prefixes the names of temporary queues
    char *client_id;
    bool connected;
    bool stopped; // it takes no messages in either direction
    bool ending;  // it reads no frames, and closes after its last batch

    batch *batches;           // oldest first
    size_t uncommitted_bytes; // in those

    size_t reply_bytes;   // moved to the output since that was last drained
    bool refused;         // a commit failed, so later replies are dropped
    fault commit_failure; // which the broker sees at once. Its lock guards this

    transaction *transactions;
    size_t transaction_bytes;

    subscription *subscriptions; // a table by id, of the open ones
    subscription *hungry;        // those that may have something to deliver, in turn
    held *unwritten;             // deliveries in auto mode, oldest first
    uint64_t last_delivery;
    size_t held_bytes; // of unacknowledged deliveries
} session;

typedef enum { ACK_AUTO, ACK_CLIENT, ACK_INDIVIDUAL } ack_mode;

struct subscription {
    UT_hash_handle hh;
    subscription *prev, *next; // in `hungry`
    loop_task task;
    session *session;
    consumer *consumer;
    ack_mode mode;
    int64_t credit; // how many more may be unacknowledged
    held *unacknowledged;
    size_t references; // one for each held delivery, and one while it is open
    bool open, implicit;
    bytes id;
    char destination[DESTINATION_SIZE];
};

static inline frame_writer session_begin(session *s, buffer *out, bytes command) {
    return frame_begin(out, s->parser.version, command);
}

// Reads no more frames, gives back what is unacknowledged, and closes after the last reply.
// `unacknowledged` is OUTCOME_RETURNED or OUTCOME_DROPPED.
void session_end(session *s, outcome unacknowledged);

// Carries out a frame, and adds its receipt to the batch.
bool command_run(session *s, const frame *fr, fault *f);
// Reads a header that is true or false, in any letter case. `*out` stays as it is if there is none.
bool command_flag(const frame *fr, const char *name, bool *out, fault *f);
// Aborts every open transaction.
void command_abort_all(session *s);

// There is one open batch, which must be submitted before the loop turns to anything else.
// Takes the message, and adds the receipt, which may be absent.
void batch_send(session *s, message *m, bytes receipt);
size_t batch_message_count(void);
// The batch must have no messages yet, as a settlement may depend on their being accepted.
void batch_settle(delivery *d, outcome result);
// Where to append a reply that must follow the commit of everything before it.
buffer *batch_replies(void);
// If the broker refuses a message, those before it are still sent, and the session fails.
void batch_submit(session *s);
// Submits the open batch's settlements and these messages, all or none. It takes the messages if it
// succeeds, and empties the batch regardless.
bool batch_submit_whole(session *s, message **messages, size_t count, bytes receipt, fault *f);
// Makes the open batch wait for a commit, even if it holds nothing to commit.
void batch_await_commit(void);
// Pauses or resumes reading, and finishes a session that has ended and awaits nothing.
void batch_regulate(session *s);

bool subscription_open(session *s, const frame *fr, fault *f);
bool subscription_close(session *s, const frame *fr, fault *f);
// The broker's name for one of this session's temporary queues, which `name` spells in full.
bytes subscription_private_name(const session *s, bytes name, char out[DESTINATION_SIZE]);
// Subscribes to that queue in auto mode, unless something does already.
bool subscription_expect_reply(session *s, bytes name, fault *f);
subscription *subscription_find(const session *s, bytes id);
// Whether the user may still consume from all of them.
bool subscription_check_access(session *s, fault *f);
void subscription_close_all(session *s, outcome unacknowledged);

// Gives the subscription a turn at the next delivery_proceed.
void delivery_wake(subscription *sub);
// Gives back what is unacknowledged. The subscription is detached and freed once no transaction,
// and no output, holds one of its deliveries.
void delivery_stop(subscription *sub, outcome unacknowledged);
// Moves the deliveries that an ACK or NACK names to the end of `taken`. Returns the memory
// that they hold, or 0 on a fault.
size_t delivery_claim(session *s, const frame *fr, outcome result, held **taken, fault *f);
// Adds claimed deliveries to the open batch, and leaves them claimed.
void delivery_settle(const held *taken);
// Frees claimed deliveries that have been settled.
void delivery_release(held *taken);
// Makes claimed deliveries unacknowledged again.
void delivery_restore(held *taken);
// Acknowledges what has been written in auto mode, and delivers more.
void delivery_proceed(session *s);

// Gives back what will never be written.
void delivery_abandon(session *s);
