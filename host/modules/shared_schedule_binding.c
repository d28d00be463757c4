// moonbean.native.shared_schedule
#include "base/clock.h"
#include "base/memory.h"
#include "postgres/errand.h"
#include "postgres/visit.h"
#include "runtime/runtime.h"

#define METATABLE "moonbean.shared_schedule"
#define ADVANCE "SELECT * FROM moonbean.advance_schedule($1, $2, $3, $4, $5, $6, $7)"

typedef struct {
    char *name, *destination, *times, *body, *headers;
    int64_t known_s, due_s;
    // The answer.
    fault failure;
    int64_t reached_s, clock_ms;
} question;

// The errand's thread has it all until the errand has run, except for `stop`.
typedef struct {
    pg_errand errand;
    pg_server *server;
    atomic_bool stop;
    ARRAY(question) questions;
} visit;

// Each transaction goes out in one piece, so a host that freezes keeps no lock.
static void run(pg_errand *errand) {
    visit *v = CONTAINER_OF(errand, visit, errand);
    for (size_t i = 0; i < v->questions.count && !v->stop; i++) {
        question *q = &v->questions.items[i];
        pg_rows *rows =
            pg_visit(v->server, &v->stop, ADVANCE,
                     PG_VALUES(PG_TEXT(q->name), PG_TEXT(q->destination), PG_TEXT(q->times),
                               PG_INTEGER(q->known_s), PG_INTEGER(q->due_s),
                               PG_BYTES(bytes_of(q->body)), PG_TEXT(q->headers)),
                     &q->failure);
        if (!rows)
            continue;
        q->reached_s = pg_integer(rows, 0, 0);
        q->clock_ms = pg_integer(rows, 0, 1) - clock_monotonic_ns() / NS_PER_MS;
        pg_rows_free(rows);
    }
}

static void destroy(pg_errand *errand) {
    visit *v = CONTAINER_OF(errand, visit, errand);
    for (size_t i = 0; i < v->questions.count; i++) {
        question *q = &v->questions.items[i];
        void *blocks[] = {q->name, q->destination, q->times, q->body, q->headers};
        for (size_t block = 0; block < COUNT_OF(blocks); block++)
            free(blocks[block]);
    }
    free(v->questions.items);
    free(v);
}

static int drop(lua_State *L) {
    visit **held = luaL_checkudata(L, 1, METATABLE);
    if (*held) {
        (*held)->stop = true;
        pg_errand_drop(&(*held)->errand);
    }
    *held = NULL;
    return 0;
}

static char *copy_field(lua_State *L, const char *key) {
    return memory_text(bytes_of(runtime_field_string(L, -1, key, "")));
}

static int start(lua_State *L) {
    pg_server *server = pg_server_named(luaL_checkstring(L, 1));
    luaL_checktype(L, 2, LUA_TTABLE);
    visit **held = lua_newuserdata(L, sizeof(visit *));
    *held = NULL;
    luaL_setmetatable(L, METATABLE);
    visit *v = NEW(visit);
    v->errand = (pg_errand){.run = run, .destroy = destroy};
    v->server = server;
    for (int i = 1; i <= (int)lua_objlen(L, 2); i++, lua_pop(L, 1)) {
        lua_rawgeti(L, 2, i);
        ARRAY_PUSH(v->questions,
                   (question){copy_field(L, "name"), copy_field(L, "destination"),
                              copy_field(L, "times"), copy_field(L, "body"),
                              copy_field(L, "headers"),
                              .known_s = (int64_t)runtime_field_number(L, -1, "known", -1),
                              .due_s = (int64_t)runtime_field_number(L, -1, "due", -1)});
    }
    fault f;
    if (!pg_errand_start(&v->errand, &f))
        return runtime_push_fault(L, &f);
    *held = v;
    return 1;
}

static int answers(lua_State *L) {
    visit *v = *(visit **)luaL_checkudata(L, 1, METATABLE);
    if (!v || !pg_errand_done(&v->errand, true))
        return 0;
    lua_createtable(L, (int)v->questions.count, 0);
    for (size_t i = 0; i < v->questions.count; i++) {
        const question *q = &v->questions.items[i];
        lua_createtable(L, 0, 3);
        runtime_set_bytes(L, "error", q->failure.code ? bytes_of(q->failure.text) : NO_BYTES);
        runtime_set_number(L, "reached", (double)q->reached_s);
        runtime_set_number(L, "clockMs", (double)q->clock_ms);
        lua_rawseti(L, -2, (int)i + 1);
    }
    drop(L);
    return 1;
}

int luaopen_shared_schedule(lua_State *L) {
    static const luaL_Reg functions[] = {{"start", start}, {"answers", answers}, {0}};
    luaL_newmetatable(L, METATABLE);
    lua_pushcfunction(L, drop);
    lua_setfield(L, -2, "__gc");
    luaL_newlib(L, functions);
    return 1;
}
