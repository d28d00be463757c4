// The crash file, for code that crashes the process. Each thread notes what
// it is running in a mapped file, which outlives the process; the next run reads who was to blame.
// There is one for the whole process.
#pragma once

#include "broker/broker.h"

#include <signal.h>

#define CRASH_REASON_SIZE 160

typedef struct crash_entry crash_entry;

// One thread's place in the file. Only that thread uses it, unless it is stuck.
typedef struct {
    crash_entry *entry;
    const char *listener, *activity; // of the running call, for the reason
    stack_t signal_stack, previous_signal_stack;
} crash_thread;

// Returns whether the last run ended uncleanly. Without the file, the process exits where it would
// have restarted.
bool crash_file_open(const char *path);
// From now on the process exits where it would have restarted.
void crash_file_begin_shutdown(void);
// Records a clean end. Every thread has been removed.
void crash_file_close(void);

void crash_file_add_thread(crash_thread *w);
void crash_file_remove_thread(crash_thread *w);

typedef enum {
    HISTORY_CLEAN,
    HISTORY_ON_TRIAL,    // it was in flight at an unexplained death: commit, run it, end the trial
    HISTORY_AWAIT_TRIAL, // the same, but another is on trial now
    HISTORY_KILLER,      // it killed the host: charge an attempt, commit, and pardon it
    HISTORY_CONDEMNED,   // dead-letter it, commit, and pardon it
} crash_history;

// What earlier runs hold against the delivery. The last two kinds come with a reason.
crash_history crash_file_history(const delivery *d, char reason[CRASH_REASON_SIZE]);
void crash_file_pardon(const delivery *d);
void crash_file_end_trial(void);
// Whether a script with this digest has brought down a run since the last clean end.
bool crash_file_bans(uint64_t digest, char reason[CRASH_REASON_SIZE]);

// These note what the thread is about to run. Set `listener` and `activity` first.
void crash_file_enter_delivery(crash_thread *w, const delivery *d, bool trial);
// A digest of 0 blames nothing.
void crash_file_enter_script(crash_thread *w, uint64_t digest);
void crash_file_enter_nothing(crash_thread *w);
// Blames what the thread is running, and restarts the host.
_Noreturn void crash_file_give_up(crash_thread *w, const char *reason);
