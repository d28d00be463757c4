#include "modules/json.h"

#include "base/decimal.h"
#include "base/limit.h"
#include "base/utf8.h"
#include "modules/json_shape.h"
#include "runtime/int64.h"

#include <lauxlib.h>
#include <math.h>
#include <stdlib.h>

#define PATH_DEPTH 12
// From here JavaScript writes an exponent too, and many parsers refuse so long an integer.
#define EXPONENT_FROM 1e21

// The tables that are being written, innermost first, and the place reached in each.
typedef struct level {
    const struct level *outer;
    const void *table;
    size_t depth;
    bytes name; // absent in an array
    size_t position;
    int decimals; // the place on the stack of its set of decimals, or 0
} level;

typedef struct {
    lua_State *L;
    buffer *out;
    size_t max_bytes, max_len;
    json_style style;
    fault *f;
} encoder;

static void append_path(buffer *path, const level *at) {
    if (!at)
        return;
    append_path(path, at->outer);
    if (at->depth > PATH_DEPTH)
        return;
    bytes name = utf8_cut(at->name, 40);
    if (name.ptr)
        buffer_printf(path, ".%.*s", BYTES_QUOTE(name));
    else
        buffer_printf(path, "[%zu]", at->position);
}

static bool refuse(encoder *e, const level *at, const char *what, const char *detail) {
    buffer path = {0};
    append_path(&path, at);
    fault_set(e->f, FAULT_INVALID, "cannot encode as JSON: value%.*s %s%s",
              BYTES_QUOTE(buffer_bytes(&path)), what, detail);
    buffer_free(&path);
    return false;
}

static bool refuse_keys(encoder *e, const level *table) {
    return refuse(e, table->outer, "is neither an array nor an object",
                  ": its keys must be all strings, or 1, 2, 3...");
}

static bool has_room(encoder *e, size_t more) {
    return e->out->len + more <= e->max_len ||
           fault_set(e->f, FAULT_TOO_LARGE, "the JSON is longer than the limit of %zu bytes",
                     e->max_bytes);
}

static bool is_plain(unsigned char byte) {
    return (byte >= 0x20) & (byte < 0x80) & (byte != '"') & (byte != '\\');
}

// How much of the text's start can be copied as it is.
static size_t plain_length(bytes text) {
    enum { BLOCK = 16 };
    size_t at = 0;
    for (; text.len - at >= BLOCK; at += BLOCK) {
        unsigned char special = 0; // no branches, so that the compiler vectorises this
        for (size_t i = 0; i < BLOCK; i++)
            special |= !is_plain(text.ptr[at + i]);
        if (special)
            break;
    }
    for (size_t step; at < text.len; at += step) {
        step = text.ptr[at] & 0x80 ? utf8_length(bytes_after(text, at)) : is_plain(text.ptr[at]);
        if (step == 0)
            break;
    }
    return at;
}

static void write_escape(buffer *out, unsigned char byte) {
    static const char letters[] = {['\b'] = 'b', ['\f'] = 'f', ['\n'] = 'n', ['\r'] = 'r',
                                   ['\t'] = 't', ['"'] = '"',  ['\\'] = '\\'};
    char escape[] = {'\\', 'u', '0', '0', (char)('0' + (byte >> 4)), "0123456789abcdef"[byte & 15]};
    if (letters[byte])
        escape[1] = letters[byte];
    buffer_append(out, (bytes){escape, letters[byte] ? 2 : sizeof escape});
}

static bool write_string(encoder *e, bytes text, const level *at) {
    buffer_put(e->out, '"');
    while (has_room(e, text.len)) {
        size_t plain = plain_length(text);
        buffer_append(e->out, (bytes){text.ptr, plain});
        if (plain == text.len) {
            buffer_put(e->out, '"');
            return true;
        }
        unsigned char byte = text.ptr[plain];
        if (byte < 0x80)
            write_escape(e->out, byte);
        else if (e->style.lossy)
            buffer_append(e->out, BYTES("\xEF\xBF\xBD"));
        else
            return refuse(e, at, "is not UTF-8", "; encode bytes as base64 or hex");
        text = bytes_after(text, plain + 1);
    }
    return false;
}

