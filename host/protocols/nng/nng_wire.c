#include "protocols/nng/nng_wire.h"

#include <endian.h>

#define IPC_PACKET '\1'

wire_status wire_read_greeting(bytes *input, bytes expected) {
    if (!bytes_start_with(*input, expected))
        return bytes_start_with(expected, *input) ? WIRE_PARTIAL : WIRE_BAD;
    *input = bytes_after(*input, expected.len);
    return WIRE_READY;
}

wire_status wire_read_head(bytes input, bool ipc, wire_head *out) {
    uint64_t length;
    size_t start = ipc + sizeof length;
    if (input.len < start)
        return WIRE_PARTIAL;
    if (ipc && input.ptr[0] != IPC_PACKET)
        return WIRE_BAD;
    memcpy(&length, input.ptr + ipc, sizeof length);
    length = be64toh(length);
    for (size_t hops = WIRE_HOP_BYTES; hops <= length && hops <= WIRE_ROUTE_BYTES;
         hops += WIRE_HOP_BYTES) {
        if (input.len < start + hops)
            return WIRE_PARTIAL;
        if (input.ptr[start + hops - WIRE_HOP_BYTES] & 0x80) {
            *out = (wire_head){start + hops, {input.ptr + start, hops}, length - hops};
            return WIRE_READY;
        }
    }
    return WIRE_BAD;
}

void wire_write_head(buffer *out, bool ipc, bytes route, uint64_t text_len) {
    uint64_t length = htobe64(route.len + text_len);
    if (ipc)
        buffer_put(out, IPC_PACKET);
    buffer_append(out, (bytes){(const char *)&length, sizeof length});
    buffer_append(out, route);
}
