// moonbean.native.identity
#include "base/buffer.h"
#include "broker/delivery/consumer.h"
#include "modules/scratch.h"
#include "runtime/runtime.h"
#include "store/listener_state.h"
#include "store/once.h"
#include "store/store.h"
#include "transaction/transaction.h"

#include <inttypes.h>
#include <stdio.h>

static const char *const columns[] = {"kind", "name", "text", "number"};

// Nothing may raise inside SQLite, so each column is first copied: its length, then its bytes.
static bool copy_row(sqlite3_stmt *row, void *copies) {
    for (int i = 0; i < (int)COUNT_OF(columns); i++) {
        bytes text = query_bytes(row, i);
        buffer_append(copies, (bytes){(const char *)&text.len, sizeof text.len});
        buffer_append(copies, text);
    }
    return true;
}

static void push_row(lua_State *L, bytes *copies) {
    lua_createtable(L, 0, COUNT_OF(columns));
    for (size_t i = 0; i < COUNT_OF(columns); i++) {
        size_t len;
        memcpy(&len, copies->ptr, sizeof len);
        if (len)
            runtime_set_bytes(L, columns[i], (bytes){copies->ptr + sizeof len, len});
        *copies = bytes_after(*copies, sizeof len + len);
    }
}

static bool read_store(store *s, buffer *copies, fault *f) {
    sqlite3 *db = store_connect(s, f);
    bool read = db && listener_state_read(db, copy_row, copies, f);
    sqlite3_close(db);
    return read;
}

static int state(lua_State *L) {
    broker *b = lua_islightuserdata(L, 1) ? runtime_check_handle(L, 1) : NULL;
    const char *path = b ? NULL : luaL_checkstring(L, 1);
    buffer *copied = scratch_push(L);
    fault f;
    if (!(b ? read_store(broker_store(b), copied, &f)
            : listener_state_read_file(path, copy_row, copied, &f)))
        return runtime_push_fault(L, &f);
    lua_newtable(L);
    bytes copies = buffer_bytes(copied);
    for (int index = 1; copies.len; index++) {
        push_row(L, &copies);
        lua_rawseti(L, -2, index);
    }
    buffer_free(copied);
    return 1;
}

static int holder(lua_State *L) {
    char text[24];
    snprintf(text, sizeof text, "%" PRId64, consumer_holder(runtime_check_bytes(L, 1)));
    lua_pushstring(L, text);
    return 1;
}

static int drop_once_keys(lua_State *L) {
    transaction u = {.broker = runtime_check_handle(L, 1)};
    bytes identity = runtime_check_bytes(L, 2);
    int64_t dropped = 0;
    fault f;
    bool ok = transaction_write(&u, &f);
    if (ok && !once_drop_some(store_once(broker_store(u.broker)), identity, &dropped, &f)) {
        transaction_assess(&u, HOSTS_STATEMENT, &f);
        transaction_rollback(&u);
        ok = false;
    }
    ok = ok && transaction_commit(&u, &f);
    transaction_free(&u);
    if (!ok)
        return runtime_push_fault(L, &f);
    lua_pushnumber(L, (double)dropped);
    return 1;
}

int luaopen_identity(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"state", state}, {"holder", holder}, {"drop_once_keys", drop_once_keys}, {NULL, NULL}};
    luaL_newlib(L, functions);
    return 1;
}
