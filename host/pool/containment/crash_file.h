// The crash file, for code that crashes the process. Each thread notes what
// it is running in a mapped file, which outlives the process; the next run reads who was to blame.
// There is one for the whole process.
#pragma once

#include "broker/broker.h"

#define CRASH_REASON_SIZE 160

// One thread's place in the file. Only that thread uses it, unless it is stuck.
typedef struct crash_thread crash_thread;

// Returns whether the last run ended uncleanly. Without the file, the process exits where it would
// have restarted.
bool crash_file_open(const char *path);
// From now on the process exits where it would have restarted.
void crash_file_begin_shutdown(void);
// Records a clean end.
void crash_file_close(void);

// These act on the calling thread.
void crash_file_add_thread(void);
void crash_file_remove_thread(void);

typedef enum {
    HISTORY_CLEAN,
    HISTORY_ON_TRIAL,    // it was in flight at an unexplained death: commit, run it, end the trial
    HISTORY_AWAIT_TRIAL, // the same, but another is on trial now
    HISTORY_KILLER,      // it killed the host: charge an attempt, commit, and pardon it
    HISTORY_CONDEMNED,   // dead-letter it, commit, and pardon it
} crash_history;

// What earlier runs hold against the delivery. The last two kinds come with a reason.
crash_history crash_file_history(const delivery *d, char reason[CRASH_REASON_SIZE]);
// Whether they hold anything against a message of the batch. A batch is never blamed: its first
// message becomes a suspect, and then its messages must run one at a time.
bool crash_file_doubts_batch(const delivery *d);
void crash_file_pardon(const delivery *d);
void crash_file_end_trial(void);
// Whether a script with this digest has brought down a run since the last clean end.
bool crash_file_bans(uint64_t digest, char reason[CRASH_REASON_SIZE]);

// These note what the calling thread is about to run. The texts must last until the next of them.
crash_thread *crash_file_describe(const char *listener, const char *activity);
void crash_file_enter_delivery(const delivery *d, bool trial);
// A digest of 0 blames nothing.
void crash_file_enter_script(uint64_t digest);
void crash_file_enter_nothing(void);
// Gives up the thread's place in the file; a crash in it still restarts the host. Safe in a signal
// handler.
void crash_file_enter_abandoned(void);
// Blames what the thread is running, and restarts the host.
_Noreturn void crash_file_give_up(crash_thread *t, const char *reason);
