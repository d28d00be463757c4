// The backstop, for code that crashes the process or that no hook can stop. Each thread notes what
// it is running in a mapped file, which outlives the process; the next run reads who was to blame.
// There is one for the whole process.
#pragma once

#include "broker/broker.h"

#include <signal.h>

#define BACKSTOP_REASON_SIZE 160

typedef struct note note;

// One thread's place in the file. Only that thread uses it, unless it is stuck.
typedef struct {
    note *note;
    const char *listener, *activity; // of the running call, for the reason
    stack_t signal_stack, previous_signal_stack;
} witness;

// Returns whether the last run ended uncleanly. Without the file, the process exits where it would
// have restarted.
bool backstop_open(const char *path);
// From now on the process exits where it would have restarted.
void backstop_begin_shutdown(void);
// Records a clean end. Every witness has left.
void backstop_close(void);

void backstop_enter(witness *w);
void backstop_leave(witness *w);

typedef enum {
    RECORD_CLEAN,
    RECORD_ON_TRIAL,    // it was in flight at an unexplained death: commit, run it, end the trial
    RECORD_AWAIT_TRIAL, // the same, but another is on trial now
    RECORD_KILLER,      // it killed the host: charge an attempt, commit, and pardon it
    RECORD_CONDEMNED,   // dead-letter it, commit, and pardon it
} record;

// What earlier runs hold against the delivery. The last two kinds come with a reason.
record backstop_record(const delivery *d, char reason[BACKSTOP_REASON_SIZE]);
void backstop_pardon(const delivery *d);
void backstop_end_trial(void);
// Whether a script with this digest has brought down a run since the last clean end.
bool backstop_bans(uint64_t digest, char reason[BACKSTOP_REASON_SIZE]);

// These note what the thread is about to run. Set `listener` and `activity` first.
void backstop_note_delivery(witness *w, const delivery *d, bool trial);
// A digest of 0 blames nothing.
void backstop_note_script(witness *w, uint64_t digest);
void backstop_note_nothing(witness *w);
// Blames what the witness's thread is running, and restarts the host.
_Noreturn void backstop_give_up(witness *w, const char *reason);
