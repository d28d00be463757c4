// `ctx.db`, `ctx:once`, `ctx:forget` and `ctx:transaction`: everything that takes the writer.
#include "modules/lua_statement.h"
#include "pool/lua_api/api.h"
#include "runtime/int64.h"
#include "transaction/flow.h"

// How many frames are searched for a pcall. Past them, one is assumed.
#define DEEPEST_LOOK 32

static void prepare_writer(lua_State *L, runner *r) {
    if (r->call.transaction_lost)
        luaL_error(
            L, "the database has rolled back this transaction, so it can run no more statements");
    api_take_writer(L, r);
}

static void roll_back(runner *r) {
    watch_mark(&r->watch, WATCH_IN_HOST, WATCH_WRITER);
    transaction_rollback(&r->transaction);
    watch_mark(&r->watch, 0, WATCH_IN_HOST);
}

static bool on_postgres(const runner *r) {
    return r->call.instance->script->server != NULL;
}

// Even if the code catches the error.
static int fail_call(lua_State *L, runner *r, const char *text, const char *consequence) {
    luaL_where(L, 1);
    const char *reason = lua_pushfstring(L, "%s%s%s", lua_tostring(L, -1), text, consequence);
    return api_end_call(L, r, (verdict){OUTCOME_FAILED, .reason = bytes_of(reason)});
}

static int raise_failed_statement(lua_State *L, runner *r, statement_shape shape,
                                  const statement_error *error) {
    fault why;
    fault_set(&why, FAULT_INVALID, "%s", error->text);
    transaction_loss loss = transaction_assess(&r->transaction, LISTENERS_STATEMENT, &why);
    if (loss == LOST_DATABASE)
        return api_excuse_call(L, r, &why);
    bool lost = loss == LOST_TRANSACTION;
    if (lost && r->call.instance->script->transaction == TRANSACTION_REQUIRED)
        return fail_call(L, r, why.text,
                         on_postgres(r) ? "" : "; SQLite rolled back the whole transaction");
    if (shape == SHAPE_NOTHING)
        return fail_call(L, r, why.text, "");
    r->call.transaction_lost = lost && r->call.in_transaction;
    if (lost || !r->call.in_transaction)
        roll_back(r);
    return api_raise_sql_error(L, error, why.text);
}

// Whether an error might be caught inside the transaction. Only a C function, such as pcall, or the
// end of a coroutine can do that, and ctx:transaction is one that is known not to.
static bool may_be_caught(lua_State *L, const runner *r) {
    if (L != r->call.instance->L)
        return true;
    int allowed = r->call.instance->script->transaction == TRANSACTION_BEAN;
    lua_Debug frame;
    for (int level = 1; lua_getstack(L, level, &frame); level++) {
        lua_getinfo(L, "f", &frame);
        allowed -= lua_iscfunction(L, -1);
        lua_pop(L, 1);
        if (allowed < 0 || level == DEEPEST_LOOK)
            return true;
    }
    return false;
}

static int run_statement(lua_State *L, runner *r, statement s) {
    s.stop = &r->watch.stop;
    s.memory_limit_bytes = r->call.instance->heap.limit_bytes;
    s.last_rowid = r->call.last_rowid;
    int results = lua_statement_run(L, 2, &r->transaction, &s);
    r->call.last_rowid = s.last_rowid;
    return results;
}

static int run_on_writer(lua_State *L, statement_shape shape) {
    runner *r = api_enter(L, HANDLE_DB);
    api_check_string(L, 2, "the SQL");
    statement_error error;
    statement s = {.shape = shape, .error = &error};
    // Outside a transaction its commit waits anyway, and on SQLite there is nothing to wait for.
    if (shape == SHAPE_NOTHING && !(on_postgres(r) && r->call.in_transaction))
        s.shape = SHAPE_CHANGES;
    s.catchable =
        on_postgres(r) && r->call.in_transaction && shape != SHAPE_NOTHING && may_be_caught(L, r);
    // One that commits by itself is run again after a conflict.
    for (int arguments = lua_gettop(L);; lua_settop(L, arguments)) {
        prepare_writer(L, r);
        int results = run_statement(L, r, s);
        if (results >= 0 && api_try_autocommit(L, r))
            return shape == SHAPE_NOTHING ? 0 : results;
        if (results < 0 && (r->call.in_transaction || !transaction_take_conflict(&r->transaction)))
            return raise_failed_statement(L, r, shape, &error);
    }
}

static int db_write(lua_State *L) {
    return run_on_writer(L, SHAPE_NOTHING);
}

static int db_exec(lua_State *L) {
    return run_on_writer(L, SHAPE_CHANGES);
}

static int db_query(lua_State *L) {
    return run_on_writer(L, SHAPE_ROWS);
}

static int db_row(lua_State *L) {
    return run_on_writer(L, SHAPE_ROW);
}

static int db_value(lua_State *L) {
    return run_on_writer(L, SHAPE_VALUE);
}

// Takes db_peek's arguments. Its upvalue is where a statement's error goes.
static int peek_protected(lua_State *L) {
    statement_error *error = lua_touserdata(L, lua_upvalueindex(1));
    int results =
        run_statement(L, instance_of(L)->runner, (statement){.shape = SHAPE_ROWS, .error = error});
    return results < 0 ? 0 : results;
}

