#include "adapters/inbound.h"

#include "adapters/attempts.h"
#include "adapters/intake.h"
#include "adapters/letters.h"
#include "adapters/outside_header.h"
#include "adapters/restraint.h"
#include "base/clock.h"
#include "base/limit.h"
#include "base/lock.h"
#include "base/log.h"
#include "broker/loan.h"
#include "message/dead_letter.h"
#include "message/destination.h"
#include "message/whole_copy.h"
#include "selector/selector.h"

#include <stdio.h>
#include <uthash.h>
#include <utlist.h>
#include <xxhash.h>

#define MOST_HELD 32768
#define MOST_HELD_BYTES (64 << 20)
#define WIDEST_WINDOW 4096
// A paced link holds about as many messages as its listener finishes in this time.
#define EPOCH_NS (250 * NS_PER_MS)
// It hands them all back when, for this long, it has held many times more than that.
#define GLUT_NS (5000 * NS_PER_MS)
#define GLUT_FACTOR 32
#define IDLE_MS 1000

// A message that the outside system has delivered and that is not acknowledged yet.
typedef struct loan {
    struct loan *prev, *next;
    XXH128_hash_t key;     // of its identity, or of its content if it has none
    struct orphan *orphan; // set once its session has ended
    uint32_t size, receipt_len, identity_len;
    unsigned attempts; // used up; the broker's callback raises it before it lets go
    bool aged;         // it was already held at the last renewal
    char receipt[];    // after its NUL comes the identity, if the link stores dead letters
} loan;

// A loan whose receipt is void. Its redelivery brings a new one, and is not lent a second time, so
// the message keeps its place and its count of attempts.
typedef struct orphan {
    UT_hash_handle hh; // by the loan's key, while it has no receipt
    buffer receipt;
} orphan;

// What the broker has said of a loan.
typedef struct {
    loan *loan;
    enum { NEWS_FINISHED, NEWS_REFUSED, NEWS_RETRYING, NEWS_DEAD } kind;
    union {
        unsigned attempts;
        message *letter;
    };
} news;

typedef ARRAY(news) news_list;

struct inbound {
    adapter_link *link;
    const driver *driver;
    void *session; // NULL between sessions
    char queue[DESTINATION_SIZE];
    loan *loan;
    intake *intake;   // of a forgetful driver, whose messages are stored and not lent
    letters *letters; // if they are kept in PostgreSQL
    selector *selector;

    draft draft;
    bool grouped, whole;
    buffer dedup_identity; // the destination, then the dedup id if the message has one
    size_t destination_len, header_bytes;
    ARRAY(message *) batch;

    loan *loans;
    orphan *orphans;
    attempts handed_back; // each plus 1, since one that has used none is worth knowing too
    restraint restraint;
    size_t held, held_bytes;
    bool handing_back; // the driver has asked for the messages back
    bool winding_down;
    bool warned_of_anonymity;

    size_t least_window, recent, previous; // messages finished in this epoch and in the last
    int64_t epoch_ns, glut_since_ns, lease_ns, renewed_ns;

    ranked_lock lock; // protects `news`
    news_list news, spare;
};

static void post(inbound *in, uint64_t token, news n) {
    n.loan = (loan *)(uintptr_t)token;
    lock_take(&in->lock);
    ARRAY_PUSH(in->news, n);
    bool first = in->news.count == 1;
    lock_drop(&in->lock);
    if (first)
        link_wake(in->link);
}

static void on_done(void *user, uint64_t token, loan_result result) {
    post(user, token, (news){.kind = result == LOAN_FINISHED ? NEWS_FINISHED : NEWS_REFUSED});
}

static void on_retrying(void *user, uint64_t token, unsigned count) {
    post(user, token, (news){.kind = NEWS_RETRYING, .attempts = count});
}

static void on_dead(void *user, uint64_t token, message *letter) {
    post(user, token, (news){.kind = NEWS_DEAD, .letter = letter});
}

static letter_callback conclude_letter;

static void on_spent(void *user, uint64_t token, unsigned count) {
    (void)user;
    ((loan *)(uintptr_t)token)->attempts = count;
}

