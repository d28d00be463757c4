// `ctx.db`, `ctx:once` and `ctx:transaction`: everything that takes the writer.
#include "modules/lua_statement.h"
#include "pool/lua_api/api.h"
#include "runtime/int64.h"

#include <stdio.h>

static void prepare_writer(lua_State *L, runner *r) {
    if (r->call.transaction_lost)
        luaL_error(L, "SQLite has rolled back this transaction, so it can run no more statements");
    api_take_writer(L, r);
}

static void roll_back(runner *r) {
    watch_mark(&r->watch, WATCH_IN_HOST, WATCH_WRITER);
    transaction_rollback(&r->transaction);
    watch_mark(&r->watch, 0, WATCH_IN_HOST);
}

static int raise_failed_statement(lua_State *L, runner *r, const statement_error *error) {
    fault why;
    fault_set(&why, FAULT_INVALID, "%s", error->text);
    transaction_loss loss = transaction_assess(&r->transaction, LISTENERS_STATEMENT, &why);
    if (loss == LOST_DATABASE)
        return api_excuse_call(L, r, &why);
    bool lost = loss == LOST_TRANSACTION;
    if (lost && r->call.instance->script->transaction == TRANSACTION_REQUIRED) {
        char reason[sizeof why.text + 64];
        snprintf(reason, sizeof reason, "%s; SQLite rolled back the whole transaction", why.text);
        return api_end_call(L, r, (verdict){OUTCOME_FAILED, .reason = bytes_of(reason)});
    }
    r->call.transaction_lost = lost && r->call.in_transaction;
    if (lost || !r->call.in_transaction)
        roll_back(r);
    return handle_raise(L, error->code, why.text);
}

static int run_statement(lua_State *L, runner *r, statement_shape shape, statement_error *error) {
    statement s = {.shape = shape,
                   .stop = &r->watch.stop,
                   .memory_limit_bytes = r->call.instance->heap.limit_bytes,
                   .last_rowid = r->call.last_rowid,
                   .error = error};
    int results = lua_statement_run(L, 2, &r->transaction, &s);
    r->call.last_rowid = s.last_rowid;
    return results;
}

static int run_on_writer(lua_State *L, statement_shape shape) {
    runner *r = api_enter(L, HANDLE_DB);
    api_check_string(L, 2, "the SQL");
    prepare_writer(L, r);
    statement_error error;
    int results = run_statement(L, r, shape, &error);
    if (results < 0)
        return raise_failed_statement(L, r, &error);
    api_autocommit(L, r);
    return results;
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
    int results = run_statement(L, instance_of(L)->runner, SHAPE_ROWS, error);
    return results < 0 ? 0 : results;
}

// Waiting for a connection costs the call none of its time.
static int db_peek(lua_State *L) {
    runner *r = api_enter(L, HANDLE_DB);
    bytes text = api_check_string(L, 2, "the SQL");
    // The work that sent this message, or that came before it in order, must be visible.
    if (!r->transaction.writing)
        api_await_durable(L, r);
    statement_error error = {0};
    lua_pushlightuserdata(L, &error);
    lua_pushcclosure(L, peek_protected, 1);
    lua_insert(L, 1);
    fault f;
    watch_mark(&r->watch, WATCH_QUEUED, 0);
    bool opened = transaction_open_peek(&r->transaction, text, &f);
    watch_mark(&r->watch, 0, WATCH_QUEUED);
    if (!opened)
        return api_postpone_call(L, r, f.text);
    int status = lua_pcall(L, lua_gettop(L) - 1, LUA_MULTRET, 0);
    transaction_end_statement(&r->transaction);
    if (status != 0)
        return lua_error(L);
    if (lua_gettop(L))
        return lua_gettop(L);
    return error.shortage ? api_postpone_call(L, r, error.text)
                          : handle_raise(L, error.code, error.text);
}

const handle_member api_db[] = {
    {"exec", .method = db_exec},   {"query", .method = db_query}, {"row", .method = db_row},
    {"value", .method = db_value}, {"peek", .method = db_peek},   {0},
};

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
                                keep_ms, &first, &f)) {
        return transaction_assess(&r->transaction, HOSTS_STATEMENT, &f) == LOST_STATEMENT
                   ? luaL_error(L, "ctx:once: %s", f.text)
                   : api_excuse_call(L, r, &f);
    }
    lua_pushboolean(L, first);
    return 1;
}

// Keeps the trace of where the error was raised, which passing it on would lose.
static int trace_error(lua_State *L) {
    runner *r = instance_of(L)->runner;
    if (!r->call.ended && !r->call.instance->spoiled) {
        runner_trace(L, r, 1);
        handle_cache(L, r, CACHE_RETHROWN);
    }
    return 1;
}

int api_transaction(lua_State *L) {
    runner *r = api_enter(L, HANDLE_CTX);
    luaL_checktype(L, 2, LUA_TFUNCTION);
    if (r->call.instance->script->transaction != TRANSACTION_BEAN)
        return luaL_error(L, "ctx:transaction needs transactionManagement = \"BEAN\"");
    if (r->call.in_transaction)
        return luaL_error(L, "ctx:transaction cannot be nested");
    lua_pushcfunction(L, trace_error);
    lua_insert(L, 2);
    r->call.in_transaction = true;
    int status = lua_pcall(L, lua_gettop(L) - 3, LUA_MULTRET, 2);
    bool lost = r->call.transaction_lost;
    r->call.in_transaction = r->call.transaction_lost = false;
    bool in_statement = transaction_in_statement(&r->transaction);
    bool cut_short = r->call.ended || in_statement || r->call.exhausted || r->watch.stop;
    if (status != 0 || lost || cut_short || r->call.rollback_only)
        roll_back(r);
    else
        api_autocommit(L, r);
    if (status != 0)
        return lua_error(L);
    api_enter(L, HANDLE_CTX);
    if (in_statement)
        return api_end_call(L, r, (verdict){OUTCOME_FAILED, .reason = BYTES(CUT_SHORT_REASON)});
    // The code that follows would take it for committed.
    if (r->call.rollback_only)
        return api_end_call(L, r, (verdict){OUTCOME_FAILED, .reason = BYTES(ROLLBACK_ONLY_REASON)});
    if (lost)
        return luaL_error(L, "ctx:transaction: SQLite rolled it back at a statement that failed");
    return lua_gettop(L) - 2;
}
