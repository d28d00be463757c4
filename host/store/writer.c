#include "store/writer.h"

#include "base/clock.h"
#include "base/lock.h"
#include "base/memory.h"

#include <assert.h>
#include <stdatomic.h>
#include <sys/param.h>
#include <uthash.h>
#include <utlist.h>

// How far a turn may run ahead of the others' accounts. It is many times what a handover costs.
#define LEAD_NS (NS_PER_MS / 2)
// The most that an account saves up while it has no use for the writer.
#define CREDIT_NS (20 * NS_PER_MS)
// A turn lapses once its thread has stayed away for this long.
#define ABSENCE_NS NS_PER_MS
#define LONGEST_RESPITE_NS (25 * NS_PER_MS)
#define MEAN_OVER_BATCHES 8

typedef struct waiter {
    pthread_cond_t wake;
    bool granted;
    struct waiter *prev, *next;
} waiter;

struct writer_account {
    int64_t used_ns;
    waiter *waiters;
    struct writer_account *prev, *next; // while it has waiters
    UT_hash_handle hh;
    char *name;
    long_holds long_holds; // not under the lock
};

struct writer {
    atomic_bool contended; // somebody waits
    ranked_lock lock;      // guards the rest, and the accounts
    bool held;
    uint64_t holds;
    histogram waits;

    writer_account *accounts, unnamed;
    writer_account *waiting;
    writer_account *payer; // of the present moment, if anybody
    int64_t paid_until_ns;
    int64_t floor_ns; // the least used_ns among those that last contended

    // A turn keeps the writer for one thread between its holds.
    writer_account *turn;
    pthread_t turn_thread;
    waiter *lookout; // sees to it that an abandoned turn lapses

    // The host's waiters go in batches, so that one commit can serve them all. After each batch,
    // handlers get a respite, which one slow batch does not lengthen.
    waiter *host_waiters;
    int batch_left;
    int64_t batch_began_ns, usual_batch_ns, respite_until_ns;
};

writer *writer_open(void) {
    writer *w = NEW(writer);
    w->lock = (ranked_lock)RANKED_LOCK(LOCK_LEAF);
    return w;
}

void writer_close(writer *w) {
    writer_account *first = w->accounts;
    HASH_CLEAR(hh, w->accounts);
    for (writer_account *a = first, *next; a; a = next) {
        next = a->hh.next;
        free(a->name);
        free(a);
    }
    free(w);
}

writer_account *writer_account_of(writer *w, const char *name) {
    lock_take(&w->lock);
    writer_account *a;
    HASH_FIND_STR(w->accounts, name, a);
    if (!a) {
        a = NEW(writer_account);
        a->long_holds.listener = a->name = memory_text(bytes_of(name));
        HASH_ADD_KEYPTR(hh, w->accounts, a->name, strlen(name), a);
    }
    lock_drop(&w->lock);
    return a;
}

long_holds *writer_long_holds(writer_account *account) {
    return &account->long_holds;
}

// Brings the accounts up to date, and returns the time.
static int64_t charge(writer *w) {
    int64_t now_ns = clock_monotonic_ns();
    if (w->payer && w->waiting)
        w->payer->used_ns += now_ns - w->paid_until_ns;
    return w->paid_until_ns = now_ns;
}

static writer_account *neediest(const writer *w) {
    writer_account *least = w->waiting;
    for (writer_account *a = least; a; a = a->next)
        if (a->used_ns < least->used_ns)
            least = a;
    return least;
}

static bool in_own_turn(const writer *w) {
    return w->turn && pthread_equal(w->turn_thread, pthread_self());
}

static void hold(writer *w, writer_account *payer) {
    w->held = true;
    w->holds++;
    w->payer = payer;
}

static void grant(writer *w, waiter **queue, writer_account *payer) {
    waiter *next = *queue;
    DL_DELETE(*queue, next);
    if (payer && !*queue)
        DL_DELETE(w->waiting, payer);
    w->contended = w->waiting || w->host_waiters;
    if (w->lookout == next)
        w->lookout = NULL;
    hold(w, payer);
    next->granted = true;
    pthread_cond_signal(&next->wake);
}

// The writer is free and somebody waits. Gives it to whoever is next, unless a turn keeps it.
static void pass_on(writer *w, int64_t now_ns) {
    writer_account *next = neediest(w);
    if (w->host_waiters && !w->batch_left &&
        (now_ns >= w->respite_until_ns || (!next && !w->turn))) {
        waiter *each;
        DL_COUNT(w->host_waiters, each, w->batch_left);
        w->batch_began_ns = now_ns;
    }
    if (w->batch_left) {
        w->batch_left--;
        grant(w, &w->host_waiters, NULL);
        return;
    }
    if (next) {
        int64_t least_ns = w->turn ? MIN(next->used_ns, w->turn->used_ns) : next->used_ns;
        w->floor_ns = MAX(w->floor_ns, least_ns);
    }
    if (next && (!w->turn || w->turn->used_ns > next->used_ns + LEAD_NS)) {
        w->turn = NULL;
        grant(w, &next->waiters, next);
    } else if (!w->lookout) {
        w->lookout = next ? next->waiters : w->host_waiters;
        assert(w->lookout);
        pthread_cond_signal(&w->lookout->wake);
    }
}

