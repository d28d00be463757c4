#include "adapters/outside_header.h"

#include "base/decimal.h"
#include "base/memory.h"
#include "message/header.h"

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
static bool is_setting(int id, bytes text, bool ordered) {
    switch (id) {
    case HEADER_EXPIRATION:
        return is_expiry(text);
    case HEADER_PRIORITY:
        return !ordered && is_priority(text);
    case FIELD_GROUP_ID:
        return !ordered;
    default:
        return id == FIELD_CONTENT_TYPE || id == FIELD_CORRELATION_ID || id == FIELD_TYPE;
    }
}

void outside_header_put(draft *d, bytes name, bytes text, bool ordered) {
    fault refusal;
    int id = header_find(name);
    if (id == FIELD_REPLY_TO)
        draft_field(d, FIELD_REPLY_TO, text);
    else if (!is_setting(id, text, ordered) || !draft_header(d, name, text, &refusal))
        draft_property(d, name, (value){.type = VALUE_TEXT, .text = text});
}

char *outside_header_copy(bytes text) {
    char *copy = memory_text(text);
    for (size_t i = 0; i < text.len; i++)
        if (!copy[i])
            copy[i] = ' ';
    return copy;
}
