// moonbean.native.body
#include "base/text_lines.h"
#include "modules/body_text.h"
#include "modules/scratch.h"
#include "runtime/runtime.h"

static bytes optional_bytes(lua_State *L, int index) {
    return lua_isnoneornil(L, index) ? NO_BYTES : runtime_check_bytes(L, index);
}

static int text(lua_State *L) {
    labelled_body body = {runtime_check_bytes(L, 1), optional_bytes(L, 2), optional_bytes(L, 3)};
    buffer *room = scratch_push(L);
    bytes read;
    fault f;
    bool readable = body_text(body, room, &read, &f);
    if (readable)
        runtime_push_bytes(L, read);
    buffer_free(room);
    return readable ? 1 : runtime_push_fault(L, &f);
}

static int file_problem(lua_State *L) {
    lua_pushstring(L, text_lines_file_problem(runtime_check_bytes(L, 1)));
    return 1;
}

static int first_line_problem(lua_State *L) {
    lua_pushstring(L, text_lines_first_problem(runtime_check_bytes(L, 1)));
    return 1;
}

int luaopen_body(lua_State *L) {
    static const luaL_Reg functions[] = {{"text", text},
                                         {"file_problem", file_problem},
                                         {"first_line_problem", first_line_problem},
                                         {0}};
    luaL_newlib(L, functions);
    runtime_set_bytes(L, "ENCODING_PROPERTY", BYTES(BODY_ENCODING_PROPERTY));
    runtime_set_number(L, "SIGNATURE_BYTES", TEXT_LINES_SIGNATURE_BYTES);
    return 1;
}