static void write_integer(buffer *out, int64_t integer) {
    char digits[DECIMAL_SIZE];
    if (integer < 0)
        buffer_put(out, '-');
    uint64_t magnitude = integer < 0 ? 0 - (uint64_t)integer : (uint64_t)integer;
    buffer_append(out, decimal_write_digits(magnitude, digits));
}

static bool write_number(encoder *e, double real, const level *at) {
    char digits[DECIMAL_SIZE];
    int64_t integer;
    if (fabs(real) <= INT64_EXACT_MAX && int64_from_double(real, &integer))
        write_integer(e->out, integer);
    else if (fabs(real) > INT64_EXACT_MAX && fabs(real) < EXPONENT_FROM)
        // The point keeps it from being read back as a 64-bit integer.
        buffer_printf(e->out, real >= -0x1p63 && real < 0x1p64 ? "%.0f.0" : "%.0f", real);
    else if (isfinite(real))
        buffer_append(e->out, decimal_write_double(real, digits));
    else if (e->style.lossy)
        buffer_append(e->out, BYTES("null"));
    else
        return refuse(e, at, "is ", isnan(real) ? "NaN" : "infinite");
    return true;
}

static bool write_cdata(encoder *e, const level *at) {
    char digits[DECIMAL_SIZE];
    int64_t integer;
    uint64_t magnitude;
    if (int64_read(e->L, -1, &integer))
        write_integer(e->out, integer);
    else if (int64_read_unsigned(e->L, -1, &magnitude))
        buffer_append(e->out, decimal_write_digits(magnitude, digits));
    else
        return refuse(e, at, "is cdata", " other than a 64-bit integer");
    return true;
}

static bool skip_one_of(bytes *text, const char *choices) {
    bool found = text->len && text->ptr[0] && strchr(choices, text->ptr[0]);
    *text = bytes_after(*text, found);
    return found;
}

static bool skip_digits(bytes *text) {
    size_t length = text->len;
    while (skip_one_of(text, "0123456789")) {
    }
    return text->len < length;
}

bool json_is_number(bytes text) {
    skip_one_of(&text, "-");
    if (!(skip_one_of(&text, "0") || skip_digits(&text)) ||
        (skip_one_of(&text, ".") && !skip_digits(&text)))
        return false;
    if (!skip_one_of(&text, "eE"))
        return !text.len;
    skip_one_of(&text, "+-");
    return skip_digits(&text) && !text.len;
}

// Whether the value at this place was a number before it was read as text.
static bool was_decimal(lua_State *L, const level *at) {
    if (!at || !at->decimals)
        return false;
    if (at->name.ptr)
        lua_pushlstring(L, at->name.ptr, at->name.len);
    else
        lua_pushnumber(L, (double)at->position);
    lua_rawget(L, at->decimals);
    bool found = lua_toboolean(L, -1);
    lua_pop(L, 1);
    return found;
}

static void new_line(encoder *e, size_t depth) {
    if (e->style.pretty) {
        buffer_put(e->out, '\n');
        memset(buffer_extend(e->out, 2 * depth), ' ', 2 * depth);
    }
}

static void next_item(encoder *e, level *here) {
    if (here->position++ > 0)
        buffer_put(e->out, ',');
    new_line(e, here->depth);
}

static bool write_value(encoder *e, const level *at);

