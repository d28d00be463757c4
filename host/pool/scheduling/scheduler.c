#include "pool/scheduling/scheduler.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"
#include "pool/scheduling/dispatch.h"
#include "transaction/postgres/bundle.h"

#include <assert.h>
#include <sys/param.h>

// A listener is slow once its mean passes this, which is about what it costs to hand over the
// writer. One call can add only so much to the mean, so that
// being preempted now and then does not make a listener slow.
#define QUICK_NS 50000
#define LONGEST_SAMPLE_NS (3 * QUICK_NS)
#define MEAN_OVER_CALLS 16
// How long the quick worker stays with one listener while others wait.
#define SLICE_NS 200000
#define IDLE_LIFE_NS (5000 * NS_PER_MS)
#define RESTART_INSTANCE_NS (1000 * NS_PER_MS)
#define SHORTEST_REST_NS (25 * NS_PER_MS)
#define LONGEST_REST_NS (2000 * NS_PER_MS)
// Each try runs the handler as far as the statement that is denied, HTTP calls included.
#define LONGEST_DENIED_REST_NS (15000 * NS_PER_MS)
#define MOST_WORKERS 1000

struct worker {
    runner runner;
    pool *pool;
    listener *serving;
    time_slice slice; // at that listener
    atomic_bool serves_quick;
    bool woken;
    pthread_cond_t wake;
    struct worker *prev, *next;
};

static void *work(void *user);

static void start_worker(pool *p) {
    worker *w = NEW(worker);
    w->pool = p;
    w->wake = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    fault f;
    if (!thread_start(THREAD_WORKER, work, w, NULL, &f)) {
        // The workers that there are will get round to it. The API, adapters and look-ups of names
        // need threads too, so some workers make way.
        if (!p->most_workers) {
            log_error("%s", f.text);
            p->surplus = p->workers / 4;
            p->most_workers = p->workers - p->surplus;
        }
        free(w);
        return;
    }
    p->workers++;
    p->seeking++;
}

static void wake_worker(pool *p) {
    worker *w = p->idle;
    DL_DELETE(p->idle, w);
    p->sleeping--;
    p->seeking++;
    w->woken = true;
    pthread_cond_signal(&w->wake);
}

static void recruit(pool *p) {
    if (p->seeking >= p->slow_count + p->quick_offered)
        return;
    if (p->idle)
        wake_worker(p);
    else if (p->workers < (p->most_workers && !p->quick_offered ? p->most_workers : MOST_WORKERS))
        start_worker(p);
}

static void offer_quick_turn(pool *p) {
    if (p->quick_worker || p->quick_offered)
        return;
    p->quick_offered = p->quick;
    broker_promise(p->services.broker, p->quick_offered);
    recruit(p);
}

static void end_quick_turn(worker *w) {
    w->serves_quick = false;
    w->pool->quick_worker = NULL;
    transaction_end_turn(&w->runner.transaction);
    offer_quick_turn(w->pool);
}

static void dequeue(listener *l) {
    assert(l->run_queue);
    DL_DELETE(*l->run_queue, l);
    l->pool->slow_count -= l->run_queue == &l->pool->slow;
    l->run_queue = NULL;
}

void scheduler_review(listener *l) {
    pool *p = l->pool;
    l->halted = l->paused || l->draining || l->strays >= MOST_STRAYS;
    bool runnable =
        l->may_have_work && !l->halted && l->busy < (l->trouble.code ? 1 : l->script->max_session);
    if (!runnable && l->run_queue)
        dequeue(l);
    if (!runnable || l->run_queue)
        return;
    bool slow = l->mean_ns > QUICK_NS || l->script->server;
    l->run_queue = slow ? &p->slow : &p->quick;
    DL_APPEND(*l->run_queue, l);
    if (l->quick_time_ns < p->quick_floor_ns)
        l->quick_time_ns = p->quick_floor_ns;
    p->slow_count += slow;
    if (slow)
        recruit(p);
    else
        offer_quick_turn(p);
}

void scheduler_ready(void *user) {
    listener *l = user;
    lock_take(&l->pool->lock);
    l->may_have_work = true;
    scheduler_review(l);
    lock_drop(&l->pool->lock);
}

static int64_t next_mean_ns(int64_t mean_ns, int64_t sample_ns) {
    sample_ns = sample_ns < LONGEST_SAMPLE_NS ? sample_ns : LONGEST_SAMPLE_NS;
    return mean_ns + (sample_ns - mean_ns) / MEAN_OVER_CALLS;
}

