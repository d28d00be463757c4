// The log: one line per event on standard error, as text or JSON, whatever bytes the event holds.
// Any thread may write to it. What a slow reader has yet to take is kept, within a bound.
#pragma once

#include "base/bytes.h"

typedef enum { LOG_LEVEL_DEBUG, LOG_LEVEL_INFO, LOG_LEVEL_WARN, LOG_LEVEL_ERROR } log_level;

typedef struct {
    bytes name, value; // a field whose value is absent is left out
    bool literal;      // the value is already JSON (a number, a boolean), so it needs no quotes
} log_field;

void log_configure(log_level lowest, bool json);
bool log_enabled(log_level level);
// Warnings and errors past a rate are dropped, and the log says how many were. This waits
// while the reader is far behind, so it is not for the network thread, nor for use under a lock.
void log_write(log_level level, bytes text, const log_field *fields, size_t field_count);
// This never waits for the reader. Past the bound its line is dropped, and counted likewise.
void log_printf(log_level level, const char *format, ...) __attribute__((format(printf, 2, 3)));

#define log_debug(...) log_printf(LOG_LEVEL_DEBUG, __VA_ARGS__)
#define log_info(...) log_printf(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_warn(...) log_printf(LOG_LEVEL_WARN, __VA_ARGS__)
#define log_error(...) log_printf(LOG_LEVEL_ERROR, __VA_ARGS__)
