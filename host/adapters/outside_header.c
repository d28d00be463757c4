#include "adapters/outside_header.h"

#include "base/decimal.h"

// Epoch milliseconds have 13 digits from 2001 to 2286. Seconds, microseconds, times to live and
// dates such as 20491231 do not.
#define EARLIEST_EXPIRY_MS UINT64_C(1000000000000)
#define LATEST_EXPIRY_MS UINT64_C(9999999999999)

static bool is_expiry(bytes text) {
    uint64_t time_ms;
    return decimal_read_digits(text, &time_ms) &&
           (time_ms == 0 || (time_ms >= EARLIEST_EXPIRY_MS && time_ms <= LATEST_EXPIRY_MS));
}

static bool is_priority(bytes text) {
    return text.len == 1 && text.ptr[0] >= '0' && text.ptr[0] <= '9';
}

// Delays and the like are left out: the outside system has acted on them already.
static bool is_setting(bytes name, bytes text, bool ordered) {
    if (bytes_equal(name, BYTES("expires")))
        return is_expiry(text);
    if (bytes_equal(name, BYTES("priority")))
        return !ordered && is_priority(text);
    if (bytes_equal(name, BYTES("JMSXGroupID")))
        return !ordered;
    return bytes_equal(name, BYTES("content-type")) || bytes_equal(name, BYTES("correlation-id")) ||
           bytes_equal(name, BYTES("type"));
}

void outside_header_put(draft *d, bytes name, bytes text, bool ordered) {
    fault refusal;
    if (bytes_equal(name, BYTES("reply-to")))
        draft_field(d, FIELD_REPLY_TO, text);
    else if (!is_setting(name, text, ordered) || !draft_header(d, name, text, &refusal))
        draft_property(d, name, (value){.type = VALUE_TEXT, .text = text});
}