static bool write_array(encoder *e, level *here) {
    size_t count = 0, highest = 0;
    for (lua_pushnil(e->L); lua_next(e->L, -2); lua_pop(e->L, 1), count++) {
        int64_t key;
        if (lua_type(e->L, -2) != LUA_TNUMBER || !int64_read(e->L, -2, &key) || key < 1)
            return refuse_keys(e, here);
        highest = (size_t)key > highest ? (size_t)key : highest;
    }
    if (highest != count)
        return refuse(e, here->outer, "is an array with gaps",
                      "; fill them with json.null, or use string keys");
    while (here->position < count) {
        next_item(e, here);
        lua_rawgeti(e->L, -1, (int)here->position);
        if (!write_value(e, here))
            return false;
    }
    return true;
}

// Pops the value, which lies on top of its name.
static bool write_member(encoder *e, level *here) {
    if (lua_type(e->L, -2) != LUA_TSTRING)
        return refuse_keys(e, here);
    here->name.ptr = lua_tolstring(e->L, -2, &here->name.len);
    next_item(e, here);
    if (!write_string(e, here->name, here))
        return false;
    buffer_append(e->out, e->style.pretty ? BYTES(": ") : BYTES(":"));
    return write_value(e, here);
}

// Pushes one of the sets that json_shape.h describes, or nothing.
static bool push_set(lua_State *L, int container, const char *set) {
    if (!luaL_getmetafield(L, container, set))
        return false;
    if (lua_istable(L, -1))
        return true;
    lua_pop(L, 1);
    return false;
}

static bool write_members(encoder *e, level *here) {
    lua_State *L = e->L;
    for (lua_pushnil(L); lua_next(L, -2);)
        if (!write_member(e, here))
            return false;
    if (!push_set(L, -1, JSON_NULLS_FIELD))
        return true;
    for (lua_pushnil(L); lua_next(L, -2);) {
        lua_pop(L, 1);
        lua_pushvalue(L, -1);
        lua_rawget(L, -4);
        if (!lua_isnil(L, -1))
            lua_pop(L, 1); // it has been given a value since
        else if (!write_member(e, here))
            return false;
    }
    lua_pop(L, 1);
    return true;
}

// Pops a table, and adds its keys to the list below it. False if one is not a string.
static bool list_names(lua_State *L, int *count) {
    for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
        if (lua_type(L, -2) != LUA_TSTRING)
            return false;
        lua_pushvalue(L, -2);
        lua_rawseti(L, -5, ++*count);
    }
    lua_pop(L, 1);
    return true;
}

static int compare_names(const void *a, const void *b) {
    const bytes *x = a, *y = b;
    int order = memcmp(x->ptr, y->ptr, x->len < y->len ? x->len : y->len);
    return order ? order : (x->len > y->len) - (x->len < y->len);
}

static bool write_sorted_members(encoder *e, level *here) {
    lua_State *L = e->L;
    int object = lua_gettop(L);
    // A copy of the names keeps them alive, whatever a finaliser does to the object meanwhile.
    lua_newtable(L);
    int count = 0;
    lua_pushvalue(L, object);
    if (!list_names(L, &count) || (push_set(L, object, JSON_NULLS_FIELD) && !list_names(L, &count)))
        return refuse_keys(e, here);
    bytes *names = lua_newuserdata(L, count * sizeof *names);
    for (int i = 0; i < count; i++, lua_pop(L, 1)) {
        lua_rawgeti(L, object + 1, i + 1);
        names[i].ptr = lua_tolstring(L, -1, &names[i].len);
    }
    qsort(names, count, sizeof *names, compare_names);
    for (int i = 0; i < count; i++) {
        if (i > 0 && bytes_equal(names[i], names[i - 1]))
            continue;
        lua_pushlstring(L, names[i].ptr, names[i].len);
        lua_pushvalue(L, -1);
        lua_rawget(L, object);
        if (!write_member(e, here))
            return false;
        lua_pop(L, 1);
    }
    lua_settop(L, object);
    return true;
}

