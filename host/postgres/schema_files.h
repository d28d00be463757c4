// The files below schema/, which the build puts inside the executable.
#pragma once

typedef struct {
    int version;
    const char *sql;
} pg_schema_file;

// In the order of their paths. The last entry is empty.
extern const pg_schema_file pg_schema_files[];
