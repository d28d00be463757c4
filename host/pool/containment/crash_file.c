#include "pool/containment/crash_file.h"

#include "base/lock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/restart.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sysexits.h>
#include <unistd.h>

#define ENTRY_COUNT 1023
// A mark on a message that never comes back is dropped after this many starts.
#define MARK_LIFE_STARTS 16
#define FILTER_SIZE 4096
#define SIGNAL_STACK_BYTES (64 << 10)

typedef enum {
    ENTRY_FREE,
    // A live thread's entry says what it is running.
    ENTRY_IDLE,
    ENTRY_MESSAGE,
    ENTRY_TRIAL,
    ENTRY_SCRIPT,
    // A mark is what a dead thread's entry has become.
    MARK_SUSPECT,
    MARK_KILLER,
    MARK_CONDEMNED,
    MARK_SCRIPT,
} note_state;

typedef struct {
    uint64_t high, low;
    int64_t queue;
} subject;

typedef struct {
    _Atomic uint32_t state;
    uint32_t starts; // that a mark has outlived
    subject subject;
    char listener[64], reason[CRASH_REASON_SIZE];
} crash_entry;

struct crash_thread {
    crash_entry *entry;              // NULL unless the thread has been added
    const char *listener, *activity; // of the running call, for the reason
    bool in_batch;
    stack_t signal_stack, previous_signal_stack;
};

// Unlikely numbers, so that a file of anything else reads as a clean end.
enum { RUN_LIVE = 0x4d425231, RUN_BLAMED = 0x4d425232 };

typedef struct {
    _Atomic uint32_t run;
    uint32_t used;     // entries past this many are free
    char padding[248]; // no two threads write to one cache line
    crash_entry entries[ENTRY_COUNT];
} mapped_file;

static const int crash_signals[] = {SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGILL};
static struct sigaction previous_actions[COUNT_OF(crash_signals)];

static ranked_lock lock = RANKED_LOCK(LOCK_LEAF); // for marks, free entries and `on_trial`
static mapped_file *file;
static bool on_trial;
static bool marked[FILTER_SIZE], any_marked; // by subject.low; fixed once the file is open
static atomic_bool may_restart;
static _Thread_local crash_thread this_thread;
static _Thread_local crash_entry unrecorded; // serves when the file is missing or full

static void append_text(char *text, size_t size, const char *more) {
    size_t length = strlen(text), added = strnlen(more, size - 1 - length);
    *(char *)mempcpy(text + length, more, added) = '\0';
}

// Safe in a signal handler. The next run does the logging, since the log's lock may be held.
static _Noreturn void blame(crash_thread *t, note_state mark, const char *const *reason) {
    crash_entry *n = t->entry;
    n->listener[0] = n->reason[0] = '\0';
    append_text(n->listener, sizeof n->listener, t->listener);
    for (; *reason; reason++)
        append_text(n->reason, sizeof n->reason, *reason);
    n->starts = 0;
    n->state = n->state == ENTRY_SCRIPT ? MARK_SCRIPT : t->in_batch ? MARK_SUSPECT : mark;
    if (file)
        file->run = RUN_BLAMED;
    if (may_restart)
        restart_now();
    char line[1024] = "moonbean: ";
    const char *parts[] = {t->listener, ": ", n->reason, "\n"};
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        append_text(line, sizeof line, parts[i]);
    (void)!write(STDERR_FILENO, line, strlen(line));
    _exit(EX_SOFTWARE);
}

void crash_file_give_up(crash_thread *t, const char *reason) {
    blame(t, MARK_CONDEMNED, (const char *[]){reason, NULL});
}

static void on_crash(int number, siginfo_t *info, void *context) {
    (void)context;
    crash_thread *t = &this_thread;
    bool from_outside = info->si_code <= 0 && info->si_pid != getpid();
    if (t->entry && t->entry->state != ENTRY_IDLE && !from_outside)
        blame(t, MARK_KILLER,
              (const char *[]){t->activity, " crashed the host with SIG", sigabbrev_np(number),
                               NULL});
    // No listener did it, so it takes its usual course. A fault happens again on return.
    for (size_t i = 0; i < COUNT_OF(crash_signals); i++)
        sigaction(crash_signals[i], &previous_actions[i], NULL);
    if (info->si_code <= 0)
        raise(number);
}