static int db_peek(lua_State *L) {
    runner *r = api_enter(L, HANDLE_DB);
    bytes text = api_check_string(L, 2, "the SQL");
    statement_error error = {0};
    lua_pushlightuserdata(L, &error);
    lua_pushcclosure(L, peek_protected, 1);
    lua_insert(L, 1);
    api_open_peek(L, r, text);
    int status = lua_pcall(L, lua_gettop(L) - 1, LUA_MULTRET, 0);
    transaction_end_statement(&r->transaction);
    if (status != 0)
        return lua_error(L);
    if (lua_gettop(L))
        return lua_gettop(L);
    return api_raise_read_error(L, r, &error);
}

const handle_member api_db[] = {
    {"exec", .method = db_exec},  {"query", .method = db_query},
    {"row", .method = db_row},    {"value", .method = db_value},
    {"peek", .method = db_peek},  {"write", .method = db_write},
    {"each", .method = api_each}, {0},
};

static int raise_failed_key(lua_State *L, runner *r, const char *method, fault *f) {
    return transaction_assess(&r->transaction, HOSTS_STATEMENT, f) == LOST_STATEMENT
               ? luaL_error(L, "%s: %s", method, f->text)
               : api_excuse_call(L, r, f);
}

int api_once(lua_State *L) {
    runner *r = api_enter(L, HANDLE_CTX);
    int64_to_text(L, 2);
    bytes key = api_check_string(L, 2, "ctx:once's key");
    int64_t keep_ms = KEEP_FOR_EVER;
    if (!lua_isnoneornil(L, 3) && (keep_ms = api_check_duration(L, 3, "ctx:once's keepFor")) == 0)
        return luaL_error(L, "ctx:once's keepFor: expected more than 0; leave it out for ever");
    if (!r->call.in_transaction)
        return luaL_error(L,
                          "ctx:once needs a transaction to commit its key with: use REQUIRED, or "
                          "BEAN and call it inside ctx:transaction");
    prepare_writer(L, r);
    fault f;
    bool first;
    if (!transaction_claim_once(&r->transaction, bytes_of(r->call.instance->script->identity), key,
                                keep_ms, &first, &f))
        return raise_failed_key(L, r, "ctx:once", &f);
    lua_pushboolean(L, first);
    return 1;
}

int api_forget(lua_State *L) {
    runner *r = api_enter(L, HANDLE_CTX);
    int64_to_text(L, 2);
    bytes key = api_check_string(L, 2, "ctx:forget's key");
    prepare_writer(L, r);
    fault f;
    if (!flow_forget_once(&r->transaction, bytes_of(r->call.instance->script->identity), key, &f))
        return raise_failed_key(L, r, "ctx:forget", &f);
    api_autocommit(L, r);
    return 0;
}

// Calls the function, and leaves its results. Returns false if it has met a conflict.
static bool try_transaction(lua_State *L, runner *r, int arguments) {
    r->call.in_transaction = true;
    int status = api_call_back(L, arguments);
    bool lost = r->call.transaction_lost;
    r->call.in_transaction = r->call.transaction_lost = false;
    bool in_statement = transaction_in_statement(&r->transaction);
    bool cut_short = r->call.ended || in_statement || r->call.exhausted || r->watch.stop;
    // Running the whole call again would repeat what it has committed.
    if (!in_statement && !runner_is_stopped(r) && transaction_take_conflict(&r->transaction)) {
        r->call.ended = r->call.rollback_only = false;
        r->call.verdict = (verdict){0};
        return false;
    }
    if (status != 0 || lost || cut_short || r->call.rollback_only)
        roll_back(r);
    else if (!api_try_autocommit(L, r))
        return false;
    if (status != 0)
        return lua_error(L);
    api_enter(L, HANDLE_CTX);
    if (in_statement)
        return api_end_call(L, r, (verdict){OUTCOME_FAILED, .reason = BYTES(CUT_SHORT_REASON)});
    // The code that follows would take it for committed.
    if (r->call.rollback_only)
        return api_end_call(L, r, (verdict){OUTCOME_FAILED, .reason = BYTES(ROLLBACK_ONLY_REASON)});
    if (lost)
        return luaL_error(
            L, "ctx:transaction: the database rolled it back at a statement that failed");
    return true;
}

int api_transaction(lua_State *L) {
    runner *r = api_enter(L, HANDLE_CTX);
    luaL_checktype(L, 2, LUA_TFUNCTION);
    if (r->call.instance->script->transaction != TRANSACTION_BEAN)
        return luaL_error(L, "ctx:transaction needs transactionManagement = \"BEAN\"");
    if (r->call.in_transaction)
        return luaL_error(L, "ctx:transaction cannot be nested");
    api_refuse_in_step(L, r, "ctx:transaction");
    int top = lua_gettop(L);
    luaL_checkstack(L, top, "too many arguments");
    do {
        lua_settop(L, top);
        for (int index = 2; index <= top; index++)
            lua_pushvalue(L, index);
    } while (!try_transaction(L, r, top - 2));
    return lua_gettop(L) - top;
}
