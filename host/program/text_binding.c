// Makes any bytes safe to show on a terminal, and measures them, as UTF-8.
#include "runtime/runtime.h"

#include <locale.h>
#include <stdio.h>
#include <unistd.h>
#include <wchar.h>

// Measures the character at the start of the text. Its width is negative if it must be escaped.
static size_t measure(bytes text, locale_t utf8, int *width) {
    locale_t before = uselocale(utf8);
    wchar_t character = 0;
    size_t length = mbrtowc(&character, text.ptr, text.len, &(mbstate_t){0});
    bool valid = length >= 1 && length <= text.len;
    bool reorders = (character >= 0x202A && character <= 0x202E) ||
                    (character >= 0x2066 && character <= 0x2069);
    *width = valid && !reorders ? wcwidth(character) : -1;
    uselocale(before);
    return valid ? length : 1;
}

static int add_escape(luaL_Buffer *out, unsigned char byte) {
    char escape[8];
    int length = byte >= '\t' && byte <= '\r'
                     ? snprintf(escape, sizeof escape, "\\%c", "tnvfr"[byte - '\t'])
                     : snprintf(escape, sizeof escape, "\\x%02x", byte);
    luaL_addstring(out, escape);
    return length;
}

static int text_printable(lua_State *L) {
    static locale_t utf8;
    if (!utf8)
        utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", NULL);
    bytes text = runtime_check_bytes(L, 1);
    lua_Integer most = luaL_optinteger(L, 2, 0), columns = 0;
    luaL_Buffer out;
    luaL_buffinit(L, &out);
    while (text.len && (most == 0 || columns < most)) {
        int width;
        size_t length = measure(text, utf8, &width);
        if (width >= 0) {
            luaL_addlstring(&out, text.ptr, length);
            columns += width;
        }
        for (size_t i = 0; width < 0 && i < length; i++)
            columns += add_escape(&out, (unsigned char)text.ptr[i]);
        text = bytes_after(text, length);
    }
    if (text.len) {
        luaL_addstring(&out, "...");
        columns += 3;
    }
    luaL_pushresult(&out);
    lua_pushinteger(L, columns);
    return 2;
}

static int text_is_terminal(lua_State *L) {
    lua_pushboolean(L, isatty(luaL_checkint(L, 1)));
    return 1;
}

int luaopen_text(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"printable", text_printable}, {"is_terminal", text_is_terminal}, {0}};
    luaL_newlib(L, functions);
    return 1;
}
