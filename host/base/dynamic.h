// Shared libraries that are loaded on first use, so that a host that never needs one never pays
// for it. List the functions once, and call them through the table with their own types:
//
//   #define ZLIB_FUNCTIONS(X) X(deflate) X(inflate)
//   DYNAMIC_LIBRARY(zlib, "libz.so.1", ZLIB_FUNCTIONS);
//   ...
//   if (dynamic_load(&zlib_library, f))
//       zlib.deflate(...);
#pragma once

#include "base/fault.h"

typedef struct {
    const char *file;
    const char *const *names; // ends with NULL
    void *table;              // a function pointer for each name
    bool loaded;
} dynamic_library;

// NOLINTNEXTLINE(bugprone-macro-parentheses): the second use is a declarator
#define DYNAMIC_POINTER(function) __typeof__(function) *function;
#define DYNAMIC_NAME(function) #function,
#define DYNAMIC_LIBRARY(name, file, FUNCTIONS)                                                     \
    static struct { FUNCTIONS(DYNAMIC_POINTER) }(name);                                            \
    static const char *const name##_names[] = {FUNCTIONS(DYNAMIC_NAME) 0};                         \
    static dynamic_library name##_library = {file, name##_names, &(name), false}

// Fills in the table, unless that is already done. Any thread may call it. Nothing is unloaded.
bool dynamic_load(dynamic_library *library, fault *f);
