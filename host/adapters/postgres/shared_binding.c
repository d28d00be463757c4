// moonbean.native.shared
#include "postgres/visit.h"
#include "runtime/runtime.h"

#define MOST_VALUES 4

static int ask(lua_State *L) {
    pg_server *server = pg_server_named(luaL_checkstring(L, 1));
    const char *sql = luaL_checkstring(L, 2);
    pg_value values[MOST_VALUES];
    int count = lua_gettop(L) - 2;
    luaL_argcheck(L, count <= MOST_VALUES, 3 + MOST_VALUES, "too many values");
    for (int i = 0; i < count; i++)
        values[i] = PG_TEXT(luaL_checkstring(L, 3 + i));
    fault f;
    pg_rows *rows = pg_visit(server, NULL, sql, (pg_values){values, count}, &f);
    if (!rows)
        return runtime_push_fault(L, &f);
    runtime_push_bytes(L, pg_bytes(rows, 0, 0));
    pg_rows_free(rows);
    return 1;
}

int luaopen_shared(lua_State *L) {
    static const luaL_Reg functions[] = {{"ask", ask}, {0}};
    luaL_newlib(L, functions);
    return 1;
}
