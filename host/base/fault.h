// Why an operation failed, in storage that the caller owns.
#pragma once

#include "base/bytes.h"

typedef enum {
    FAULT_NONE,        // a zeroed fault. It says nothing about whether an operation succeeded
    FAULT_INVALID,     // the input is malformed
    FAULT_TOO_LARGE,   // the input is past a limit
    FAULT_DENIED,      // the caller may not do this
    FAULT_NOT_FOUND,   // no such destination, subscription or listener
    FAULT_CONFLICT,    // somebody else is using it
    FAULT_FULL,        // a destination is at its maxDepth
    FAULT_OVER_QUOTA,  // a sender's messages take up all the room that it is allowed
    FAULT_NO_SPACE,    // the disk is full, or below the reserve
    FAULT_UNAVAILABLE, // worth trying again later
    FAULT_DAMAGED,     // what was read from the database is not what was written
    FAULT_SYSTEM,      // the operating system or a library failed
} fault_code;

typedef struct {
    fault_code code;
    char text[512];
} fault;

// Fills in the fault and returns false, so that a failing function can return this call.
bool fault_set(fault *f, fault_code code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
// "invalid", "too_large", ...: the code as Lua and the HTTP API spell it.
const char *fault_name(fault_code code);
// The failure that has this name, which may be absent.
fault_code fault_named(bytes name, fault_code otherwise);
