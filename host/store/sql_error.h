// Why a listener's SQL failed.
#pragma once

typedef struct {
    int code; // SQLite's extended result code; SQLITE_AUTH for what the fence forbids
    char text[512];
} sql_error;

// Fills in the error and returns its code.
int sql_error_set(sql_error *error, int code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