// The call in progress will take a while, so let others serve the rest.
static void step_aside(worker *w, int64_t least_mean_ns) {
    if (!w->serves_quick)
        return;
    lock_take(&w->pool->lock);
    listener *l = w->serving;
    if (w->serves_quick && l) {
        l->mean_ns =
            next_mean_ns(l->mean_ns > least_mean_ns ? l->mean_ns : least_mean_ns, INT64_MAX);
        l->may_have_work = true;
        scheduler_review(l);
        end_quick_turn(w);
    }
    lock_drop(&w->pool->lock);
}

static void on_blocks(runner *r) {
    step_aside(CONTAINER_OF(r, worker, runner), QUICK_NS);
    if (!r->transaction.source)
        return;
    watch_mark(&r->watch, WATCH_QUEUED, 0);
    bundle_before_blocking(&r->transaction);
    watch_mark(&r->watch, 0, WATCH_QUEUED);
    r->call.durable = false;
}

// Its thread may only have been preempted, so this counts as no more than one slow call.
static void on_lingers(watch *w) {
    step_aside(CONTAINER_OF(w, worker, runner.watch), 0);
}

// The quick worker goes on for a while; any other worker handles one message. Returns whether
// there may be more.
static bool run_slice(worker *w, time_slice *s, int64_t *mean_ns) {
    broker *b = w->pool->services.broker;
    listener *l = s->listener;
    int64_t end_ns = s->now_ns + SLICE_NS;
    s->shared = !w->serves_quick;
    transaction_bind(&w->runner.transaction, l->script->data_source);
    if (l->script->data_source)
        return dispatch_bundle(s, scheduler_ready);
    transaction_charge_to(&w->runner.transaction, l->name);
    do {
        delivery *d = consumer_take(l->consumer);
        if (!d)
            return false;
        if (s->shared)
            scheduler_ready(l);
        // A listener whose whole calls are quick can do without this reading of the clock.
        w->runner.times_first_write = *mean_ns > QUICK_NS / 4;
        *mean_ns = next_mean_ns(*mean_ns, dispatch(s, d));
        if (w->serves_quick && broker_overdue(b, s->now_ns)) {
            broker_commit(b);
            break;
        }
    } while (w->serves_quick && s->instance && s->now_ns < end_ns && !l->halted);
    return true;
}

// Keeps one of the listener's sessions out of use for a while.
static void rest(worker *w, listener *l, int64_t until_ns) {
    pool *p = w->pool;
    l->may_have_work = true;
    scheduler_review(l);
    if (w->serves_quick)
        end_quick_turn(w);
    while (!l->draining && clock_monotonic_ns() < until_ns)
        lock_wait_until(&p->changed, &p->lock, until_ns);
}

// While its data source is in trouble, one worker tries a listener's messages, ever less often.
static void review_trouble(worker *w, listener *l) {
    const fault *trouble = &w->slice.trouble;
    int64_t now_ns = clock_monotonic_ns();
    if (!trouble->code) {
        l->trouble.code = FAULT_NONE;
        l->rest_ns = 0;
        return;
    }
    if (now_ns >= l->retry_ns) {
        int64_t most_ns = trouble->code == FAULT_DENIED ? LONGEST_DENIED_REST_NS : LONGEST_REST_NS;
        l->rest_ns = l->rest_ns ? MIN(2 * l->rest_ns, most_ns) : SHORTEST_REST_NS;
        l->retry_ns = now_ns + l->rest_ns;
    }
    if (!l->trouble.code)
        log_warn("listener %s waits for its data source, at no cost in attempts: %s", l->name,
                 trouble->text);
    l->trouble = *trouble;
    rest(w, l, l->retry_ns);
}

static void end_slice(worker *w, bool more) {
    pool *p = w->pool;
    listener *l = w->serving;
    const time_slice *s = &w->slice;
    w->serving = NULL;
    dispatch_report(s);
    if (s->instance)
        LL_PREPEND(l->idle, s->instance);
    if (s->start_failed)
        rest(w, l, clock_monotonic_ns() + RESTART_INSTANCE_NS);
    if (l->script->server)
        review_trouble(w, l);
    l->busy--;
    l->may_have_work |= more;
    p->slices++;
    p->seeking += !w->serves_quick; // so that this worker is the one to take it next
    scheduler_review(l);
    p->seeking -= !w->serves_quick;
    if (l->draining)
        pthread_cond_broadcast(&p->changed);
}

