// NNG's REQ/REP protocol on a byte stream. Each side first sends a greeting. Then a packet is
//
//   [0x01, on IPC alone] [length: 8 bytes] [route: 4 bytes a hop] [text]
//
// Numbers are big-endian, and the length counts the route and the text. The last hop, the only one
// with its top bit set, is the request's id. A reply repeats the request's route.
#pragma once

#include "base/buffer.h"

#include <stdint.h>

#define WIRE_REQ_GREETING BYTES("\0SP\0\0\x30\0\0")
#define WIRE_REP_GREETING BYTES("\0SP\0\0\x31\0\0")
#define WIRE_HOP_BYTES 4
// NNG's devices pass a request on at most 15 times.
#define WIRE_ROUTE_BYTES (16 * WIRE_HOP_BYTES)

typedef struct {
    size_t size; // of all that comes before the text
    bytes route;
    uint64_t text_len;
} wire_head;

typedef enum { WIRE_READY, WIRE_PARTIAL, WIRE_BAD } wire_status;

// Takes the greeting off the front of `input`, once all of it is there.
wire_status wire_read_greeting(bytes *input, bytes expected);
wire_status wire_read_head(bytes input, bool ipc, wire_head *out);
void wire_write_head(buffer *out, bool ipc, bytes route, uint64_t text_len);
