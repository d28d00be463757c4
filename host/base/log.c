#include "base/log.h"

#include "base/buffer.h"
#include "base/clock.h"
#include "base/lock.h"
#include "base/thread.h"
#include "base/utf8.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

// Warnings and errors may come in a burst of BURST, and then one every INTERVAL_NS.
#define BURST 500
#define INTERVAL_NS (20 * NS_PER_MS)
#define VALUE_MAX 16384
// With this much unwritten, those who may wait do. The rest of the room is for those who may not.
#define BACKLOG_WAIT_BYTES ((size_t)1 << 20)
#define BACKLOG_MAX_BYTES ((size_t)4 << 20)
// How long an exit waits for a reader that takes nothing.
#define EXIT_PATIENCE_NS (1000 * NS_PER_MS)

static _Atomic log_level lowest_level = LOG_LEVEL_INFO;
static atomic_bool as_json;

static ranked_lock lock = RANKED_LOCK(LOCK_LOG);
static pthread_cond_t backlog_shrank = PTHREAD_COND_INITIALIZER;
static int64_t paid_until_ns; // this and the rest are under the lock
static unsigned long dropped;
static buffer backlog;       // what the log's thread has yet to pick up
static size_t backlog_bytes; // that, and what it has in hand. The thread runs while there is any

void log_configure(log_level lowest, bool json) {
    lowest_level = lowest;
    as_json = json;
}

bool log_enabled(log_level level) {
    return level >= lowest_level;
}

// The code of a character that could break a line or drive a terminal, or -1.
static int control_code(const unsigned char *p, size_t length) {
    if (length == 1 && (p[0] < 0x20 || p[0] == 0x7F))
        return p[0];
    if (length == 2 && p[0] == 0xC2 && p[1] < 0xA0)
        return p[1];
    if (length == 3 && p[0] == 0xE2 && p[1] == 0x80 && (p[2] & 0xFE) == 0xA8)
        return 0x2028 + (p[2] & 1);
    return -1;
}

static void append_escaped(buffer *line, bytes whole, bool quoted) {
    bytes text = utf8_cut(whole, VALUE_MAX);
    bool cut = text.len < whole.len;
    if (quoted)
        buffer_put(line, '"');
    while (text.len) {
        const unsigned char *p = (const unsigned char *)text.ptr;
        size_t length = utf8_length(text);
        int code = control_code(p, length);
        if (length == 0)
            buffer_printf(line, as_json ? "\\\\x%02x" : "\\x%02x", *p);
        else if (code == '\n' || code == '\t')
            buffer_append(line, code == '\n' ? BYTES("\\n") : BYTES("\\t"));
        else if (code >= 0)
            buffer_printf(line, "\\u%04x", code);
        else if (quoted && (*p == '"' || *p == '\\'))
            buffer_printf(line, "\\%c", *p);
        else
            buffer_append(line, (bytes){text.ptr, length});
        text = bytes_after(text, length ? length : 1);
    }
    if (cut)
        buffer_append(line, BYTES("..."));
    if (quoted)
        buffer_put(line, '"');
}

static void append_word(buffer *line, bytes text) {
    bool quoted = as_json || text.len == 0;
    for (size_t i = 0; i < text.len && !quoted; i++)
        quoted = (unsigned char)text.ptr[i] <= ' ' || strchr("\"=\\", text.ptr[i]);
    append_escaped(line, text, quoted);
}

static void append_event(buffer *line, log_level level, bytes text, const log_field *fields,
                         size_t field_count) {
    static const char *const names[2][4] = {{"DEBUG", "INFO", "WARN", "ERROR"},
                                            {"debug", "info", "warn", "error"}};
    bool json = as_json;
    int64_t now_ms = clock_wall_ms();
    time_t seconds = now_ms / 1000;
    struct tm parts;
    char stamp[32];
    strftime(stamp, sizeof stamp, "%FT%T", gmtime_r(&seconds, &parts));
    buffer_printf(line,
                  json ? "{\"time\":\"%s.%03dZ\",\"level\":\"%s\",\"text\":" : "%s.%03dZ %-5s ",
                  stamp, (int)(now_ms % 1000), names[json][level]);
    append_escaped(line, text, json);
    for (size_t i = 0; i < field_count; i++) {
        if (!fields[i].value.ptr)
            continue;
        buffer_put(line, json ? ',' : ' ');
        append_word(line, fields[i].name);
        buffer_put(line, json ? ':' : '=');
        if (json && fields[i].literal)
            buffer_append(line, fields[i].value);
        else
            append_word(line, fields[i].value);
    }
    buffer_append(line, json ? BYTES("}\n") : BYTES("\n"));
}

