// `ctx.log` and `print`.
#include "modules/json.h"
#include "pool/lua_api/api.h"
#include "runtime/runtime.h"

#define MOST_FIELDS 64
#define FIELD_JSON_BYTES 16384

void api_write_log(log_level level, bytes text, const char *listener, const message *m,
                   const log_field *fields, size_t field_count) {
    char id[MESSAGE_ID_SIZE];
    log_field all[3 + MOST_FIELDS];
    all[0] = (log_field){BYTES("listener"), bytes_of(listener), false};
    all[1] = (log_field){BYTES("messageId"), m ? message_id_text(m, id) : NO_BYTES, false};
    all[2] = (log_field){BYTES("correlationId"),
                         m ? message_field(m, FIELD_CORRELATION_ID) : NO_BYTES, false};
    for (size_t i = 0; i < field_count; i++)
        all[3 + i] = fields[i];
    log_write(level, text, all, 3 + field_count);
}

static void write_line(runner *r, log_level level, bytes text, const log_field *fields,
                       size_t field_count) {
    const delivery *d = r->transaction.delivery;
    watch_mark(&r->watch, WATCH_IN_HOST, 0);
    api_write_log(level, text, r->call.instance->script->consumer.name, d ? d->message : NULL,
                  fields, field_count);
    watch_mark(&r->watch, 0, WATCH_IN_HOST);
}

// Pushes what tostring gives.
static bytes push_text(lua_State *L, int index) {
    lua_pushvalue(L, index);
    lua_getglobal(L, "tostring");
    lua_insert(L, -2);
    lua_call(L, 1, 1);
    return api_check_string(L, -1, "tostring's result");
}

static bool has_own_text(lua_State *L, int index) {
    if (!lua_istable(L, index) || !luaL_getmetafield(L, index, "__tostring"))
        return lua_type(L, index) == LUA_TSTRING;
    lua_pop(L, 1);
    return true;
}

// Replaces the value on top of the stack with its text, and returns whether that is JSON.
static bool convert_field(lua_State *L, runner *r) {
    fault f;
    r->scratch.len = 0;
    bool literal =
        !has_own_text(L, -1) && json_encode_styled(L, lua_gettop(L), (json_style){.lossy = true},
                                                   &r->scratch, FIELD_JSON_BYTES, &f);
    if (literal)
        runtime_push_bytes(L, buffer_bytes(&r->scratch));
    else
        push_text(L, -1);
    lua_replace(L, -2);
    return literal;
}

// A field must not pass for one that every line has.
static bytes own_name(bytes name) {
    static const char *const taken[] = {"time_",     "level_",     "text_",
                                        "listener_", "messageId_", "correlationId_"};
    for (size_t i = 0; i < COUNT_OF(taken); i++)
        if (bytes_equal(name, (bytes){taken[i], strlen(taken[i]) - 1}))
            return bytes_of(taken[i]);
    return name;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const log_field *)a)->name.ptr, ((const log_field *)b)->name.ptr);
}

// The names and values stay on the stack.
static size_t collect_fields(lua_State *L, runner *r, int table, log_field fields[MOST_FIELDS]) {
    size_t count = 0;
    for (lua_pushnil(L); lua_next(L, table); lua_pushvalue(L, -2)) {
        if (count == MOST_FIELDS)
            luaL_error(L, "ctx.log: a line can have at most %d fields", MOST_FIELDS);
        luaL_checkstack(L, LUA_MINSTACK, "ctx.log");
        fields[count].name = own_name(api_check_string(L, -2, "a log field's name"));
        fields[count].literal = convert_field(L, r);
        fields[count++].value = runtime_check_bytes(L, -1);
    }
    qsort(fields, count, sizeof *fields, compare_names);
    return count;
}

static int log_at(lua_State *L, log_level level) {
    runner *r = handle_check(L, HANDLE_LOG);
    if (!lua_isstring(L, 2) && !has_own_text(L, 2))
        api_check_string(L, 2, "ctx.log's text");
    bool has_fields = !lua_isnoneornil(L, 3);
    if (has_fields && !lua_istable(L, 3))
        return luaL_error(L, "ctx.log's fields: expected a table, got %s", luaL_typename(L, 3));
    if (!log_enabled(level))
        return 0;
    bytes text = push_text(L, 2);
    log_field fields[MOST_FIELDS];
    write_line(r, level, text, fields, has_fields ? collect_fields(L, r, 3, fields) : 0);
    return 0;
}

static int write_debug(lua_State *L) {
    return log_at(L, LOG_LEVEL_DEBUG);
}

static int write_info(lua_State *L) {
    return log_at(L, LOG_LEVEL_INFO);
}

static int write_warning(lua_State *L) {
    return log_at(L, LOG_LEVEL_WARN);
}

static int write_error(lua_State *L) {
    return log_at(L, LOG_LEVEL_ERROR);
}

const handle_member api_log[] = {
    {"debug", .method = write_debug},
    {"info", .method = write_info},
    {"warn", .method = write_warning},
    {"error", .method = write_error},
    {0},
};

int api_print(lua_State *L) {
    int count = lua_gettop(L);
    luaL_Buffer line;
    luaL_buffinit(L, &line);
    for (int index = 1; index <= count; index++) {
        if (index > 1)
            luaL_addchar(&line, ' ');
        push_text(L, index);
        luaL_addvalue(&line);
    }
    luaL_pushresult(&line);
    write_line(instance_of(L)->runner, LOG_LEVEL_INFO, runtime_check_bytes(L, -1), NULL, 0);
    return 0;
}
