// The table through which SQL sends messages. broker/outbox.h empties it.
#pragma once

#define OUTBOX_TABLE "moonbean_outbox"

extern const char outbox_schema[];
