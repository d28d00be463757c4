// The outbox's tables, which other programs may make too.
#pragma once

#define OUTBOX_TABLE "moonbean_outbox"
// Rows that are too large even to be dead-lettered whole.
#define OUTBOX_OVERSIZE_TABLE "moonbean_outbox_oversize"

extern const char outbox_schema[];
