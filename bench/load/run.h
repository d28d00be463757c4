// One run of the load generator: what it was asked to do, and what it reports.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// Each is set by a NAME=VALUE argument.
typedef struct {
    int64_t port;         // on 127.0.0.1
    int64_t target;       // the port that a proxy passes connections to
    int64_t first, count; // the orders' ids
    int64_t window;       // the most unconfirmed messages, over all connections
    int64_t batch;        // messages in one request, MULTI or transaction
    int64_t connections;  // producers
    int64_t bytes;        // a body's length
    int64_t depth;        // levels of nesting inside each order
    int64_t groups, keys; // JMSXGroupID and the `key` property take this many values
    int64_t priorities;   // and the priority this many
    int64_t dedup;        // nonzero gives each message a random UUID as its dedup id
    int64_t due_ms;       // every message is delayed until this long after the start
    const char *destination;
    const char *region; // a property
    const char *header; // one more, as "name:value"
    const char *ca;     // connect with TLS, trusting this file
    const char *path;   // a database's file or URL, or a file to write
    const char *phase;  // of a peer: "both", "store" or "drain"
    const char *acks;   // of the JetStream consumer: "last" of a batch, or "each"
} run_options;

extern run_options options;

void run_parse(char **arguments);
_Noreturn void run_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
#define CHECK(condition, ...) ((condition) ? (void)0 : run_fail(__VA_ARGS__))

void run_start(void);
int64_t run_elapsed_ms(void);
void run_finish(void);

// With a window of one, the times from each send to its confirm and to its row's commit.
typedef enum { UNTIL_CONFIRMED, UNTIL_COMMITTED, UNTIL_COUNT } milestone;
void run_sample(milestone until, int64_t duration_ns);

// Prints one JSON object. Its times are on the monotonic clock, which the runner shares.
void run_report(void);
