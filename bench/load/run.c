#include "run.h"

#include "base/clock.h"
#include "base/memory.h"

#include <stdarg.h>
#include <stdio.h>

run_options options = {
    .first = 1,
    .window = 1000,
    .batch = 1,
    .connections = 1,
    .bytes = 256,
    .destination = "/queue/orders",
    .region = "EU",
    .phase = "both",
    .acks = "last",
};

#define NUMBER(name) #name "=", &options.name, NULL
#define TEXT(name) #name "=", NULL, &options.name

static const struct {
    const char *prefix;
    int64_t *number;
    const char **text;
} known[] = {
    {NUMBER(port)},  {NUMBER(target)},      {NUMBER(first)}, {NUMBER(count)},  {NUMBER(window)},
    {NUMBER(batch)}, {NUMBER(connections)}, {NUMBER(bytes)}, {NUMBER(depth)},  {NUMBER(groups)},
    {NUMBER(keys)},  {NUMBER(priorities)},  {NUMBER(dedup)}, {NUMBER(due_ms)}, {TEXT(destination)},
    {TEXT(region)},  {TEXT(header)},        {TEXT(ca)},      {TEXT(path)},     {TEXT(phase)},
    {TEXT(acks)},
};

static int64_t started_ns, finished_ns;
static ARRAY(int64_t) samples[UNTIL_COUNT];

void run_parse(char **arguments) {
    for (; *arguments; arguments++) {
        size_t i = 0;
        while (!bytes_start_with(bytes_of(*arguments), bytes_of(known[i].prefix)))
            CHECK(++i < COUNT_OF(known), "unknown option %s", *arguments);
        const char *value = *arguments + strlen(known[i].prefix);
        if (known[i].text) {
            *known[i].text = value;
            continue;
        }
        char *end;
        *known[i].number = strtoll(value, &end, 10);
        CHECK(*value && !*end && *known[i].number >= 0, "%s needs a whole number", *arguments);
    }
    CHECK(options.batch && options.connections, "batch and connections must be positive");
    CHECK(options.window >= options.batch * options.connections,
          "the window must hold a batch for each connection");
}

void run_fail(const char *format, ...) {
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "load: %s\n", text);
    _Exit(1);
}

void run_start(void) {
    started_ns = clock_monotonic_ns();
}

int64_t run_elapsed_ms(void) {
    return (clock_monotonic_ns() - started_ns) / NS_PER_MS;
}

void run_finish(void) {
    finished_ns = clock_monotonic_ns();
}

void run_sample(milestone until, int64_t duration_ns) {
    ARRAY_PUSH(samples[until], duration_ns);
}

static int ascending(const void *a, const void *b) {
    int64_t left = *(const int64_t *)a, right = *(const int64_t *)b;
    return (left > right) - (left < right);
}

void run_report(void) {
    static const char *const names[] = {"confirmed", "committed"};
    printf("{\"started\":%.6f,\"finished\":%.6f", started_ns / 1e9, finished_ns / 1e9);
    for (int until = 0; until < UNTIL_COUNT; until++) {
        int64_t *sorted = samples[until].items;
        size_t count = samples[until].count;
        if (!count)
            continue;
        qsort(sorted, count, sizeof *sorted, ascending);
        size_t p50 = count / 2, p99 = count * 99 / 100;
        printf(",\"%s50\":%.4f,\"%s99\":%.4f", names[until], sorted[p50] / 1e6, names[until],
               sorted[p99] / 1e6);
    }
    puts("}");
    fflush(stdout);
}