inbound *inbound_open(adapter_link *l, fault *f) {
    selector *s = NULL;
    if (l->options.selector && !(s = selector_compile(bytes_of(l->options.selector), f)))
        return NULL;
    inbound *in = NEW(inbound);
    in->link = l;
    in->driver = l->options.driver;
    in->selector = s;
    in->least_window = (size_t)link_number(l, "leastWindow");
    in->lock = (ranked_lock)RANKED_LOCK(LOCK_LEAF);
    snprintf(in->queue, sizeof in->queue, INBOUND_PREFIX "%s", l->options.listener);
    in->loan = loan_open(l->broker, in->queue, on_done, in);
    loan_report_attempts(in->loan, on_spent);
    if (in->driver->retrying)
        loan_report_retries(in->loan, on_retrying);
    if (link_text(l, "letters")) {
        in->letters = letters_open(l, link_text(l, "letters"), conclude_letter, in);
        loan_take_letters(in->loan, on_dead);
    }
    in->intake = in->driver->forgetful ? intake_open(l) : NULL;
    return in;
}

void inbound_close(inbound *in) {
    loan_close(in->loan);
    if (in->intake)
        intake_close(in->intake);
    if (in->letters)
        letters_close(in->letters);
    attempts_free(&in->handed_back);
    if (in->selector)
        selector_free(in->selector);
    draft_free(&in->draft);
    buffer_free(&in->dedup_identity);
    free(in->batch.items);
    free(in->news.items);
    free(in->spare.items);
    free(in);
}

const char *inbound_mark(const inbound *in) {
    return link_text(in->link, "mark");
}

bool inbound_may_share(const inbound *in, bytes mark, fault *f) {
    if (!bytes_start_with(mark, BYTES(INBOUND_MARK_PREFIX)))
        return true;
    // A mark that this host once made means that the listener has been edited since.
    bytes known = bytes_of(link_text(in->link, "knownMarks"));
    return memmem(known.ptr, known.len, mark.ptr, mark.len) ||
           fault_set(
               f, FAULT_CONFLICT,
               "subscription %s is in use with a different selector or destination, and each would "
               "discard the other's messages: give this listener its own subscriptionName",
               link_text(in->link, "subscription"));
}

void inbound_begin(inbound *in, bytes destination, bytes group) {
    draft_begin(&in->draft);
    in->draft.unlimited = true;
    draft_field(&in->draft, FIELD_DESTINATION, destination);
    in->whole = false;
    in->grouped = group.ptr != NULL;
    if (in->grouped)
        draft_field(&in->draft, FIELD_GROUP_ID, group);
    in->dedup_identity.len = 0;
    buffer_append(&in->dedup_identity, destination);
    in->destination_len = destination.len;
    in->header_bytes = 0;
}

void inbound_header(inbound *in, bytes name, bytes text) {
    in->header_bytes += name.len + text.len;
    if (!bytes_equal(name, HEADER_TEXT(FIELD_DEDUP_ID))) {
        outside_header_put(&in->draft, name, text, in->grouped);
    } else if (text.len && in->dedup_identity.len == in->destination_len) {
        buffer_put(&in->dedup_identity, '\n');
        buffer_append(&in->dedup_identity, text);
    }
}

// It cannot fail: the limits are lifted, so that a message past one has a whole dead letter.
static message *finish_draft(inbound *in, bytes body) {
    fault never;
    return in->whole ? draft_finish_whole(&in->draft, body)
                     : draft_finish(&in->draft, body, &never);
}

bool inbound_selects(inbound *in) {
    message *m = finish_draft(in, BYTES(""));
    bool wanted = !in->selector || selector_matches(in->selector, m, 1);
    free(m);
    return wanted;
}

static void set_receipt(buffer *to, bytes receipt) {
    buffer_append(to, receipt);
    buffer_put(to, '\0');
    to->len--;
}

static loan *new_loan(XXH128_hash_t key, bytes receipt, bytes identity) {
    loan *l = memory_alloc(sizeof(loan) + receipt.len + 1 + identity.len);
    *l = (loan){
        .key = key, .receipt_len = (uint32_t)receipt.len, .identity_len = (uint32_t)identity.len};
    memcpy(l->receipt, receipt.ptr, receipt.len);
    l->receipt[receipt.len] = '\0';
    if (identity.ptr)
        memcpy(l->receipt + receipt.len + 1, identity.ptr, identity.len);
    return l;
}

