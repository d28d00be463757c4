#include "modules/json.h"

#include "base/decimal.h"
#include "base/json_scan.h"
#include "base/limit.h"
#include "base/position.h"
#include "modules/json_shape.h"
#include "modules/scratch.h"
#include "runtime/int64.h"

#include <lauxlib.h>
#include <stdio.h>

// A text whose copy and tokens fit in this many bytes is decoded without the heap.
#define STACK_BYTES 16384
// The digits of the largest double, with its sign, a point and an exponent.
#define LONGEST_DOUBLE 320

typedef struct {
    lua_State *L;
    json_scan scan;
    const json_token *next;
} decoder;

void json_mark_array(lua_State *L) {
    luaL_newmetatable(L, JSON_ARRAY_METATABLE);
    lua_setmetatable(L, -2);
}

static bool refuse(decoder *d, const json_token *token, const char *error) {
    d->scan.error = error;
    d->scan.error_offset = token->offset;
    return false;
}

// Whether a double keeps every digit of a long integer, as it does for JavaScript's 1e20 in full.
static bool keeps_digits(bytes digits, double real) {
    while (digits.ptr[digits.len - 1] == '0')
        digits.len--;
    char printed[LONGEST_DOUBLE];
    snprintf(printed, sizeof printed, "%.*e", (int)digits.len - 1, real < 0 ? -real : real);
    return printed[0] == digits.ptr[0] && memcmp(printed + 2, digits.ptr + 1, digits.len - 1) == 0;
}

static bool push_number(decoder *d, const json_token *token) {
    bytes text = {d->scan.text + token->offset, token->length};
    int64_t integer;
    if (decimal_read_integer(text, &integer) && (integer != 0 || text.len == 1)) {
        int64_push(d->L, integer);
        return true;
    }
    double real;
    if (!decimal_read_double(text, &real))
        return refuse(d, token, "the number is too large");
    bytes digits = bytes_after(text, real < 0);
    if ((real >= 0x1p63 || real <= -0x1p63) && strspn(digits.ptr, "0123456789") == digits.len) {
        uint64_t magnitude;
        if (decimal_read_digits(text, &magnitude)) {
            int64_push_unsigned(d->L, magnitude);
            return true;
        }
        if (!keeps_digits(digits, real))
            return refuse(d, token, "the integer does not fit in 64 bits: send it as a string");
    }
    lua_pushnumber(d->L, real);
    return true;
}

// Pops the name of a null member of the object below it.
static void remember_null(lua_State *L) {
    lua_pushvalue(L, -1);
    lua_pushnil(L);
    lua_rawset(L, -4); // the last of a repeated name counts
    if (!luaL_getmetafield(L, -2, JSON_NULLS_FIELD)) {
        lua_createtable(L, 0, 1);
        lua_createtable(L, 0, 1);
        lua_pushvalue(L, -2);
        lua_setfield(L, -2, JSON_NULLS_FIELD);
        lua_setmetatable(L, -4);
    }
    lua_insert(L, -2);
    lua_pushboolean(L, true);
    lua_rawset(L, -3);
    lua_pop(L, 1);
}

static bool push_value(decoder *d);

static bool push_array(decoder *d, int count) {
    lua_createtable(d->L, count, 0);
    json_mark_array(d->L);
    for (int i = 1; i <= count; i++) {
        if (!push_value(d))
            return false;
        lua_rawseti(d->L, -2, i);
    }
    return true;
}

static bool push_object(decoder *d, int count) {
    lua_createtable(d->L, 0, count);
    while (count-- > 0) {
        const json_token *name = d->next++;
        lua_pushlstring(d->L, d->scan.text + name->offset, name->length);
        if (d->next->kind == JSON_NULL) {
            d->next++;
            remember_null(d->L);
        } else if (push_value(d)) {
            lua_rawset(d->L, -3);
        } else {
            return false;
        }
    }
    return true;
}

static bool push_value(decoder *d) {
    const json_token *token = d->next++;
    switch (token->kind) {
    case JSON_STRING:
        lua_pushlstring(d->L, d->scan.text + token->offset, token->length);
        return true;
    case JSON_NUMBER:
        return push_number(d, token);
    case JSON_ARRAY:
    case JSON_OBJECT:
        luaL_checkstack(d->L, JSON_STACK_SLOTS, "JSON nesting");
        return (token->kind == JSON_ARRAY ? push_array : push_object)(d, (int)token->length);
    case JSON_NULL:
        json_push_null(d->L);
        return true;
    default:
        lua_pushboolean(d->L, token->kind == JSON_TRUE);
        return true;
    }
}

static bool report(const json_scan *scan, bytes text, fault *f) {
    size_t line, column;
    position_find(text, scan->error_offset, &line, &column);
    if (!scan->error)
        return fault_set(f, FAULT_TOO_LARGE,
                         "JSON is nested deeper than the limit of %zu at line %zu, column %zu",
                         scan->nesting, line, column);
    return fault_set(f, FAULT_INVALID, "invalid JSON at line %zu, column %zu: %s", line, column,
                     scan->error);
}

static bool push_document(lua_State *L, json_scan scan, bytes text, fault *f) {
    decoder d = {L, scan, scan.tokens};
    int top = lua_gettop(L);
    if (push_value(&d))
        return true;
    lua_settop(L, top);
    return report(&d.scan, text, f);
}

static bool decode_in(lua_State *L, bytes text, void *room, fault *f) {
    json_scan scan = json_scan_in(room, text.len, limits.nesting);
    return json_scan_text(&scan, text) ? push_document(L, scan, text, f) : report(&scan, text, f);
}

bool json_decode_packed(lua_State *L, json_packed *packed, bytes text, fault *f) {
    json_scan scan = {.text = (char *)(packed->tokens + packed->token_count), packed->tokens};
    return push_document(L, scan, text, f);
}

bool json_decode(lua_State *L, bytes text, fault *f) {
    if (text.len == 0)
        return fault_set(f, FAULT_INVALID, "invalid JSON: the text is empty");
    if (text.len > JSON_SCAN_MAX_BYTES)
        return fault_set(f, FAULT_TOO_LARGE, "JSON of 512 MiB or more cannot be decoded");
    text = position_skip_bom(text);
    size_t size = json_scan_room(text.len, limits.nesting);
    if (size <= STACK_BYTES) {
        json_token room[STACK_BYTES / sizeof(json_token)];
        return decode_in(L, text, room, f);
    }
    buffer *room = scratch_push(L);
    bool decoded = decode_in(L, text, buffer_extend(room, size), f);
    buffer_free(room);
    lua_remove(L, decoded ? -2 : -1);
    return decoded;
}