static void end_turn(writer *w) {
    if (!w->turn)
        return;
    int64_t now_ns = w->contended ? charge(w) : 0;
    if (!w->held || w->payer == w->turn)
        w->payer = NULL;
    w->turn = NULL;
    if (!w->held && w->contended)
        pass_on(w, now_ns);
}

static void look_out(writer *w, waiter *self) {
    uint64_t holds = w->holds;
    int64_t until_ns = clock_monotonic_ns() + ABSENCE_NS;
    lock_wait_until(&self->wake, &w->lock, until_ns);
    if (self->granted || w->holds != holds || clock_monotonic_ns() < until_ns)
        return;
    // After a long hold, the release appoints another.
    w->lookout = NULL;
    if (!w->held)
        end_turn(w);
}

// `account` is NULL for the host.
static void wait_in_line(writer *w, writer_account *account) {
    int64_t since_ns = charge(w);
    if (in_own_turn(w))
        w->turn = NULL;
    waiter self = {.wake = PTHREAD_COND_INITIALIZER};
    waiter **queue = account ? &account->waiters : &w->host_waiters;
    if (account && !*queue)
        DL_APPEND(w->waiting, account);
    DL_APPEND(*queue, &self);
    w->contended = true;
    if (!w->held)
        pass_on(w, since_ns);
    while (!self.granted) {
        if (w->lookout == &self)
            look_out(w, &self);
        else
            lock_wait(&self.wake, &w->lock);
    }
    pthread_cond_destroy(&self.wake);
    // NOLINTNEXTLINE(clang-analyzer-core.StackAddressEscape): grant has taken it off the queue
    histogram_add(&w->waits, clock_monotonic_ns() - since_ns);
}

// A turn pays for what its own thread does meanwhile, which is to load and commit its work.
static void hold_for_host(writer *w) {
    if (w->contended)
        charge(w);
    hold(w, in_own_turn(w) ? w->turn : NULL);
}

void writer_take_first(writer *w) {
    lock_take(&w->lock);
    if (w->held || (w->turn && !in_own_turn(w))) {
        wait_in_line(w, NULL);
    } else {
        hold_for_host(w);
        w->batch_began_ns = clock_monotonic_ns();
        w->waits.counts[0]++;
    }
    lock_drop(&w->lock);
}

void writer_take_share(writer *w, writer_account *account) {
    account = account ? account : &w->unnamed;
    lock_take(&w->lock);
    account->used_ns = MAX(account->used_ns, w->floor_ns - CREDIT_NS);
    if (w->held || (w->turn && !in_own_turn(w))) {
        wait_in_line(w, account);
    } else {
        if (w->contended && account != w->payer)
            charge(w);
        w->turn = NULL;
        hold(w, account);
        w->waits.counts[0]++;
    }
    lock_drop(&w->lock);
}

bool writer_try(writer *w) {
    lock_take(&w->lock);
    bool taken = !w->held;
    if (taken)
        hold_for_host(w);
    lock_drop(&w->lock);
    return taken;
}

static void release(writer *w) {
    int64_t now_ns = w->contended || w->batch_began_ns ? charge(w) : 0;
    if (w->batch_began_ns && !w->batch_left) {
        int64_t batch_ns = MIN(now_ns - w->batch_began_ns, LONGEST_RESPITE_NS);
        w->usual_batch_ns += (batch_ns - w->usual_batch_ns) / MEAN_OVER_BATCHES;
        w->respite_until_ns = now_ns + MIN(batch_ns, w->usual_batch_ns);
        w->batch_began_ns = 0;
    }
    w->held = false;
    w->payer = w->turn;
    if (w->contended)
        pass_on(w, now_ns);
}

void writer_release(writer *w) {
    lock_take(&w->lock);
    release(w);
    lock_drop(&w->lock);
}

void writer_release_briefly(writer *w) {
    lock_take(&w->lock);
    w->turn = w->payer;
    w->turn_thread = pthread_self();
    release(w);
    lock_drop(&w->lock);
}

bool writer_has_waiters(writer *w, const writer_account *account) {
    lock_take(&w->lock);
    bool waiting = account->waiters;
    lock_drop(&w->lock);
    return waiting;
}

void writer_end_turn(writer *w) {
    lock_take(&w->lock);
    end_turn(w);
    lock_drop(&w->lock);
}

bool writer_contended(const writer *w) {
    return w->contended;
}

histogram writer_waits(writer *w) {
    lock_take(&w->lock);
    histogram waits = w->waits;
    lock_drop(&w->lock);
    return waits;
}
