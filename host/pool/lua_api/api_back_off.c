#include "pool/lua_api/api_back_off.h"

#include "base/clock.h"

#include <math.h>
#include <sys/param.h>
#include <time.h>

#define LONGEST_MS (3650 * 86400e3)
// For a reply with no Retry-After, and for a date that has passed, as the server's clock may
// differ.
#define LEAST_WAIT_MS 1000
#define BLANKS " \t\r\n"
#define DIGITS "0123456789"

static bool is_blank(const char *text) {
    return !text[strspn(text, BLANKS)];
}

// HTTP has only whole seconds, but some servers send fractions.
static bool read_seconds(const char *text, int64_t *delay_ms) {
    size_t length = strspn(text, DIGITS);
    if (length && text[length] == '.')
        length += 1 + strspn(text + length + 1, DIGITS);
    if (!length || !is_blank(text + length))
        return false;
    *delay_ms = (int64_t)ceil(fmin(strtod(text, NULL) * 1000, LONGEST_MS));
    return true;
}

// HTTP's three forms, then those of mail and of ISO 8601, which some servers send.
static bool read_date(const char *text, int64_t *delay_ms) {
    static const char *const forms[] = {"%a, %d %b %Y %T GMT", "%a, %d-%b-%y %T GMT",
                                        "%a %b %d %T %Y",      "%a, %d %b %Y %T UTC",
                                        "%a, %d %b %Y %T %z",  "%Y-%m-%dT%T"};
    for (size_t i = 0; i < COUNT_OF(forms); i++) {
        struct tm parts = {0};
        const char *rest = strptime(text, forms[i], &parts);
        if (rest && i == COUNT_OF(forms) - 1) {
            parts.tm_sec += *rest == '.';
            rest += *rest == '.' ? 1 + strspn(rest + 1, DIGITS) : 0;
            rest = strptime(rest, "%z", &parts);
        }
        if (!rest || !is_blank(rest))
            continue;
        int64_t offset_s = parts.tm_gmtoff, at_ms = (timegm(&parts) - offset_s) * 1000;
        *delay_ms = MAX(at_ms - clock_wall_ms(), LEAST_WAIT_MS);
        return true;
    }
    return false;
}

static int64_t check_delay(lua_State *L, int index) {
    if (lua_isnoneornil(L, index))
        return LEAST_WAIT_MS;
    if (lua_type(L, index) != LUA_TSTRING)
        return api_check_duration(L, index, "ctx:backOff");
    const char *text = lua_tostring(L, index);
    int64_t delay_ms = LEAST_WAIT_MS;
    text += strspn(text, BLANKS);
    if (!*text || read_seconds(text, &delay_ms) || read_date(text, &delay_ms))
        return delay_ms;
    return api_check_duration(L, index, "ctx:backOff's delay is not a Retry-After value");
}

int api_back_off(lua_State *L) {
    runner *r = api_enter(L, HANDLE_CTX);
    api_need_message(L, r, "ctx:backOff");
    int64_t delay_ms = check_delay(L, 2);
    return api_end_call(L, r,
                        (verdict){OUTCOME_SNOOZED, BYTES(BACK_OFF_REASON),
                                  .delay_ms = MIN(delay_ms, (int64_t)LONGEST_MS),
                                  .backs_off = true});
}
