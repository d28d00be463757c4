#include "base/limit.h"
#include "protocols/stomp/stomp.h"

#include <inttypes.h>
#include <strings.h>
#include <sys/random.h>

#define HEART_BEAT_MIN_MS 100

struct transaction {
    UT_hash_handle hh;
    ARRAY(message *) messages;
    held *claimed;
    size_t weight;
    char name[];
};

static bool offers(bytes list, const char *version) {
    for (size_t start = 0, end; start < list.len; start = end + 1) {
        while (start < list.len && list.ptr[start] == ' ')
            start++;
        for (end = start; end < list.len && list.ptr[end] != ',' && list.ptr[end] != ' ';)
            end++;
        if (bytes_equal((bytes){list.ptr + start, end - start}, bytes_of(version)))
            return true;
    }
    return false;
}

static bool is_word(bytes text, const char *word) {
    return text.len == strlen(word) && strncasecmp(text.ptr, word, text.len) == 0;
}

bool command_flag(const frame *fr, const char *name, bool *out, fault *f) {
    bytes text = frame_get(fr, bytes_of(name));
    if (!text.ptr)
        return true;
    *out = is_word(text, "true");
    return *out || is_word(text, "false") ||
           fault_set(f, FAULT_INVALID, "%s: expected true or false, got '%.*s'", name,
                     BYTES_QUOTE(text));
}

static int64_t beat_interval_ms(uint64_t asked_ms) {
    return asked_ms && asked_ms < HEART_BEAT_MIN_MS ? HEART_BEAT_MIN_MS : (int64_t)asked_ms;
}

static bool run_connect(session *s, const frame *fr, fault *f) {
    static const char *const versions[] = {
        [STOMP_1_2] = "1.2", [STOMP_1_1] = "1.1", [STOMP_1_0] = "1.0"};
    if (!frame_connects(fr->command))
        return fault_set(f, FAULT_INVALID, "the first frame must be CONNECT");
    bytes offered = frame_get(fr, BYTES("accept-version"));
    frame_version version = offered.len ? STOMP_1_2 : STOMP_1_0;
    while (offered.len && !offers(offered, versions[version]))
        if (version++ == STOMP_1_0)
            return fault_set(f, FAULT_INVALID, "accept-version: expected 1.0, 1.1 or 1.2");
    s->parser.version = version;
    uint64_t sends_ms, wants_ms, secret[2];
    if (!frame_heart_beats(fr, &sends_ms, &wants_ms))
        return fault_set(f, FAULT_INVALID, "heart-beat: expected two numbers, as in 10000,10000");
    if (!access_login(&s->pass, frame_get(fr, BYTES("passcode")), f))
        return false;
    if (getrandom(secret, sizeof secret, 0) != sizeof secret)
        return fault_set(f, FAULT_SYSTEM, "the system gave no random numbers");
    snprintf(s->id, sizeof s->id, "%016" PRIx64 "%016" PRIx64, secret[0], secret[1]);
    s->client_id = memory_text(frame_get(fr, BYTES("client-id")));
    s->connected = true;
    peer_trust(&s->peer);
    // Both margins allow for delays on the way.
    s->peer.beat_ms = beat_interval_ms(wants_ms) / 4 * 3;
    s->peer.silence_ms = beat_interval_ms(sends_ms) * 2;

    frame_writer w = session_begin(s, batch_replies(), BYTES("CONNECTED"));
    frame_put(w, BYTES("version"), bytes_of(versions[version]));
    frame_put(w, BYTES("server"), BYTES("moonbean/" MOONBEAN_VERSION));
    frame_put(w, BYTES("session"), bytes_of(s->id));
    buffer_printf(w.out, "heart-beat:%" PRId64 ",%" PRId64 "\n", beat_interval_ms(wants_ms),
                  beat_interval_ms(sends_ms));
    frame_end(w);
    batch_submit(s);
    return true;
}

static transaction *find_transaction(session *s, bytes name, fault *f) {
    transaction *t = NULL;
    if (name.ptr)
        HASH_FIND(hh, s->transactions, name.ptr, name.len, t);
    if (!t)
        fault_set(f, FAULT_NOT_FOUND, "transaction '%.*s' has not begun", BYTES_QUOTE(name));
    return t;
}

// The limit covers all of a session's transactions together.
static bool charge(session *s, transaction *t, size_t weight, fault *f) {
    t->weight += weight;
    s->transaction_bytes += weight;
    return s->transaction_bytes <= limits.batch_bytes ||
           fault_set(f, FAULT_TOO_LARGE, "the transaction is larger than the limit of %zu bytes",
                     limits.batch_bytes);
}

static void free_transaction(session *s, transaction *t) {
    for (size_t i = 0; i < t->messages.count; i++)
        free(t->messages.items[i]);
    delivery_restore(t->claimed);
    HASH_DEL(s->transactions, t);
    s->transaction_bytes -= t->weight;
    free(t->messages.items);
    free(t);
}

void command_abort_all(session *s) {
    transaction *t, *next;
    HASH_ITER(hh, s->transactions, t, next) {
        free_transaction(s, t);
    }
}

static bool run_begin(session *s, const frame *fr, fault *f) {
    bytes name = frame_get(fr, BYTES("transaction"));
    if (!name.ptr)
        return fault_set(f, FAULT_INVALID, "BEGIN needs a transaction header");
    if (find_transaction(s, name, f))
        return fault_set(f, FAULT_CONFLICT, "transaction '%.*s' has already begun",
                         BYTES_QUOTE(name));
    transaction *t = memory_zeroed(sizeof *t + name.len);
    memcpy(t->name, name.ptr, name.len);
    HASH_ADD(hh, s->transactions, name, name.len, t);
    return charge(s, t, sizeof *t + name.len, f);
}