static void catch_crashes(void) {
    struct sigaction action = {.sa_sigaction = on_crash, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    for (size_t i = 0; i < COUNT_OF(crash_signals); i++)
        sigaction(crash_signals[i], &action, &previous_actions[i]);
}

static mapped_file *map_file(const char *path) {
    int descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    // Writing to a hole on a full disk would raise SIGBUS.
    int error = descriptor < 0 ? errno : posix_fallocate(descriptor, 0, sizeof(mapped_file));
    void *mapped = MAP_FAILED;
    if (!error)
        mapped = mmap(NULL, sizeof(mapped_file), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (mapped == MAP_FAILED)
        log_warn("cannot use %s (%s): a handler that crashes or hangs will end the host", path,
                 strerror(error ? error : errno));
    if (descriptor >= 0)
        close(descriptor);
    return mapped == MAP_FAILED ? NULL : mapped;
}

static bool marks_message(const crash_entry *n) {
    return n->state >= MARK_SUSPECT && n->state <= MARK_CONDEMNED;
}

// Turns what the last run left into a mark, or frees it.
static void judge(crash_entry *n, bool explained) {
    n->listener[sizeof n->listener - 1] = n->reason[sizeof n->reason - 1] = '\0';
    if (n->state == ENTRY_TRIAL && !explained) {
        n->state = MARK_KILLER;
        n->starts = 1;
        strcpy(n->reason, "the host died twice while this message was being handled");
    } else if (n->state == ENTRY_TRIAL || (n->state == ENTRY_MESSAGE && !explained)) {
        n->state = MARK_SUSPECT;
        n->starts = 1;
    } else if (n->state < MARK_SUSPECT || n->state > MARK_SCRIPT) {
        n->state = ENTRY_FREE;
        return;
    }
    if (n->starts++ == 0)
        log_error("the host was brought down by listener %s: %s", n->listener, n->reason);
    if (marks_message(n) ? n->starts > MARK_LIFE_STARTS : n->subject.low == 0)
        n->state = ENTRY_FREE;
    if (marks_message(n))
        any_marked = marked[n->subject.low % FILTER_SIZE] = true;
}

bool crash_file_open(const char *path) {
    file = map_file(path);
    if (!file)
        return false;
    uint32_t last_run = file->run;
    if (file->used > ENTRY_COUNT)
        file->used = 0;
    for (uint32_t i = 0; i < file->used; i++)
        judge(&file->entries[i], last_run != RUN_LIVE);
    file->run = RUN_LIVE;
    may_restart = true;
    return last_run == RUN_LIVE || last_run == RUN_BLAMED;
}

void crash_file_begin_shutdown(void) {
    may_restart = false;
}

void crash_file_close(void) {
    if (!file)
        return;
    for (uint32_t i = 0; i < file->used; i++)
        if (!marks_message(&file->entries[i]))
            file->entries[i].state = ENTRY_FREE;
    file->run = 0;
    munmap(file, sizeof *file);
    file = NULL;
    any_marked = false;
}

static crash_entry *claim_entry(void) {
    for (uint32_t i = 0; file && i < file->used; i++)
        if (file->entries[i].state == ENTRY_FREE)
            return &file->entries[i];
    return file && file->used < ENTRY_COUNT ? &file->entries[file->used++] : &unrecorded;
}

void crash_file_add_thread(void) {
    crash_thread *t = &this_thread;
    static pthread_once_t caught = PTHREAD_ONCE_INIT;
    pthread_once(&caught, catch_crashes);
    // The network thread blocks every signal, and so would a worker that it has started.
    sigset_t signals;
    sigemptyset(&signals);
    for (size_t i = 0; i < COUNT_OF(crash_signals); i++)
        sigaddset(&signals, crash_signals[i]);
    pthread_sigmask(SIG_UNBLOCK, &signals, NULL);
    lock_take(&lock);
    t->entry = claim_entry();
    t->entry->state = ENTRY_IDLE;
    lock_drop(&lock);
    t->signal_stack = (stack_t){memory_alloc(SIGNAL_STACK_BYTES), 0, SIGNAL_STACK_BYTES};
    sigaltstack(&t->signal_stack, &t->previous_signal_stack);
}

void crash_file_remove_thread(void) {
    crash_thread *t = &this_thread;
    sigaltstack(&t->previous_signal_stack, NULL);
    free(t->signal_stack.ss_sp);
    t->entry->state = ENTRY_FREE;
    t->entry = NULL;
}

static subject subject_of(const delivery *d) {
    return (subject){d->message->id.process, d->message->id.serial, d->queue};
}

static crash_entry *find_mark(subject wanted) {
    for (uint32_t i = 0; i < file->used; i++) {
        crash_entry *n = &file->entries[i];
        if (marks_message(n) && memcmp(&n->subject, &wanted, sizeof wanted) == 0)
            return n;
    }
    return NULL;
}

crash_history crash_file_history(const delivery *d, char reason[CRASH_REASON_SIZE]) {
    if (!any_marked)
        return HISTORY_CLEAN;
    subject wanted = subject_of(d);
    if (!marked[wanted.low % FILTER_SIZE])
        return HISTORY_CLEAN;
    lock_take(&lock);
    crash_entry *mark = find_mark(wanted);
    crash_history found = HISTORY_CLEAN;
    if (mark && mark->state != MARK_SUSPECT) {
        // A restart forgets the attempts of a message on loan, which would never use them up.
        bool counts = mark->state == MARK_KILLER && !message_has(d->message, FIELD_SOURCE);
        found = counts ? HISTORY_KILLER : HISTORY_CONDEMNED;
        memcpy(reason, mark->reason, sizeof mark->reason);
    } else if (mark && on_trial) {
        found = HISTORY_AWAIT_TRIAL;
    } else if (mark) {
        found = HISTORY_ON_TRIAL;
        on_trial = true;
        mark->state = ENTRY_FREE;
    }
    lock_drop(&lock);
    return found;
}

bool crash_file_doubts_batch(const delivery *d) {
    if (!any_marked || !d->companion)
        return false;
    lock_take(&lock);
    while (d && !(marked[subject_of(d).low % FILTER_SIZE] && find_mark(subject_of(d))))
        d = d->companion;
    lock_drop(&lock);
    return d;
}

void crash_file_pardon(const delivery *d) {
    lock_take(&lock);
    crash_entry *mark = find_mark(subject_of(d));
    if (mark)
        mark->state = ENTRY_FREE;
    lock_drop(&lock);
}

void crash_file_end_trial(void) {
    lock_take(&lock);
    on_trial = false;
    lock_drop(&lock);
}

bool crash_file_bans(uint64_t digest, char reason[CRASH_REASON_SIZE]) {
    lock_take(&lock);
    bool banned = false;
    for (uint32_t i = 0; file && i < file->used && !banned; i++) {
        const crash_entry *n = &file->entries[i];
        banned = n->state == MARK_SCRIPT && n->subject.low == digest;
        if (banned)
            memcpy(reason, n->reason, sizeof n->reason);
    }
    lock_drop(&lock);
    return banned;
}

crash_thread *crash_file_describe(const char *listener, const char *activity) {
    this_thread.listener = listener;
    this_thread.activity = activity;
    return &this_thread;
}

void crash_file_enter_delivery(const delivery *d, bool trial) {
    crash_entry *e = this_thread.entry;
    e->subject = subject_of(d);
    this_thread.in_batch = d->companion;
    atomic_store_explicit(&e->state, trial ? ENTRY_TRIAL : ENTRY_MESSAGE, memory_order_release);
}

void crash_file_enter_script(uint64_t digest) {
    this_thread.entry->subject = (subject){.low = digest};
    this_thread.entry->state = ENTRY_SCRIPT;
}

void crash_file_enter_nothing(void) {
    atomic_store_explicit(&this_thread.entry->state, ENTRY_IDLE, memory_order_release);
}

void crash_file_enter_abandoned(void) {
    this_thread.entry->state = ENTRY_FREE;
    this_thread.entry = &unrecorded;
    crash_file_describe("unknown", "an abandoned call");
    crash_file_enter_script(0);
}
