// The orders that every system is sent. bench/trial.lua checks rows against the same formulas.
#pragma once

#include "base/buffer.h"

#include <stdint.h>

// Each order has two properties: the region in the options, and this tier.
#define ORDER_TIER "gold"

void append_number(buffer *out, int64_t number);
// Appends exactly `options.bytes` bytes: an order as JSON, or its start if it does not fit.
void order_body(buffer *out, int64_t id);
// Appends the order as a SEND frame.
void order_frame(buffer *out, int64_t id, bool receipt);
int64_t order_id(bytes body);