// Called with the lock held, which it lets go of meanwhile.
static void serve(worker *w, listener *l) {
    pool *p = w->pool;
    dequeue(l);
    l->may_have_work = false;
    l->busy++;
    w->serving = l;
    time_slice *s = &w->slice;
    *s = (time_slice){.runner = &w->runner, .listener = l, .instance = l->idle};
    if (l->idle)
        LL_DELETE(l->idle, s->instance);
    int64_t mean_ns = l->mean_ns;
    int64_t before_ns = mean_ns;
    recruit(p); // this worker may have been counted on for other work
    lock_drop(&p->lock);
    int64_t began_ns = s->now_ns = clock_monotonic_ns();
    bool more = run_slice(w, s, &mean_ns);
    lock_take(&p->lock);
    if (w->serves_quick)
        l->quick_time_ns += s->now_ns - began_ns;
    mean_ns += l->mean_ns - before_ns; // what others have seen meanwhile
    l->mean_ns = mean_ns < 0 ? 0 : mean_ns > LONGEST_SAMPLE_NS ? LONGEST_SAMPLE_NS : mean_ns;
    end_slice(w, more);
}

static void commit_unlocked(pool *p) {
    lock_drop(&p->lock);
    broker_commit(p->services.broker);
    lock_take(&p->lock);
}

// A call can outlast many slices, so the quick worker too is shared by time. Differences of less
// than a time_slice are let pass, so that the first in line will usually do.
static listener *next_quick(pool *p) {
    listener *least = p->quick;
    for (listener *l = least; l && least->quick_time_ns > p->quick_floor_ns + SLICE_NS; l = l->next)
        if (l->quick_time_ns < least->quick_time_ns)
            least = l;
    if (least->quick_time_ns > p->quick_floor_ns + SLICE_NS)
        p->quick_floor_ns = least->quick_time_ns;
    return least;
}

static void take_quick_turn(worker *w) {
    pool *p = w->pool;
    p->quick_offered = false;
    p->quick_worker = w;
    w->serves_quick = true;
    while (w->serves_quick) {
        if (!p->quick)
            commit_unlocked(p);
        if (p->quick)
            serve(w, next_quick(p));
        else
            end_quick_turn(w);
    }
}

// Returns whether it has been woken. The last worker is never given up.
static bool sleep_until_woken(worker *w) {
    pool *p = w->pool;
    DL_PREPEND(p->idle, w);
    p->sleeping++;
    w->woken = false;
    pthread_cond_broadcast(&p->changed);
    int64_t until_ns = clock_monotonic_ns() + IDLE_LIFE_NS;
    while (!w->woken && clock_monotonic_ns() < until_ns)
        lock_wait_until(&w->wake, &p->lock, until_ns);
    while (!w->woken && p->sleeping == 1)
        lock_wait(&w->wake, &p->lock);
    if (!w->woken) {
        DL_DELETE(p->idle, w);
        p->sleeping--;
        p->most_workers = p->surplus = 0;
    }
    p->seeking -= w->woken;
    return w->woken;
}

// Called with the lock held. `worked` says that there may be work to commit.
static void *work_until_idle(worker *w, bool worked) {
    pool *p = w->pool;
    while (!p->closing) {
        bool has_work = p->quick_offered || p->slow;
        if (p->surplus && p->slow && !p->quick_offered) {
            p->surplus--;
            break;
        }
        if (p->quick_offered)
            take_quick_turn(w);
        else if (p->slow)
            serve(w, p->slow);
        else if (worked && !p->quick_worker)
            commit_unlocked(p);
        else if (!sleep_until_woken(w))
            break;
        worked = has_work;
    }
    lock_drop(&p->lock);
    runner_close(&w->runner);
    pthread_cond_destroy(&w->wake);
    free(w);
    lock_take(&p->lock);
    p->workers--;
    recruit(p);
    pthread_cond_broadcast(&p->changed);
    lock_drop(&p->lock);
    return NULL;
}

static void *take_over(void *user) {
    worker *w = user;
    dispatch_take_over(&w->slice);
    lock_take(&w->pool->lock);
    if (w->serves_quick)
        end_quick_turn(w);
    end_slice(w, true);
    return work_until_idle(w, true);
}

static bool replace_thread(runner *r) {
    return thread_start(THREAD_WORKER, take_over, CONTAINER_OF(r, worker, runner), NULL,
                        &(fault){0});
}

static void *work(void *user) {
    worker *w = user;
    pool *p = w->pool;
    w->runner.blocks = on_blocks;
    w->runner.replace_thread = replace_thread;
    w->runner.watch.lingers = on_lingers;
    runner_open(&w->runner, &p->services);
    w->runner.transaction.returns = &w->serves_quick;
    lock_take(&p->lock);
    p->seeking--;
    return work_until_idle(w, false);
}

void scheduler_stop(pool *p) {
    p->closing = true;
    p->quick_offered = false;
    while (p->idle)
        wake_worker(p);
    while (p->workers)
        lock_wait(&p->changed, &p->lock);
    broker_promise(p->services.broker, false);
}
