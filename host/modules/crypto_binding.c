#include "modules/scratch.h"
#include "runtime/runtime.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/rand.h>

// OpenSSL counts in ints, and base64 makes text longer.
#define MAX_BYTES (1 << 30)
#define MAX_RANDOM_BYTES 4096

// Numbers are refused: a fraction's text has 14 digits, so it could silently stand for another
// value.
static bytes check_string(lua_State *L, int index) {
    luaL_checktype(L, index, LUA_TSTRING);
    bytes text = runtime_check_bytes(L, index);
    luaL_argcheck(L, text.len <= MAX_BYTES, index, "longer than 1 GiB");
    return text;
}

static int sha256(lua_State *L) {
    bytes data = check_string(L, 1);
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned length;
    if (!EVP_Digest(data.ptr, data.len, digest, &length, EVP_sha256(), NULL))
        return luaL_error(L, "OpenSSL could not compute SHA-256");
    lua_pushlstring(L, (char *)digest, length);
    return 1;
}

static int hmac(lua_State *L) {
    static const char *const names[] = {"sha256", "sha1", "sha384", "sha512", NULL};
    bytes key = check_string(L, 1), data = check_string(L, 2);
    const char *name = names[luaL_checkoption(L, 3, names[0], names)];
    unsigned char digest[EVP_MAX_MD_SIZE];
    size_t length;
    if (!EVP_Q_mac(NULL, "HMAC", NULL, name, NULL, key.ptr, key.len, (const void *)data.ptr,
                   data.len, digest, sizeof digest, &length))
        return luaL_error(L, "OpenSSL could not compute an HMAC with %s", name);
    lua_pushlstring(L, (char *)digest, length);
    return 1;
}

static int equal(lua_State *L) {
    bytes a = check_string(L, 1), b = check_string(L, 2);
    lua_pushboolean(L, a.len == b.len && CRYPTO_memcmp(a.ptr, b.ptr, a.len) == 0);
    return 1;
}

static int random_bytes(lua_State *L) {
    double count = luaL_checknumber(L, 1);
    luaL_argcheck(L, count >= 0 && count <= MAX_RANDOM_BYTES && count == (int)count, 1,
                  "expected a whole number from 0 to 4096");
    unsigned char out[MAX_RANDOM_BYTES];
    if (RAND_bytes(out, (int)count) != 1)
        return luaL_error(L, "OpenSSL has no randomness");
    lua_pushlstring(L, (char *)out, (size_t)count);
    return 1;
}

static int convert(lua_State *L, int (*codec)(unsigned char *, const unsigned char *, int)) {
    bytes input = check_string(L, 1);
    buffer *out = scratch_push(L);
    char *room = buffer_extend(out, input.len / 3 * 4 + 8);
    int length = codec((unsigned char *)room, (const unsigned char *)input.ptr, (int)input.len);
    runtime_push_bytes(L, length < 0 ? NO_BYTES : (bytes){room, (size_t)length});
    buffer_free(out);
    return 1;
}

static int encode_base64(lua_State *L) {
    return convert(L, EVP_EncodeBlock);
}

static int decode_base64(lua_State *L) {
    return convert(L, EVP_DecodeBlock);
}

int luaopen_crypto(lua_State *L) {
    static const luaL_Reg functions[] = {{"sha256", sha256},
                                         {"hmac", hmac},
                                         {"equal", equal},
                                         {"random", random_bytes},
                                         {"base64", encode_base64},
                                         {"decode_blocks", decode_base64},
                                         {0}};
    luaL_newlib(L, functions);
    return 1;
}
