// Messages are stored end to end, beside a table that says where each one starts and vouches for
// its bytes. Damage to one message therefore costs no other.
//
//   an entry: | offset u32 | checksum u32 |      an empty slot's entry is zeros
//
// A checksum also covers the segment's id and the slot, so a message is sound in one place only.
#pragma once

#include "base/buffer.h"
#include "message/message.h"

typedef struct {
    int64_t id;
    bytes slots, messages;
} stored_segment;

// Slots are added in rising order.
void slot_table_add(buffer *table, int64_t segment, unsigned slot, size_t offset, bytes content);
// The slot's message, or NULL if it is damaged or missing. `s->messages` is aligned to 8 bytes.
message *slot_table_find(const stored_segment *s, unsigned slot);
// Whatever lies where the slot's message should.
bytes slot_table_remains(const stored_segment *s, unsigned slot);
