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
    bool decimals_as_text;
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
    uint64_t magnitude;
    if (decimal_read_digits(text, &magnitude)) {
        int64_push_unsigned(d->L, magnitude);
        return true;
    }
    if (d->decimals_as_text) {
        lua_pushlstring(d->L, text.ptr, text.len);
        return true;
    }
    double real;
    if (!decimal_read_double(text, &real))
        return refuse(d, token, "the number is too large");
    bytes digits = bytes_after(text, real < 0);
    if ((real >= 0x1p63 || real <= -0x1p63) && strspn(digits.ptr, "0123456789") == digits.len &&
        !keeps_digits(digits, real))
        return refuse(d, token,
                      "the integer does not fit in 64 bits: send it as a string, or read it with "
                      "decimals = \"text\"");
    lua_pushnumber(d->L, real);
    return true;
}

// Pops a key, and adds it to one of the sets in the metatable of the container at `index`.
static void remember(lua_State *L, int index, const char *set) {
    if (!luaL_getmetafield(L, index, set)) {
        lua_createtable(L, 0, 1);
        if (!lua_getmetatable(L, index))
            lua_createtable(L, 0, 1);
        lua_pushvalue(L, -2);
        lua_setfield(L, -2, set);
        lua_setmetatable(L, index);
    }
    lua_insert(L, -2);
    lua_pushboolean(L, true);
    lua_rawset(L, -3);
    lua_pop(L, 1);
}

// Pops the name of a null member of the object below it.
static void remember_null(lua_State *L) {
    lua_pushvalue(L, -1);
    lua_pushnil(L);
    lua_rawset(L, -4); // the last of a repeated name counts
    remember(L, lua_gettop(L) - 1, JSON_NULLS_FIELD);
}

// Whether the value on top of the stack is the text of this token's number.
static bool is_decimal(const decoder *d, const json_token *token) {
    return d->decimals_as_text && token->kind == JSON_NUMBER && lua_type(d->L, -1) == LUA_TSTRING;
}

static bool push_value(decoder *d);

static bool push_array(decoder *d, int count) {
    lua_State *L = d->L;
    lua_createtable(L, count, 0);
    bool has_decimals = false;
    for (int i = 1; i <= count; i++) {
        const json_token *token = d->next;
        if (!push_value(d))
            return false;
        if (is_decimal(d, token)) {
            lua_pushinteger(L, i);
            remember(L, lua_gettop(L) - 2, JSON_DECIMALS_FIELD);
            has_decimals = true;
        }
        lua_rawseti(L, -2, i);
    }
    if (has_decimals) {
        lua_getmetatable(L, -1);
        lua_pushboolean(L, true);
        lua_setfield(L, -2, JSON_ARRAY_FIELD);
        lua_pop(L, 1);
    } else {
        json_mark_array(L);
    }
    return true;
}

static bool push_object(decoder *d, int count) {
    lua_State *L = d->L;
    lua_createtable(L, 0, count);
    while (count-- > 0) {
        const json_token *name = d->next++, *token = d->next;
        lua_pushlstring(L, d->scan.text + name->offset, name->length);
        if (token->kind == JSON_NULL) {
            d->next++;
            remember_null(L);
            continue;
        }
        if (!push_value(d))
            return false;
        if (is_decimal(d, token)) {
            lua_pushvalue(L, -2);
            remember(L, lua_gettop(L) - 3, JSON_DECIMALS_FIELD);
        }
        lua_rawset(L, -3);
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

static bool push_document(lua_State *L, json_scan scan, bytes text, json_reading how, fault *f) {
    decoder d = {L, scan, scan.tokens, how.decimals_as_text};
    int top = lua_gettop(L);
    if (push_value(&d))
        return true;
    lua_settop(L, top);
    return report(&d.scan, text, f);
}

static bool decode_in(lua_State *L, bytes text, json_reading how, void *room, fault *f) {
    json_scan scan = json_scan_in(room, text.len, limits.nesting);
    return json_scan_text(&scan, text) ? push_document(L, scan, text, how, f)
                                       : report(&scan, text, f);
}

static bool scan_and_decode(lua_State *L, bytes text, json_reading how, fault *f) {
    if (text.len == 0)
        return fault_set(f, FAULT_INVALID, "invalid JSON: the text is empty");
    if (text.len > JSON_SCAN_MAX_BYTES)
        return fault_set(f, FAULT_TOO_LARGE, "JSON of 512 MiB or more cannot be decoded");
    text = position_skip_bom(text);
    size_t size = json_scan_room(text.len, limits.nesting);
    if (size <= STACK_BYTES) {
        json_token room[STACK_BYTES / sizeof(json_token)];
        return decode_in(L, text, how, room, f);
    }
    buffer *room = scratch_push(L);
    bool decoded = decode_in(L, text, how, buffer_extend(room, size), f);
    buffer_free(room);
    lua_remove(L, decoded ? -2 : -1);
    return decoded;
}

bool json_decode_as(lua_State *L, bytes text, json_reading how, fault *f) {
    json_packed *packed = how.packed;
    if (!packed)
        return scan_and_decode(L, text, how, f);
    json_scan scan = {.text = (char *)(packed->tokens + packed->token_count), packed->tokens};
    return push_document(L, scan, text, how, f);
}

bool json_decode(lua_State *L, bytes text, fault *f) {
    return scan_and_decode(L, text, (json_reading){0}, f);
}

static bool is_text(lua_State *L, int index, const char *wanted) {
    return lua_type(L, index) == LUA_TSTRING && strcmp(lua_tostring(L, index), wanted) == 0;
}

json_reading json_check_reading(lua_State *L, int index) {
    json_reading how = {0};
    // A number is passed over, as string.gsub returns one after its text.
    if (lua_type(L, index) <= LUA_TNIL || lua_type(L, index) == LUA_TNUMBER)
        return how;
    if (!lua_istable(L, index))
        luaL_error(L, "JSON options are a table, such as { decimals = \"text\" }");
    for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1)) {
        if (!is_text(L, -2, "decimals"))
            luaL_error(L, "unknown JSON option '%s'; the only one is decimals",
                       lua_type(L, -2) == LUA_TSTRING ? lua_tostring(L, -2) : luaL_typename(L, -2));
        how.decimals_as_text = is_text(L, -1, "text");
        if (!how.decimals_as_text && !is_text(L, -1, "number"))
            luaL_error(L, "decimals: expected \"text\" or \"number\"");
    }
    return how;
}
