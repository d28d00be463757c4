#include "net/stranger.h"

#include "base/limit.h"
#include "base/log.h"
#include "net/loop.h"

#include <sys/ioctl.h>
#include <utlist.h>

#define HEADS_BYTES ((size_t)8 << 20)
// Room for other bodies beside one of the largest size.
#define BODIES_SPARE_BYTES ((size_t)4 << 20)
// Those already in a room may overfill it by this much. Then the largest is evicted.
#define OVERFILL_BYTES ((size_t)2 << 20)
// Set aside for each request that is let in, so that an ordinary one never overfills its room.
#define REQUEST_BYTES ((size_t)96 << 10)
// Input that is no longer than this, and in the clear, is usually whole and leaves nothing to hold.
#define SHORT_INPUT_BYTES 4096
// Time for a TLS handshake and a request from the far side of the world.
#define GRACE_MS 1000
// One that waits for the other room is not to blame, but it cannot keep its place for ever.
#define WAITING_GRACE_MS 5000

static struct {
    size_t used;
    stranger *waiting; // the latest turn first
} rooms[2];
static stranger *strangers;     // in the order of `since_ms`
static struct event *reviewing; // exists while there are strangers
static uint64_t turns;

static size_t size_of(stranger_room room) {
    return room == ROOM_HEADS ? HEADS_BYTES + 2 * limits.header_bytes
                              : BODIES_SPARE_BYTES + limits.body_bytes;
}

static bool is_overfull(stranger_room room) {
    return rooms[room].used > size_of(room) + OVERFILL_BYTES;
}

static size_t weight_of(const stranger *s) {
    return s->held > s->reserved ? s->held : s->reserved;
}

static bool needs_review(stranger_room room) {
    return rooms[room].waiting || is_overfull(room);
}

static void review_soon(void) {
    event_active(reviewing, EV_TIMEOUT, 0);
}

static void account(stranger *s, stranger_room room, size_t held, size_t reserved) {
    stranger_room old_room = s->room;
    size_t old_weight = weight_of(s);
    rooms[old_room].used -= old_weight;
    s->room = room;
    s->held = held;
    s->reserved = reserved;
    rooms[room].used += weight_of(s);
    bool frees = room != old_room || weight_of(s) < old_weight;
    if ((frees && rooms[old_room].waiting) || is_overfull(room))
        review_soon();
}

static bool fits(const stranger *s) {
    size_t others = rooms[s->wanted_room].used - (s->room == s->wanted_room ? weight_of(s) : 0);
    return others == 0 || others + s->wanted <= size_of(s->wanted_room);
}

static void let_in(stranger *s) {
    account(s, s->wanted_room, s->held, s->wanted);
    stranger_advance(s);
}

static int by_latest_turn(const stranger *a, const stranger *b) {
    return a->turn > b->turn ? -1 : 1;
}

static void ask(stranger *s, stranger_room room, size_t size) {
    s->wanted_room = room;
    s->wanted = size;
    if (fits(s)) {
        let_in(s);
        return;
    }
    s->waiting = true;
    DL_INSERT_INORDER2(rooms[room].waiting, s, by_latest_turn, waiting_prev, waiting_next);
    review_soon();
}

static void stop_waiting(stranger *s) {
    if (s->waiting)
        DL_DELETE2(rooms[s->wanted_room].waiting, s, waiting_prev, waiting_next);
    s->waiting = false;
}

static void evict(stranger *s) {
    const stranger_handlers *handlers = s->handlers;
    fault why;
    fault_set(&why, FAULT_UNAVAILABLE, "too many connections without a token need room");
    log_warn("closing a connection: %s", why.text);
    stranger_leave(s);
    handlers->evict(s, &why);
}

static bool can_free(const stranger *s, stranger_room room) {
    return s->room == room && weight_of(s) && !s->busy;
}

static stranger *find_largest(stranger_room room) {
    stranger *largest = NULL;
    for (stranger *s = strangers; s; s = s->next)
        if (can_free(s, room) && (!largest || weight_of(s) > weight_of(largest)))
            largest = s;
    return largest;
}

static stranger *find_dawdler(stranger_room room) {
    int64_t now_ms = stream_now_ms();
    for (stranger *s = strangers; s && s->since_ms <= now_ms - GRACE_MS; s = s->next)
        if (can_free(s, room) && (!s->waiting || s->since_ms <= now_ms - WAITING_GRACE_MS))
            return s;
    return NULL;
}

// Lets one stranger in or evicts one, and returns whether it could.
static bool make_way(stranger_room room) {
    stranger *first = rooms[room].waiting;
    if (first && fits(first)) {
        stop_waiting(first);
        let_in(first);
        first->handlers->resume(first);
        return true;
    }
    stranger *victim = is_overfull(room) ? find_largest(room) : first ? find_dawdler(room) : NULL;
    if (victim)
        evict(victim);
    return victim != NULL;
}

// Bodies come first, as one that waits for that room dawdles in the other.
static void review(evutil_socket_t fd, short what, void *unused) {
    (void)fd, (void)what, (void)unused;
    while (make_way(ROOM_BODIES) || make_way(ROOM_HEADS)) {
    }
    if (needs_review(ROOM_BODIES) || needs_review(ROOM_HEADS))
        loop_arm(reviewing, GRACE_MS / 20);
}

void stranger_arrive(stranger *s, const stranger_handlers *handlers, const void *port) {
    if (!strangers)
        reviewing = evtimer_new(loop_base(), review, NULL);
    *s = (stranger){.handlers = handlers, .port = port, .since_ms = stream_now_ms()};
    DL_APPEND(strangers, s);
}

void stranger_leave(stranger *s) {
    if (!stranger_is(s))
        return;
    stop_waiting(s);
    account(s, s->room, 0, 0);
    DL_DELETE(strangers, s);
    *s = (stranger){0};
    if (!strangers)
        event_free(reviewing);
}

static bool has_short_input(const stream *from) {
    int unread;
    return !from->accepts_tls && ioctl(from->fd, FIONREAD, &unread) == 0 &&
           unread <= SHORT_INPUT_BYTES;
}

bool stranger_may_read(stranger *s, const stream *from) {
    if (!stranger_is(s))
        return true;
    if (!s->turn) {
        s->turn = ++turns;
        stranger_advance(s);
    }
    if (!s->waiting && !s->reserved && !has_short_input(from))
        ask(s, ROOM_HEADS, REQUEST_BYTES);
    return !s->waiting && !is_overfull(s->room);
}

void stranger_hold(stranger *s, size_t size) {
    if (stranger_is(s))
        account(s, s->room, size, s->reserved);
}

void stranger_reserve_body(stranger *s, size_t size) {
    stop_waiting(s);
    ask(s, ROOM_BODIES, size + REQUEST_BYTES);
}

void stranger_advance(stranger *s) {
    s->since_ms = stream_now_ms();
    DL_DELETE(strangers, s);
    DL_APPEND(strangers, s);
}

void stranger_rest(stranger *s) {
    if (!stranger_is(s))
        return;
    stop_waiting(s);
    account(s, ROOM_HEADS, s->held, 0);
    s->turn = 0;
}

bool stranger_evict_from(const void *port) {
    int64_t latest_ms = stream_now_ms() - GRACE_MS;
    for (stranger *s = strangers; s && s->since_ms <= latest_ms; s = s->next) {
        if (s->port == port && !s->busy) {
            evict(s);
            return true;
        }
    }
    return false;
}
