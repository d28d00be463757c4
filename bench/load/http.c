// Posts orders over kept-alive connections, singly or as JSON Lines.
#include "channel.h"
#include "modes.h"
#include "order.h"
#include "run.h"

#include <stdlib.h>

static void request(buffer *out, int64_t first_id, int64_t count) {
    bool lines = options.batch > 1;
    buffer_printf(out,
                  "POST %s?tier=" ORDER_TIER "&region=%s HTTP/1.1\r\nHost: 127.0.0.1:%d\r\n"
                  "Content-Type: application/%s\r\nContent-Length: %lld\r\n\r\n",
                  options.destination, options.region, (int)options.port,
                  lines ? "x-ndjson" : "json", (long long)count * (options.bytes + lines));
    for (int64_t i = 0; i < count; i++) {
        order_body(out, first_id + i);
        if (lines)
            buffer_put(out, '\n');
    }
}

static bool reply(channel *c) {
    bytes unread = channel_unread(c), name = BYTES("\r\nContent-Length:");
    const char *blank = memmem(unread.ptr, unread.len, "\r\n\r\n", 4);
    if (!blank)
        return false;
    size_t head = (size_t)(blank + 4 - unread.ptr);
    const char *length = memmem(unread.ptr, head, name.ptr, name.len);
    CHECK(length && bytes_start_with(unread, BYTES("HTTP/1.1 202")), "refused: %.*s",
          BYTES_QUOTE(unread));
    size_t whole = head + strtoul(length + name.len, NULL, 10);
    if (whole > unread.len)
        return false;
    c->taken += whole;
    return true;
}

void http_produce(void) {
    channel_pump(&(protocol){.request = request, .reply = reply});
}
