// Whatever decodes must encode, and come back the same. A packed scan must decode the same.
#include "fuzz.h"

#include "base/limit.h"
#include "modules/json.h"
#include "runtime/runtime.h"

#include <stdlib.h>

static void encode(lua_State *L, bool pretty, buffer *out) {
    fault f;
    out->len = 0;
    bool encoded = json_encode_styled(L, -1, (json_style){.pretty = pretty}, out, SIZE_MAX, &f);
    assert(encoded);
}

static void check_packed(lua_State *L, bytes text, bytes expected) {
    buffer packed = {0}, actual = {0}, scratch = {0};
    json_scan_ahead(text, &scratch, &packed);
    if (packed.len) {
        fault f;
        bool decoded = json_decode_as(L, text, (json_reading){.packed = (void *)packed.ptr}, &f);
        assert(decoded);
        encode(L, true, &actual);
        assert(bytes_equal(expected, buffer_bytes(&actual)));
    }
    buffer_free(&scratch);
    buffer_free(&packed);
    buffer_free(&actual);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static lua_State *L;
    static buffer before, compact, after;
    if (!L) {
        L = luaL_newstate();
        runtime_open(L);
    }
    lua_settop(L, 0);
    fault f;
    if (!json_decode(L, (bytes){(const char *)data, size}, &f)) {
        assert(lua_gettop(L) == 0 && strstr(f.text, "JSON"));
        return 0;
    }
    encode(L, true, &before); // sorted, so that it can be compared
    encode(L, false, &compact);
    bool decoded = json_decode(L, buffer_bytes(&compact), &f);
    assert(decoded && lua_gettop(L) == 2);
    encode(L, true, &after);
    assert(bytes_equal(buffer_bytes(&before), buffer_bytes(&after)));
    check_packed(L, (bytes){(const char *)data, size}, buffer_bytes(&before));
    return 0;
}