static bytes identity_of(const loan *l) {
    return l->identity_len ? (bytes){l->receipt + l->receipt_len + 1, l->identity_len} : NO_BYTES;
}

// Absent unless the present session gave it one.
static bytes receipt_of(const loan *l) {
    return l->orphan ? (bytes){l->orphan->receipt.ptr, l->orphan->receipt.len}
                     : (bytes){l->receipt, l->receipt_len};
}

// Calls a driver's verb on the message's receipt, and says whether the present session gave it one.
static bool apply(inbound *in, const loan *l, void (*verb)(void *, bytes)) {
    bytes receipt = receipt_of(l);
    if (receipt.ptr && verb)
        verb(in->session, receipt);
    return receipt.ptr != NULL;
}

static void end_loan(inbound *in, loan *l) {
    // NOLINTBEGIN(clang-analyzer-core.NullDereference): both are in their containers
    if (l->orphan && l->orphan->receipt.ptr)
        buffer_free(&l->orphan->receipt);
    else if (l->orphan)
        HASH_DELETE(hh, in->orphans, l->orphan);
    DL_DELETE(in->loans, l);
    // NOLINTEND(clang-analyzer-core.NullDereference)
    in->held--;
    in->held_bytes -= l->size;
    free(l->orphan);
    free(l);
}

static void void_receipts(inbound *in) {
    for (loan *l = in->loans; l; l = l->next) {
        if (l->orphan && !l->orphan->receipt.ptr)
            continue;
        if (!l->orphan)
            l->orphan = NEW(orphan);
        free(l->orphan->receipt.ptr);
        l->orphan->receipt = (buffer){0};
        HASH_ADD_KEYPTR(hh, in->orphans, &l->key, sizeof l->key, l->orphan);
    }
}

// Messages without an identity may be mistaken for others of the same content. Each handling still
// answers for one acknowledgement.
static bool adopt(inbound *in, XXH128_hash_t key, bytes receipt) {
    orphan *o;
    HASH_FIND(hh, in->orphans, &key, sizeof key, o);
    if (!o)
        return false;
    HASH_DELETE(hh, in->orphans, o);
    set_receipt(&o->receipt, receipt);
    return true;
}

static void skip(inbound *in, message *m) {
    in->link->counters.skipped++;
    in->recent++;
    free(m);
}

static const char *find_defect(const inbound *in, const arrival *a) {
    if (a->body.len > limits.body_bytes)
        return "the body is larger than limits.body";
    return in->header_bytes > limits.header_bytes ? "the headers are larger than limits.headers"
                                                  : a->defect;
}

static void store_arrival(inbound *in, const arrival *a) {
    draft_field(&in->draft, FIELD_ROUTE, bytes_of(in->queue));
    message *m = finish_draft(in, a->body);
    const char *defect = find_defect(in, a);
    if (in->selector && !selector_matches(in->selector, m, 1)) {
        skip(in, m);
    } else if (defect) {
        dead_letter letter = {link_text(in->link, "deadLetterQueue"), in->link->options.listener,
                              .reason = bytes_of(defect)};
        intake_add(in->intake, dead_letter_make(&in->draft, bytes_of(in->queue), m, &letter));
        free(m);
    } else {
        intake_add(in->intake, m);
    }
}

static message *make_message(inbound *in, const loan *l, const arrival *a, bytes identity) {
    const char *defect = find_defect(in, a);
    if (defect)
        draft_property(&in->draft, BYTES("deadLetterReason"),
                       (value){.type = VALUE_STRING, .text = bytes_of(defect)});
    loan_source source = {
        .token = (uintptr_t)l, .attempts = l->attempts, .defective = defect != NULL};
    draft_field(&in->draft, FIELD_SOURCE, (bytes){(const char *)&source, sizeof source});
    if (identity.ptr)
        draft_field(&in->draft, FIELD_IDENTITY, identity);
    message *m = finish_draft(in, a->body);
    // The id is then the same on each delivery and on each host.
    if (identity.ptr && !in->whole)
        m->id = (message_id){l->key.high64, l->key.low64};
    // The source's clock may be ahead of ours, which must not delay the message.
    if (a->timestamp_ms > 0) {
        m->timestamp_ms = a->timestamp_ms;
        if (a->timestamp_ms < m->delivery_time_ms)
            m->delivery_time_ms = a->timestamp_ms;
    }
    return m;
}

