// The members of `message` and `ctx`, and what their files share. Each function here can raise.
#pragma once

#include "base/log.h"
#include "pool/lua_api/handle.h"

extern const handle_member api_message[], api_ctx[], api_db[], api_log[], api_http[];

int api_send(lua_State *L);
int api_reply(lua_State *L);
int api_reject_message(lua_State *L);
int api_schedule(lua_State *L);
int api_cancel(lua_State *L);
int api_step(lua_State *L);
int api_each(lua_State *L);
int api_once(lua_State *L);
int api_forget(lua_State *L);
int api_transaction(lua_State *L);
int api_print(lua_State *L);

// handle_check, for a method that has effects: it refuses a call that has ended.
runner *api_enter(lua_State *L, handle_kind kind);
// The message being handled. `method` names the caller, for the error in onStart and onStop.
const message *api_need_message(lua_State *L, const runner *r, const char *method);
// Ends the call with this verdict, even if the code catches the error that this raises.
int api_end_call(lua_State *L, runner *r, verdict v);
// Ends the call over a failure that is not its fault, at no cost in attempts.
int api_excuse_call(lua_State *L, runner *r, const fault *f);
// The same for a lack of descriptors or threads, which takes a moment to pass.
int api_postpone_call(lua_State *L, runner *r, const char *reason);
// Waits for the writer, unless the call holds it.
void api_take_writer(lua_State *L, runner *r);
// Outside a transaction, makes the work so far durable.
void api_autocommit(lua_State *L, runner *r);
// The same, but if the work has conflicted with another transaction it returns false: do it again.
bool api_try_autocommit(lua_State *L, runner *r);
// Waits until the message, and the work that it follows, is on disk.
void api_await_durable(lua_State *L, runner *r);
// Comes before any wait for the outside world.
void api_block(lua_State *L, runner *r, const char *method);
// Makes the call's loops of ctx.db:each give back their connections.
void api_free_readers(runner *r);
// Begins a read of committed data: see transaction_open_peek. Waiting costs the call no time.
void api_open_peek(lua_State *L, runner *r, bytes text);
int api_raise_sql_error(lua_State *L, const statement_error *error, const char *text);
// The same for a read, which is postponed if the host lacked something.
int api_raise_read_error(lua_State *L, runner *r, const statement_error *error);
// Comes before any effect that a redelivery would lack, if a step's function had it.
void api_refuse_in_step(lua_State *L, const runner *r, const char *what);
// lua_pcall with all results, for a function of the listener's. An error that the caller passes on
// keeps the trace of where it was raised. It raises only if the call is abandoned meanwhile.
int api_call_back(lua_State *L, int arguments);

// Unlike luaL_checklstring, it refuses a number. `what` names the argument in the error.
bytes api_check_string(lua_State *L, int index, const char *what);
// A timer's key or a step's name: a string or a whole number, neither empty nor very long.
bytes api_check_name(lua_State *L, int index, const char *what);
// Milliseconds, from a number or from text with a unit.
int64_t api_check_duration(lua_State *L, int index, const char *what);
// A string, or a table as JSON in the runner's scratch buffer.
bytes api_check_body(lua_State *L, runner *r, int index, const char *what);

// Writes a line that carries the listener and, if there is one, the message. Does not raise.
void api_write_log(log_level level, bytes text, const char *listener, const message *m,
                   const log_field *fields, size_t field_count);