static bool within_rate(void) {
    int64_t now_ns = clock_monotonic_ns();
    if (paid_until_ns - now_ns >= BURST * INTERVAL_NS)
        return false;
    paid_until_ns = (paid_until_ns > now_ns ? paid_until_ns : now_ns) + INTERVAL_NS;
    return true;
}

// Writes one piece, of a size that a ready pipe takes without blocking. Returns how much is dealt
// with, which includes what can never be written.
static size_t write_piece(bytes text, int timeout_ms) {
    if (poll(&(struct pollfd){STDERR_FILENO, POLLOUT, 0}, 1, timeout_ms) <= 0)
        return 0;
    ssize_t written = write(STDERR_FILENO, text.ptr, text.len < PIPE_BUF ? text.len : PIPE_BUF);
    if (written < 0)
        return errno == EAGAIN || errno == EINTR ? 0 : text.len;
    return (size_t)written;
}

static void *write_backlog(void *unused) {
    buffer taken = {0};
    bytes rest = NO_BYTES;
    lock_take(&lock);
    while (backlog_bytes) {
        if (!rest.len) {
            buffer_free(&taken);
            taken = backlog;
            backlog = (buffer){0};
            rest = buffer_bytes(&taken);
        }
        lock_drop(&lock);
        size_t done = write_piece(rest, -1);
        rest = bytes_after(rest, done);
        lock_take(&lock);
        backlog_bytes -= done;
        pthread_cond_broadcast(&backlog_shrank);
    }
    lock_drop(&lock);
    buffer_free(&taken);
    return unused;
}

__attribute__((destructor)) static void await_backlog(void) {
    lock_take(&lock);
    for (size_t before = SIZE_MAX; backlog_bytes && backlog_bytes < before;) {
        before = backlog_bytes;
        int64_t deadline_ns = clock_monotonic_ns() + EXIT_PATIENCE_NS;
        while (backlog_bytes >= before && clock_monotonic_ns() < deadline_ns)
            lock_wait_until(&backlog_shrank, &lock, deadline_ns);
    }
    lock_drop(&lock);
}

// While the reader keeps up, a line is written before its call returns, and so survives a crash.
static void put(bytes text) {
    for (size_t done = 1; text.len && done && !backlog_bytes; text = bytes_after(text, done))
        done = write_piece(text, 0);
    if (!text.len)
        return;
    if (backlog_bytes || thread_start(THREAD_LOG, write_backlog, NULL, NULL, &(fault){0})) {
        buffer_append(&backlog, text);
        backlog_bytes += text.len;
    } else {
        dropped++;
    }
}

static void write_event(log_level level, bytes text, const log_field *fields, size_t field_count,
                        bool may_wait) {
    lock_take(&lock);
    while (may_wait && backlog_bytes > BACKLOG_WAIT_BYTES)
        lock_wait(&backlog_shrank, &lock);
    if ((!may_wait && backlog_bytes > BACKLOG_MAX_BYTES) ||
        (level >= LOG_LEVEL_WARN && !within_rate())) {
        dropped++;
        lock_drop(&lock);
        return;
    }
    buffer line = {0};
    if (dropped) {
        char notice[80];
        snprintf(notice, sizeof notice, "%lu warnings and errors were left out of the log",
                 dropped);
        append_event(&line, LOG_LEVEL_WARN, bytes_of(notice), NULL, 0);
        dropped = 0;
    }
    append_event(&line, level, text, fields, field_count);
    put(buffer_bytes(&line));
    lock_drop(&lock);
    buffer_free(&line);
}

void log_write(log_level level, bytes text, const log_field *fields, size_t field_count) {
    if (log_enabled(level))
        write_event(level, text, fields, field_count, true);
}

void log_printf(log_level level, const char *format, ...) {
    if (!log_enabled(level))
        return;
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    write_event(level, bytes_of(text), NULL, 0, false);
}