static void warn_of_anonymity(inbound *in) {
    if (!in->warned_of_anonymity)
        log_warn("connection %s: messages for %s have no id, so a crash may repeat them; have "
                 "producers set a message id or a dedup-id header",
                 in->link->options.connection, in->link->options.listener);
    in->warned_of_anonymity = true;
}

static XXH128_hash_t hash_content(inbound *in, bytes body) {
    message *headers = finish_draft(in, BYTES(""));
    uint64_t seed = XXH3_64bits(headers->data, headers->fields_len);
    free(headers);
    return XXH3_128bits_withSeed(body.ptr, body.len, seed);
}

void inbound_deliver(inbound *in, const arrival *a) {
    atomic_fetch_add_explicit(&in->link->counters.received, 1, memory_order_relaxed);
    in->draft.body_type = a->body_type;
    if (a->producer_id.len)
        draft_field(&in->draft, FIELD_PRODUCER_ID, a->producer_id);
    if (in->intake) {
        store_arrival(in, a);
        return;
    }
    bool has_dedup_id = in->dedup_identity.len > in->destination_len;
    bytes identity = has_dedup_id ? buffer_bytes(&in->dedup_identity) : a->identity;
    if (!identity.ptr)
        warn_of_anonymity(in);
    XXH128_hash_t key =
        identity.ptr ? XXH3_128bits(identity.ptr, identity.len) : hash_content(in, a->body);
    bool recognisable = identity.ptr || a->redelivered;
    if (recognisable && adopt(in, key, a->receipt))
        return;

    loan *l = new_loan(key, a->receipt, in->letters ? identity : NO_BYTES);
    if (in->winding_down) {
        apply(in, l, in->driver->release);
        free(l);
        return;
    }
    // Whatever its outside count, it may only have been waiting behind another message.
    unsigned here = recognisable ? attempts_take(&in->handed_back, key) : 0;
    l->attempts = here ? here - 1 : a->redelivered;
    l->attempts = l->attempts > a->attempts ? l->attempts : a->attempts;
    message *m = make_message(in, l, a, identity);
    if (!a->defect && !a->selected && in->selector && !selector_matches(in->selector, m, 1)) {
        apply(in, l, in->driver->pass_over ? in->driver->pass_over : in->driver->acknowledge);
        free(l);
        skip(in, m);
        return;
    }
    l->size = m->size;
    in->held++;
    in->held_bytes += m->size;
    DL_APPEND(in->loans, l);
    ARRAY_PUSH(in->batch, m);
}

void inbound_deliver_whole(inbound *in, const message *m, const arrival *a) {
    draft_begin_whole(&in->draft, m, 0);
    in->whole = true;
    in->dedup_identity.len = in->destination_len = in->header_bytes = 0;
    arrival filled = *a;
    filled.body = message_body(m);
    filled.body_type = m->body_type;
    inbound_deliver(in, &filled);
}

static void pass_batch(inbound *in) {
    if (in->intake) {
        intake_flush(in->intake);
    } else if (in->batch.count) {
        loan_lend(in->loan, in->batch.items, in->batch.count);
        in->batch.count = 0;
    }
}

static void conclude(inbound *in, loan *l, bool finished) {
    if (!finished)
        attempts_put(&in->handed_back, l->key, l->attempts + 1);
    if (finished && apply(in, l, in->driver->acknowledge)) {
        in->recent++;
        atomic_fetch_add_explicit(&in->link->counters.acknowledged, 1, memory_order_relaxed);
    } else if (!finished && !in->handing_back) {
        // Ending the session is the one way back that every system has, and it keeps order.
        in->winding_down = true;
        apply(in, l, in->driver->release);
    }
    end_loan(in, l);
}

// A message whose letter was given up comes again, and its followers go back with it.
static void conclude_letter(void *user, void *token, bool stored) {
    inbound *in = user;
    if (!stored)
        loan_hand_back(in->loan);
    loan_end_letter(in->loan, (uintptr_t)token);
    conclude(in, token, stored);
}

