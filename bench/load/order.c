#include "order.h"

#include "run.h"

#include <stdlib.h>

void append_number(buffer *out, int64_t number) {
    char digits[20], *start = digits + sizeof digits;
    do
        *--start = (char)('0' + number % 10);
    while (number /= 10);
    buffer_append(out, (bytes){start, (size_t)(digits + sizeof digits - start)});
}

static void append_numbered(buffer *out, bytes label, int64_t number) {
    buffer_append(out, label);
    append_number(out, number);
}

void order_body(buffer *out, int64_t id) {
    size_t end = out->len + (size_t)options.bytes;
    append_numbered(out, BYTES("{\"id\":"), id);
    append_numbered(out, BYTES(",\"customer\":\"customer-"), id % 9973);
    append_numbered(out, BYTES("\",\"amount\":"), id % 1000);
    append_numbered(out, BYTES(".25,\"currency\":\"EUR\",\"sku\":\"SKU-"), id % 7919);
    append_numbered(out, BYTES("\",\"quantity\":"), id % 5 + 1);
    for (int64_t level = 0; level < options.depth; level++)
        append_numbered(out, BYTES(",\"part\":{\"tags\":[1,\"a\",true],\"level\":"), level);
    memset(buffer_extend(out, (size_t)options.depth), '}', (size_t)options.depth);
    buffer_append(out, BYTES(",\"note\":\""));
    if (out->len + 2 <= end) {
        size_t padding = end - 2 - out->len;
        memset(buffer_extend(out, padding), 'n', padding);
    }
    buffer_append(out, BYTES("\"}"));
    out->len = end;
}

// SplitMix64, so that an id always gets the same UUID and no two ids share one.
static uint64_t scramble(uint64_t x) {
    x *= UINT64_C(0x9e3779b97f4a7c15);
    x = (x ^ (x >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    x = (x ^ (x >> 27)) * UINT64_C(0x94d049bb133111eb);
    return x ^ (x >> 31);
}

static void append_uuid(buffer *out, int64_t id) {
    uint64_t halves[] = {scramble((uint64_t)id), scramble(~(uint64_t)id)};
    for (int digit = 0; digit < 32; digit++) {
        if (digit == 8 || digit == 12 || digit == 16 || digit == 20)
            buffer_put(out, '-');
        buffer_put(out, "0123456789abcdef"[halves[digit / 16] >> (digit % 16 * 4) & 15]);
    }
}

static void append_optional_headers(buffer *out, int64_t id) {
    if (options.groups)
        append_numbered(out, BYTES("\nJMSXGroupID:group-"), id % options.groups);
    if (options.keys)
        append_numbered(out, BYTES("\nkey:"), id % options.keys);
    if (options.priorities)
        append_numbered(out, BYTES("\npriority:"), id % options.priorities);
    if (options.due_ms) {
        int64_t left_ms = options.due_ms - run_elapsed_ms();
        CHECK(left_ms > 0, "the messages fell due before all were sent");
        append_numbered(out, BYTES("\ndelay:"), left_ms);
    }
    if (options.dedup) {
        buffer_append(out, BYTES("\ndedup-id:"));
        append_uuid(out, id);
    }
    if (options.header) {
        buffer_put(out, '\n');
        buffer_append(out, bytes_of(options.header));
    }
}

void order_frame(buffer *out, int64_t id, bool receipt) {
    buffer_append(out, BYTES("SEND\ndestination:"));
    buffer_append(out, bytes_of(options.destination));
    buffer_append(out, BYTES("\ntier:" ORDER_TIER "\nregion:"));
    buffer_append(out, bytes_of(options.region));
    append_optional_headers(out, id);
    if (receipt)
        append_numbered(out, BYTES("\nreceipt:"), id);
    append_numbered(out, BYTES("\ncontent-length:"), options.bytes);
    buffer_append(out, BYTES("\n\n"));
    order_body(out, id);
    buffer_put(out, '\0');
}

int64_t order_id(bytes body) {
    bytes start = BYTES("{\"id\":");
    CHECK(body.len == (size_t)options.bytes && bytes_start_with(body, start), "not an order: %.*s",
          BYTES_QUOTE(body));
    return strtoll(body.ptr + start.len, NULL, 10);
}
