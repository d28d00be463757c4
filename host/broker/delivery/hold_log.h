// Makes holds last through a restart. Those that begin between two commits share a row, which is
// deleted some time after the last of them has ended.
#pragma once

#include "broker/parts.h"

typedef enum { LOGGED_BACK_OFF = 'b', LOGGED_BREAKER = 'c', LOGGED_BEAT = 'r' } logged_kind;

typedef struct {
    int64_t key, until_ms;
} logged_hold;

typedef void hold_visitor(void *user, int64_t gate, logged_kind kind, logged_hold hold);

struct hold_log *hold_log_open(store *s);
// Accepts NULL.
void hold_log_close(struct hold_log *log);
// As the broker opens. Some of the holds may have ended.
bool hold_log_read(broker *b, hold_visitor *visit, void *user, fault *f);

void hold_log_add(broker *b, int64_t gate, logged_kind kind, logged_hold hold);
// Forgets the gate's holds of this kind so far.
void hold_log_erase(broker *b, int64_t gate, logged_kind kind);

// The steps of a commit. The second needs the writer, and not the lock. What a commit that fails
// has planned is left for the next.
void hold_log_plan(broker *b);
bool hold_log_write(broker *b, fault *f);
void hold_log_committed(broker *b);
