// Directories and descriptors. Failures are reported as the io library reports them.
#include "runtime/runtime.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static int close_directory(lua_State *L) {
    DIR **directory = lua_touserdata(L, 1);
    if (*directory)
        closedir(*directory);
    *directory = NULL;
    return 0;
}

static int files_list(lua_State *L) {
    const char *path = luaL_checkstring(L, 1);
    DIR **directory = (DIR **)lua_newuserdata(L, sizeof(DIR *));
    *directory = NULL;
    lua_newtable(L);
    lua_pushcfunction(L, close_directory);
    lua_setfield(L, -2, "__gc");
    lua_setmetatable(L, -2);
    *directory = opendir(path);
    if (!*directory)
        return luaL_fileresult(L, false, path);
    lua_newtable(L);
    for (int count = 0;;) {
        errno = 0;
        const struct dirent *entry = readdir(*directory);
        if (!entry)
            break;
        if (entry->d_name[0] != '.') {
            lua_pushstring(L, entry->d_name);
            lua_rawseti(L, -2, ++count);
        }
    }
    if (errno)
        return luaL_fileresult(L, false, path);
    closedir(*directory);
    *directory = NULL;
    return 1;
}

static int files_kind(lua_State *L) {
    const char *path = luaL_checkstring(L, 1);
    struct stat status;
    if (stat(path, &status) != 0)
        return luaL_fileresult(L, false, path);
    if (S_ISDIR(status.st_mode))
        lua_pushliteral(L, "directory");
    else
        lua_pushstring(L, S_ISREG(status.st_mode) ? "file" : "other");
    return 1;
}

static int files_resolve(lua_State *L) {
    const char *path = luaL_checkstring(L, 1);
    char resolved[PATH_MAX];
    if (!realpath(path, resolved))
        return luaL_fileresult(L, false, path);
    lua_pushstring(L, resolved);
    return 1;
}

static int files_make_directory(lua_State *L) {
    const char *path = luaL_checkstring(L, 1);
    return luaL_fileresult(L, mkdir(path, 0777) == 0 || errno == EEXIST, path);
}

static int files_write_secret(lua_State *L) {
    const char *path = luaL_checkstring(L, 1);
    bytes text = runtime_check_bytes(L, 2);
    // A crash must not leave an empty file under the real name.
    const char *draft = lua_pushfstring(L, "%s.new", path);
    unlink(draft);
    int file = open(draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (file < 0)
        return luaL_fileresult(L, false, path);
    errno = ENOSPC; // which a short write does not set
    bool ok = write(file, text.ptr, text.len) == (ssize_t)text.len && fsync(file) == 0;
    ok = close(file) == 0 && ok && rename(draft, path) == 0;
    return luaL_fileresult(L, ok, path);
}

static int files_open(lua_State *L) {
    const char *path = luaL_checkstring(L, 1);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return luaL_fileresult(L, false, path);
    lua_pushinteger(L, file);
    return 1;
}

static int files_read(lua_State *L) {
    char chunk[65536];
    ssize_t length = read(luaL_checkint(L, 1), chunk, sizeof chunk);
    if (length < 0)
        return luaL_fileresult(L, false, NULL);
    lua_pushlstring(L, chunk, (size_t)length);
    return 1;
}

int luaopen_files(lua_State *L) {
    static const luaL_Reg functions[] = {{"list", files_list},
                                         {"kind", files_kind},
                                         {"resolve", files_resolve},
                                         {"make_directory", files_make_directory},
                                         {"write_secret", files_write_secret},
                                         {"open", files_open},
                                         {"read", files_read},
                                         {0}};
    luaL_newlib(L, functions);
    runtime_set_number(L, "MISSING", ENOENT);
    return 1;
}