static bool run_abort(session *s, const frame *fr, fault *f) {
    transaction *t = find_transaction(s, frame_get(fr, BYTES("transaction")), f);
    if (t)
        free_transaction(s, t);
    return t != NULL;
}

static bool run_commit(session *s, const frame *fr, fault *f) {
    transaction *t = find_transaction(s, frame_get(fr, BYTES("transaction")), f);
    if (!t)
        return false;
    if (s->stopped && t->messages.count)
        return server_stopping(f);
    // The user may have lost a right since the SEND.
    for (size_t i = 0; i < t->messages.count; i++)
        if (!access_allows_message(&s->pass, t->messages.items[i], f))
            return false;
    delivery_settle(t->claimed);
    if (!batch_submit_whole(s, t->messages.items, t->messages.count,
                            frame_get(fr, BYTES("receipt")), f))
        return false;
    delivery_release(t->claimed);
    t->claimed = NULL;
    t->messages.count = 0;
    free_transaction(s, t);
    return true;
}

static message *read_message(session *s, const frame *fr, fault *f) {
    static draft d;
    draft_begin(&d);
    // The first value of a header counts, so these replace the frame's.
    char name[DESTINATION_SIZE];
    bytes destination = frame_get(fr, BYTES("destination"));
    if (bytes_start_with(destination, BYTES(TEMPORARY_PREFIX)) &&
        !draft_header(&d, BYTES("destination"), subscription_private_name(s, destination, name), f))
        return NULL;
    bytes reply_to = frame_get(fr, BYTES("reply-to"));
    if (bytes_start_with(reply_to, BYTES(TEMPORARY_PREFIX)) &&
        !(subscription_expect_reply(s, reply_to, f) &&
          draft_header(&d, BYTES("reply-to"), subscription_private_name(s, reply_to, name), f)))
        return NULL;
    message *m = frame_fill_draft(fr, &d, f) ? draft_finish(&d, fr->body, f) : NULL;
    if (m && !access_allows_message(&s->pass, m, f)) {
        free(m);
        return NULL;
    }
    return m;
}

static bool add_receipt(session *s, const frame *fr) {
    bytes receipt = frame_get(fr, BYTES("receipt"));
    if (receipt.ptr)
        frame_write_receipt(batch_replies(), s->parser.version, receipt);
    return true;
}

static bool run_send(session *s, const frame *fr, fault *f) {
    if (s->stopped)
        return server_stopping(f);
    bytes name = frame_get(fr, BYTES("transaction"));
    transaction *t = name.ptr ? find_transaction(s, name, f) : NULL;
    message *m = name.ptr && !t ? NULL : read_message(s, fr, f);
    if (!m)
        return false;
    if (!t) {
        batch_send(s, m, frame_get(fr, BYTES("receipt")));
        return true;
    }
    ARRAY_PUSH(t->messages, m);
    return charge(s, t, m->size, f) && add_receipt(s, fr);
}

static bool acknowledge(session *s, const frame *fr, outcome result, fault *f) {
    bytes name = frame_get(fr, BYTES("transaction"));
    if (name.ptr) {
        transaction *t = find_transaction(s, name, f);
        size_t weight = t ? delivery_claim(s, fr, result, &t->claimed, f) : 0;
        return weight && charge(s, t, weight, f);
    }
    held *taken = NULL;
    if (!delivery_claim(s, fr, result, &taken, f))
        return false;
    delivery_settle(taken);
    delivery_release(taken);
    return true;
}

static bool run_ack(session *s, const frame *fr, fault *f) {
    return acknowledge(s, fr, OUTCOME_ACKNOWLEDGED, f);
}

// RabbitMQ's clients say requeue:false for a message that should not come again.
static bool run_nack(session *s, const frame *fr, fault *f) {
    bool requeues = true;
    return command_flag(fr, "requeue", &requeues, f) &&
           acknowledge(s, fr, requeues ? OUTCOME_FAILED : OUTCOME_REJECTED, f);
}

static bool run_disconnect(session *s, const frame *fr, fault *f) {
    (void)f;
    add_receipt(s, fr);
    session_end(s, OUTCOME_RETURNED);
    return true;
}

static const struct {
    const char *name;
    bool (*run)(session *s, const frame *fr, fault *f);
    bool alone;   // it must not share a batch with the frames before it
    bool replies; // it adds its receipt itself
} commands[] = {
    {"ACK", run_ack, false, false},
    {"NACK", run_nack, false, false},
    {"BEGIN", run_begin, false, false},
    {"COMMIT", run_commit, true, true},
    {"ABORT", run_abort, true, false},
    {"SUBSCRIBE", subscription_open, true, false},
    {"UNSUBSCRIBE", subscription_close, true, false},
    {"DISCONNECT", run_disconnect, true, true},
};

bool command_run(session *s, const frame *fr, fault *f) {
    if (!s->connected)
        return run_connect(s, fr, f) && add_receipt(s, fr);
    if (bytes_equal(fr->command, BYTES("SEND")))
        return run_send(s, fr, f);
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        if (!bytes_equal(fr->command, bytes_of(commands[i].name)))
            continue;
        // If a message before it is refused, this frame must have no effect.
        if (commands[i].alone || batch_message_count())
            batch_submit(s);
        return s->ending ||
               (commands[i].run(s, fr, f) && (commands[i].replies || add_receipt(s, fr)));
    }
    if (frame_connects(fr->command))
        return fault_set(f, FAULT_INVALID, "the client is already connected");
    return fault_set(f, FAULT_INVALID, "%.*s is not a command that a client can send",
                     BYTES_QUOTE(fr->command));
}
