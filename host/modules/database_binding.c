// moonbean.native.database
#include "base/clock.h"
#include "modules/lua_statement.h"
#include "runtime/runtime.h"
#include "store/backup.h"
#include "store/compact.h"
#include "store/migration.h"
#include "transaction/transaction.h"

// On a sample of the rows, only a migration that would never end takes this long.
#define REHEARSAL_TIMEOUT_MS 10000

static int backup(lua_State *L) {
    const char *source = lua_islightuserdata(L, 1)
                             ? store_path(broker_store(runtime_check_handle(L, 1)))
                             : luaL_checkstring(L, 1);
    bytes target = runtime_check_bytes(L, 2);
    uint64_t size_bytes = 0;
    fault f;
    bool is_path = strlen(target.ptr) == target.len ||
                   fault_set(&f, FAULT_INVALID, "a path cannot hold a NUL byte");
    // Once the host's files are displaced, their name leads to something else.
    bool in_place = !lua_islightuserdata(L, 1) ||
                    store_check_files(broker_store(runtime_check_handle(L, 1)), &f);
    if (!is_path || !in_place || !backup_write(source, target.ptr, &size_bytes, &f))
        return runtime_push_fault(L, &f);
    lua_pushnumber(L, (double)size_bytes);
    return 1;
}

static void take_writer(void *b) {
    broker_write_alone(b);
}

static int compact(lua_State *L) {
    compaction c = {.take_writer = take_writer, .user = runtime_check_handle(L, 1)};
    fault f;
    if (!compact_run(broker_store(c.user), &c, &f))
        return runtime_push_fault(L, &f);
    lua_newtable(L);
    runtime_set_number(L, "beforeBytes", (double)c.before_bytes);
    runtime_set_number(L, "afterBytes", (double)c.after_bytes);
    runtime_set_number(L, "pendingBytes", (double)c.pending_bytes);
    int64_t stalled_ms = (c.stalled_ns + NS_PER_MS - 1) / NS_PER_MS;
    runtime_set_number(L, "stalledMs", (double)stalled_ms);
    return 1;
}

// Pushes a userdata that lists the table on top of the stack, whose strings it borrows.
static migration *push_migration_list(lua_State *L, size_t *count) {
    luaL_checktype(L, -1, LUA_TTABLE);
    *count = 0;
    for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1))
        ++*count;
    migration *list = lua_newuserdata(L, *count * sizeof *list), *next = list;
    for (lua_pushnil(L); lua_next(L, -3); lua_pop(L, 1)) {
        luaL_checktype(L, -2, LUA_TSTRING);
        luaL_checktype(L, -1, LUA_TSTRING);
        *next++ = (migration){runtime_check_bytes(L, -2), runtime_check_bytes(L, -1)};
    }
    return list;
}

// Takes the listeners and the sample database.
static int rehearse_all(lua_State *L) {
    lua_newtable(L);
    for (int index = 1; index <= (int)lua_objlen(L, 1); index++) {
        lua_rawgeti(L, 1, index);
        size_t count;
        const migration *list = push_migration_list(L, &count);
        fault f;
        if (!migration_rehearse(lua_touserdata(L, 2), list, count, REHEARSAL_TIMEOUT_MS, &f)) {
            lua_pushstring(L, f.text);
            lua_rawseti(L, 3, index);
        }
        lua_settop(L, 3);
    }
    return 1;
}

static int check_migrations(lua_State *L) {
    luaL_checktype(L, 1, LUA_TTABLE);
    const char *path = luaL_optstring(L, 2, NULL);
    lua_pushcfunction(L, rehearse_all);
    fault f;
    sqlite3 *sample = backup_sample(path, &f);
    if (!sample)
        return runtime_push_fault(L, &f);
    lua_pushvalue(L, 1);
    lua_pushlightuserdata(L, sample);
    int status = lua_pcall(L, 2, 1, 0);
    sqlite3_close(sample);
    return status == 0 ? 1 : lua_error(L);
}

// Takes the transaction, the SQL and its parameters. The shape is its upvalue.
static int run_protected(lua_State *L) {
    statement_error error;
    statement s = {.shape = (statement_shape)lua_tointeger(L, lua_upvalueindex(1)),
                   .memory_limit_bytes = SIZE_MAX,
                   .error = &error};
    int results = lua_statement_run(L, 2, lua_touserdata(L, 1), &s);
    if (results >= 0)
        return results;
    lua_pushstring(L, error.text);
    return lua_error(L);
}

static int run(lua_State *L, statement_shape shape) {
    transaction t = {.broker = runtime_check_handle(L, 1)};
    luaL_checkstring(L, 2);
    lua_pushlightuserdata(L, &t);
    lua_replace(L, 1);
    lua_pushinteger(L, shape);
    lua_pushcclosure(L, run_protected, 1);
    lua_insert(L, 1);
    fault f;
    bool ok = transaction_write(&t, &f);
    if (ok && lua_pcall(L, lua_gettop(L) - 1, LUA_MULTRET, 0) != 0)
        ok = fault_set(&f, FAULT_INVALID, "%s", lua_tostring(L, -1));
    ok = ok && transaction_commit(&t, &f);
    transaction_free(&t);
    return ok ? lua_gettop(L) : runtime_push_fault(L, &f);
}

static int query(lua_State *L) {
    return run(L, SHAPE_ROWS);
}

static int exec(lua_State *L) {
    return run(L, SHAPE_CHANGES);
}

static int read_long_holds(lua_State *L) {
    writer *w = store_writer(broker_store(runtime_check_handle(L, 1)));
    const long_holds *h = writer_long_holds(writer_account_of(w, luaL_checkstring(L, 2)));
    fault advice;
    bool recent = long_holds_explain(h, &advice);
    lua_pushnumber(L, (double)h->count);
    if (recent)
        lua_pushstring(L, advice.text);
    return 1 + recent;
}

int luaopen_database(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"backup", backup},   {"check_migrations", check_migrations},
        {"compact", compact}, {"query", query},
        {"exec", exec},       {"long_holds", read_long_holds},
        {NULL, NULL}};
    luaL_newlib(L, functions);
    return 1;
}