// By its first key, or by its mark if it has none.
static bool is_array(lua_State *L) {
    int top = lua_gettop(L);
    bool array = false;
    lua_pushnil(L);
    if (lua_next(L, top)) {
        array = lua_type(L, -2) == LUA_TNUMBER;
    } else if (lua_getmetatable(L, top)) {
        luaL_getmetatable(L, JSON_ARRAY_METATABLE);
        array = lua_rawequal(L, -1, -2) || luaL_getmetafield(L, top, JSON_ARRAY_FIELD);
    }
    lua_settop(L, top);
    return array;
}

static bool write_table(encoder *e, const level *outer) {
    lua_State *L = e->L;
    level here = {outer, lua_topointer(L, -1), outer ? outer->depth + 1 : 1, NO_BYTES, 0, 0};
    if (here.depth > limits.nesting) {
        const level *first = NULL;
        for (const level *at = outer; at; at = at->outer)
            first = at->table == here.table ? at : first;
        if (first)
            return refuse(e, first->outer, "contains itself", "");
        return fault_set(e->f, FAULT_TOO_LARGE,
                         "cannot encode as JSON: nested deeper than the limit of %zu",
                         limits.nesting);
    }
    luaL_checkstack(L, JSON_STACK_SLOTS, "JSON nesting");
    bool array = is_array(L);
    if (push_set(L, -1, JSON_DECIMALS_FIELD)) {
        lua_insert(L, -2);
        here.decimals = lua_gettop(L) - 1;
    }
    buffer_put(e->out, array ? '[' : '{');
    if (!(array ? write_array : e->style.pretty ? write_sorted_members : write_members)(e, &here))
        return false;
    if (here.decimals)
        lua_remove(L, here.decimals);
    if (here.position > 0)
        new_line(e, here.depth - 1);
    buffer_put(e->out, array ? ']' : '}');
    return true;
}

// Pops the value. After a failure the stack may hold anything.
static bool write_value(encoder *e, const level *at) {
    lua_State *L = e->L;
    bool written = true;
    int type = lua_type(L, -1);
    if (type == LUA_TSTRING) {
        bytes text;
        text.ptr = lua_tolstring(L, -1, &text.len);
        if (was_decimal(L, at) && json_is_number(text))
            buffer_append(e->out, text);
        else
            written = write_string(e, text, at);
    } else if (type == LUA_TNUMBER) {
        written = write_number(e, lua_tonumber(L, -1), at);
    } else if (type == LUA_TTABLE) {
        written = write_table(e, at);
    } else if (type == LUA_TBOOLEAN) {
        buffer_append(e->out, lua_toboolean(L, -1) ? BYTES("true") : BYTES("false"));
    } else if (type == LUA_TYPE_CDATA) {
        written = write_cdata(e, at);
    } else if (type == LUA_TNIL || json_is_null(L, -1)) {
        buffer_append(e->out, BYTES("null"));
    } else if (luaL_testudata(L, -1, JSON_DECIMAL_METATABLE)) {
        buffer_append(e->out, (bytes){lua_touserdata(L, -1), lua_objlen(L, -1)});
    } else {
        written = refuse(e, at, "is a ", luaL_typename(L, -1));
    }
    lua_pop(L, 1);
    return written && has_room(e, 0);
}

bool json_encode_styled(lua_State *L, int index, json_style style, buffer *out, size_t max_bytes,
                        fault *f) {
    size_t old_len = out->len;
    size_t max_len = max_bytes > SIZE_MAX - old_len ? SIZE_MAX : old_len + max_bytes;
    encoder e = {L, out, max_bytes, max_len, style, f};
    int top = lua_gettop(L);
    lua_pushvalue(L, index);
    if (write_value(&e, NULL))
        return true;
    lua_settop(L, top);
    out->len = old_len;
    return false;
}

bool json_encode(lua_State *L, int index, buffer *out, size_t max_bytes, fault *f) {
    return json_encode_styled(L, index, (json_style){0}, out, max_bytes, f);
}
