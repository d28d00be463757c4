// Loading, adding, replacing and removing listeners. All of it runs on the deploying thread.
#include "base/clock.h"
#include "base/log.h"
#include "pool/pool.h"
#include "pool/scheduling/scheduler.h"
#include "transaction/postgres/data_source.h"

bool pool_load(script *s, buffer *description, fault *f) {
    char reason[CRASH_REASON_SIZE];
    s->digest = script_digest(s);
    s->consumer.name = s->main.path;
    s->writer_timeout_ms = INT64_MAX;
    if (crash_file_bans(s->digest, reason))
        return fault_set(
            f, FAULT_INVALID,
            "%s: %s; it is left out until it changes, or the host is stopped and started",
            s->main.path, reason);
    runner r = {0};
    runner_open(&r, NULL);
    s->loaded = instance_load(&r, s, description, f);
    runner_close(&r);
    return s->loaded;
}

void pool_discard(script *s) {
    runner r = {0};
    runner_open(&r, NULL);
    instance_close(&r, s->loaded);
    runner_close(&r);
    script_free(s);
}

static void set_draining(listener *l, bool draining) {
    pool *p = l->pool;
    lock_take(&p->lock);
    l->draining = draining;
    scheduler_review(l);
    pthread_cond_broadcast(&p->changed);
    while (draining && l->busy)
        lock_wait(&p->changed, &p->lock);
    lock_drop(&p->lock);
}

// Frees a version that has been taken out of its listener.
static void retire(runner *r, script *s, consumer *c, instance *instances) {
    if (c)
        consumer_detach(c);
    for (instance *in = instances, *next; in; in = next) {
        next = in->next;
        instance_close(r, in);
    }
    if (!s)
        return;
    transaction_bind(&r->transaction, NULL);
    data_source_close(s->data_source);
    script_free(s);
}

static void open_data_source(pool *p, script *s) {
    data_source_options options = {s->server,
                                   s->identity,
                                   s->isolation,
                                   s->timeout_ms,
                                   .strict = s->max_session == 1,
                                   .own_commits = s->transaction != TRANSACTION_REQUIRED,
                                   .batches = s->consumer.batch.size > 0};
    if (s->server && !s->waiting)
        s->data_source = data_source_open(p->services.broker, &options);
}

static void count_strays(stray_owner *owner, int change) {
    listener *l = CONTAINER_OF(owner, listener, stray_owner);
    lock_take(&l->pool->lock);
    l->strays += (unsigned)change;
    bool now_held = change > 0 && l->strays == MOST_STRAYS;
    scheduler_review(l);
    lock_drop(&l->pool->lock);
    if (now_held)
        log_error("listener %s is held: %d of its calls could not be stopped. It goes on when one "
                  "returns, or after `moonbean restart %s`",
                  l->name, MOST_STRAYS, l->name);
}

static listener *new_listener(pool *p, const char *name) {
    size_t size = strlen(name) + 1;
    listener *l = memory_zeroed(sizeof *l + size);
    l->pool = p;
    l->stray_owner.count = count_strays;
    memcpy(l->name, name, size);
    return l;
}

// The listener is new, or drained. So is `replaced`, which it may be.
static bool swap_in(runner *r, listener *l, const listener *replaced, script *s, bool paused,
                    fault *f) {
    pool *p = l->pool;
    consumer_options options = s->consumer;
    options.strict = s->max_session == 1;
    options.replaces = replaced ? replaced->consumer : NULL;
    options.ready = scheduler_ready;
    options.user = l;
    consumer *c = consumer_attach(p->services.broker, &options, f);
    if (!c)
        return false;
    s->loaded->deployed = true;
    stray_disown(&l->stray_owner);
    lock_take(&p->lock);
    listener old = *l;
    if (!old.script)
        HASH_ADD_STR(p->listeners, name, l);
    l->script = s;
    l->consumer = c;
    l->idle = s->loaded;
    l->instances = 1;
    l->paused = paused;
    l->draining = false;
    l->may_have_work = true;
    s->loaded = NULL;
    scheduler_review(l);
    lock_drop(&p->lock);
    retire(r, old.script, old.consumer, old.idle);
    return true;
}

static listener *look_up(pool *p, const char *name, fault *f) {
    lock_take(&p->lock);
    listener *l = pool_find(p, name, f);
    lock_drop(&p->lock);
    return l;
}

static listener *look_up_identity(pool *p, const char *identity) {
    lock_take(&p->lock);
    listener *l = p->listeners;
    while (l && strcmp(l->script->identity, identity) != 0)
        l = l->hh.next;
    lock_drop(&p->lock);
    return l;
}

bool pool_deploy(pool *p, script *s, bool paused, fault *f) {
    runner r = {0};
    runner_open(&r, &p->services);
    open_data_source(p, s);
    listener *running = look_up(p, s->consumer.name, f);
    listener *l = running ? running : new_listener(p, s->consumer.name);
    listener *replaced = running ? running : look_up_identity(p, s->identity);
    // On PostgreSQL they have been applied already.
    size_t migration_count = s->server ? 0 : s->migrations.count;
    bool pending, deployed = transaction_migrations_pending(&r.transaction, s->migrations.items,
                                                            migration_count, &pending, f);
    if (deployed && replaced)
        set_draining(replaced, true);
    deployed = deployed &&
               (!pending || transaction_migrate(&r.transaction, s->migrations.items,
                                                migration_count, s->timeout_ms, f)) &&
               (s->waiting || instance_start(&r, s->loaded, f)) &&
               swap_in(&r, l, replaced, s, paused, f);
    if (!deployed) {
        if (replaced)
            set_draining(replaced, false);
        if (!running)
            free(l);
        retire(&r, s, NULL, s->loaded);
    }
    runner_close(&r);
    return deployed && (replaced == running || pool_undeploy(p, replaced->name, f));
}

bool pool_undeploy(pool *p, const char *name, fault *f) {
    listener *l = look_up(p, name, f);
    if (!l)
        return false;
    set_draining(l, true);
    stray_disown(&l->stray_owner);
    lock_take(&p->lock);
    HASH_DEL(p->listeners, l);
    lock_drop(&p->lock);
    runner r = {0};
    runner_open(&r, &p->services);
    retire(&r, l->script, l->consumer, l->idle);
    runner_close(&r);
    buffer_free(&l->last_error);
    free(l);
    return true;
}
