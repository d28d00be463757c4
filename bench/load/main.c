// The benchmark's load generator and peers: load MODE [NAME=VALUE]...
#include "base/memory.h"
#include "modes.h"
#include "run.h"

static const struct {
    const char *name;
    void (*run)(void);
} modes[] = {
    {"stomp", stomp_produce},   {"latency", stomp_latency},     {"probe", stomp_probe},
    {"consume", stomp_consume}, {"idle", stomp_idle},           {"http", http_produce},
    {"nng", nng_produce},       {"outbox", outbox_produce},     {"lines", lines_write},
    {"redis", redis_group},     {"redis-offset", redis_offset}, {"nats", jetstream},
    {"sqlite", bare_sqlite},    {"postgres", postgres_consume}, {"delay", delay_proxy},
};

int main(int argc, char **argv) {
    CHECK(argc > 1, "usage: load MODE [NAME=VALUE]...");
    size_t i = 0;
    while (strcmp(argv[1], modes[i].name) != 0)
        CHECK(++i < COUNT_OF(modes), "unknown mode %s", argv[1]);
    run_parse(argv + 2);
    modes[i].run();
    run_report();
    return 0;
}