// Acts on what the broker has finished or let go of.
static void collect(inbound *in) {
    lock_take(&in->lock);
    news_list list = in->news;
    in->news = in->spare;
    lock_drop(&in->lock);

    for (size_t i = 0; i < list.count; i++) {
        news n = list.items[i];
        if (n.kind == NEWS_DEAD)
            letters_add(in->letters, n.letter, identity_of(n.loan), n.loan);
        else if (n.kind != NEWS_RETRYING)
            conclude(in, n.loan, n.kind == NEWS_FINISHED);
        else if (receipt_of(n.loan).ptr)
            in->driver->retrying(in->session, receipt_of(n.loan), n.attempts);
    }
    if (in->letters)
        letters_flush(in->letters, link_halting(in->link) || in->handing_back);
    if (!in->intake)
        in->link->counters.in_flight = in->held;
    list.count = 0;
    in->spare = list;
}

bool inbound_hand_back(inbound *in) {
    pass_batch(in);
    in->handing_back = in->held > 0;
    if (in->handing_back)
        loan_hand_back(in->loan);
    return !in->handing_back;
}

bool inbound_abandon(inbound *in) {
    pass_batch(in);
    if (in->held)
        loan_hand_back(in->loan);
    collect(in);
    return in->held == 0;
}

void inbound_lease(inbound *in, int64_t lease_ms) {
    in->lease_ns = lease_ms * NS_PER_MS;
}

// No message goes more than half its lease without a renewal, and a quick one needs none.
static void renew_leases(inbound *in, int64_t now_ns) {
    if (!in->lease_ns || now_ns - in->renewed_ns < in->lease_ns / 4)
        return;
    in->renewed_ns = now_ns;
    for (loan *l = in->loans; l; l = l->next) {
        if (l->aged)
            apply(in, l, in->driver->renew);
        l->aged = true;
    }
}

static size_t least(size_t a, size_t b) {
    return a < b ? a : b;
}

static size_t pace_window(inbound *in, int64_t now_ns) {
    if (now_ns - in->epoch_ns >= EPOCH_NS) {
        in->previous = now_ns - in->epoch_ns < 2 * EPOCH_NS ? in->recent : 0;
        in->recent = 0;
        in->epoch_ns = now_ns;
    }
    size_t finished = in->recent > in->previous ? in->recent : in->previous;
    return in->least_window + least(finished, WIDEST_WINDOW);
}

static demand measure_demand(inbound *in, int64_t now_ns) {
    restraint_advice advice = {.most_room = SIZE_MAX};
    if (in->driver->paced)
        advice = restraint_review(&in->restraint, in->loan, in->held, in->lease_ns, now_ns);
    in->recent += advice.passed_over;
    in->winding_down |= advice.hand_back;
    demand d = {.window = in->driver->paced ? pace_window(in, now_ns) : MOST_HELD};
    d.set_aside = in->held ? least(loan_set_aside(in->loan), in->held) : 0;
    size_t active = in->held - d.set_aside;
    if (active <= GLUT_FACTOR * d.window)
        in->glut_since_ns = now_ns;
    else if (now_ns - in->glut_since_ns > GLUT_NS)
        in->winding_down = true;
    bool full = active >= d.window || in->held >= MOST_HELD || in->held_bytes >= MOST_HELD_BYTES ||
                (in->intake && intake_full(in->intake));
    if (!full && !in->winding_down)
        d.room = least(least(d.window - active, MOST_HELD - in->held), advice.most_room);
    return d;
}

bool inbound_serve(inbound *in, void *session, fault *f) {
    collect(in);
    in->session = session;
    in->winding_down = in->handing_back = false;
    in->glut_since_ns = clock_monotonic_ns();
    bool ok = true;
    while (ok) {
        link_rearm(in->link);
        in->winding_down |= link_halting(in->link);
        if (in->winding_down && in->held)
            loan_hand_back(in->loan);
        collect(in);
        if (in->winding_down && !in->held)
            break;
        int64_t now_ns = clock_monotonic_ns();
        renew_leases(in, now_ns);
        demand d = measure_demand(in, now_ns);
        ok = in->driver->pump(session, &d, in->held || !d.room ? INBOUND_TICK_MS : IDLE_MS, f);
        pass_batch(in);
    }
    collect(in);
    void_receipts(in);
    in->session = NULL;
    return ok;
}
