#include "peer.h"

#include "base/clock.h"
#include "run.h"
#include "table.h"

#include <pthread.h>
#include <semaphore.h>

static sem_t acknowledged;
static int64_t committed_ns; // handed over by the semaphore

static void *consume(void *argument) {
    const peer *p = argument;
    for (int64_t left = options.count; left > 0;) {
        left -= p->fetch();
        table_commit();
        committed_ns = clock_monotonic_ns();
        run_finish();
        if (p->acknowledge)
            p->acknowledge();
        sem_post(&acknowledged);
    }
    return NULL;
}

// Each order waits for the acknowledgement of the one before, so as not to queue behind it.
static void produce_singly(const peer *p) {
    for (int64_t i = 0; i < options.count; i++) {
        int64_t sent_ns = clock_monotonic_ns();
        p->produce(options.first + i, 1);
        run_sample(UNTIL_CONFIRMED, clock_monotonic_ns() - sent_ns);
        sem_wait(&acknowledged);
        run_sample(UNTIL_COMMITTED, committed_ns - sent_ns);
    }
}

void peer_run(const peer *p) {
    if (strcmp(options.phase, "store") == 0) {
        run_start();
        p->produce(options.first, options.count);
        run_finish();
        return;
    }
    table_open();
    sem_init(&acknowledged, 0, 0);
    run_start();
    pthread_t consumer;
    CHECK(pthread_create(&consumer, NULL, consume, (void *)p) == 0, "cannot start a thread");
    if (options.window == 1)
        produce_singly(p);
    else if (strcmp(options.phase, "drain") != 0)
        p->produce(options.first, options.count);
    pthread_join(consumer, NULL);
}
