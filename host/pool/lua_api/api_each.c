// `ctx.db:each`. Lua tells an iterator nothing when its loop is left, so before anything that a
// loop's connection could hold up, the host looks at the stack to see which loops still run.
#include "modules/lua_statement.h"
#include "pool/call/row_loop.h"
#include "pool/lua_api/api.h"

// Each may have a temporary file.
#define MOST_LOOPS 32

enum { SQL = 2 };
// The iterator's upvalues.
enum { UP_DB = 1, UP_SELF, UP_STATE, UP_NAMES };
enum { STATE_NEW, STATE_RUNNING, STATE_OVER };

// Whether one of the thread's variables has it: any of them, or a `for`'s own.
static bool is_held(lua_State *thread, const void *iterator, bool by_for) {
    lua_Debug frame;
    const char *name;
    bool held = !lua_checkstack(thread, 1);
    for (int level = 0; !held && lua_getstack(thread, level, &frame); level++) {
        for (int n = 1; !held && (name = lua_getlocal(thread, &frame, n)); n++) {
            held = lua_topointer(thread, -1) == iterator &&
                   (strcmp(name, "(for generator)") == 0 || (!by_for && name[0] != '('));
            lua_pop(thread, 1);
        }
    }
    return held;
}

// Returns how many are left.
static int end_loops(runner *r, bool even_spooled) {
    int left = 0;
    for (row_loop **link = &r->call.loops, *loop; (loop = *link);) {
        if (loop->followed && (even_spooled || row_stream_holds_connection(loop->rows)) &&
            !is_held(r->call.instance->L, loop->iterator, false)) {
            row_loop_close(link);
            continue;
        }
        row_stream_let_go(loop->rows);
        link = &loop->next;
        left++;
    }
    return left;
}

void api_free_readers(runner *r) {
    end_loops(r, false);
}

static row_loop **find_loop(runner *r, const void *iterator) {
    row_loop **link = &r->call.loops;
    while (*link && (*link)->iterator != iterator)
        link = &(*link)->next;
    return link;
}

static void set_state(lua_State *L, int state) {
    lua_pushinteger(L, state);
    lua_replace(L, lua_upvalueindex(UP_STATE));
}

static void keep_names(lua_State *L, runner *r, const row_stream *rows) {
    statement_error error;
    int count;
    const char *const *names = row_stream_columns(rows, &count);
    lua_createtable(L, count, 0);
    if (!lua_statement_push_names(L, &(statement){.error = &error}, names, count))
        api_raise_read_error(L, r, &error);
    for (int column = count; column > 0; column--)
        lua_rawseti(L, -column - 1, column);
    lua_replace(L, lua_upvalueindex(UP_NAMES));
}

// The error is a copy, since it goes with the loop.
static int fail(lua_State *L, runner *r, row_loop **link, statement_error error) {
    row_loop_close(link);
    return api_raise_read_error(L, r, &error);
}

static int push_row(lua_State *L, runner *r, const row_stream *rows, const cell *cells) {
    if (lua_isnil(L, lua_upvalueindex(UP_NAMES)))
        keep_names(L, r, rows);
    int count;
    row_stream_columns(rows, &count);
    lua_createtable(L, 0, count);
    for (int column = 0; column < count; column++) {
        lua_rawgeti(L, lua_upvalueindex(UP_NAMES), column + 1);
        lua_statement_push_cell(L, &cells[column]);
        lua_rawset(L, -3);
    }
    return 1;
}

static int next_row(lua_State *L) {
    lua_settop(L, 0);
    lua_pushvalue(L, lua_upvalueindex(UP_DB));
    runner *r = api_enter(L, HANDLE_DB);
    lua_Integer state = lua_tointeger(L, lua_upvalueindex(UP_STATE));
    if (state == STATE_OVER)
        return 0;
    const void *self = lua_touserdata(L, lua_upvalueindex(UP_SELF));
    row_loop **link = find_loop(r, self);
    if (!*link)
        return luaL_error(L, "ctx.db:each: this iterator's loop has been left, and has ended");
    if (state == STATE_NEW) {
        (*link)->followed = L == r->call.instance->L && is_held(L, self, true);
        set_state(L, STATE_RUNNING);
    }
    const statement_error *error;
    const cell *cells = row_stream_next((*link)->rows, &error);
    if (cells)
        return push_row(L, r, (*link)->rows, cells);
    set_state(L, STATE_OVER);
    if (error)
        return fail(L, r, link, *error);
    row_loop_close(link);
    return 0;
}

static int iterate(lua_State *L) {
    return fence_call_host(L, next_row);
}

static const void *push_iterator(lua_State *L) {
    lua_pushvalue(L, 1);
    lua_pushnil(L);
    lua_pushinteger(L, STATE_NEW);
    lua_pushnil(L);
    lua_pushcclosure(L, iterate, UP_NAMES);
    const void *iterator = lua_topointer(L, -1);
    lua_pushlightuserdata(L, (void *)iterator);
    lua_setupvalue(L, -2, UP_SELF);
    return iterator;
}

int api_each(lua_State *L) {
    runner *r = api_enter(L, HANDLE_DB);
    bytes text = api_check_string(L, SQL, "the SQL");
    const void *iterator = push_iterator(L);
    lua_replace(L, 1);
    row_loop **collected = find_loop(r, iterator); // an earlier iterator had this address
    if (*collected)
        row_loop_close(collected);
    if (end_loops(r, true) >= MOST_LOOPS)
        return luaL_error(L, "ctx.db:each: this call has %d loops open already", MOST_LOOPS);
    lua_statement s;
    lua_statement_begin(L, SQL, &s,
                        &(statement){.stop = &r->watch.stop,
                                     .memory_limit_bytes = r->call.instance->heap.limit_bytes});
    api_open_peek(L, r, text);
    row_loop *loop = NEW(row_loop);
    *loop = (row_loop){.iterator = iterator, .next = r->call.loops};
    r->call.loops = loop;
    const statement_error *error = row_stream_open(&r->transaction, &s.statement, &loop->rows);
    if (error)
        return fail(L, r, &r->call.loops, *error);
    lua_settop(L, 1);
    return 1;
}
