#include "access/access.h"

#include "base/lock.h"
#include "base/memory.h"
#include "message/destination.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <stdatomic.h>
#include <stdio.h>

typedef struct {
    destination_kind kind;
    char *name;
} pattern;

typedef struct {
    char name[ACCESS_NAME_SIZE];
    unsigned char digest[SHA256_DIGEST_LENGTH];
    access_role role;
    bool confined;
    ARRAY(pattern) patterns;
} user;

static ranked_lock lock = RANKED_LOCK(LOCK_LEAF); // protects all of these
static user *users;
static _Atomic size_t user_count; // read without the lock, to let everybody in quickly
static unsigned generation = 1;
static bool exposed;

static void free_users(user *list, size_t count) {
    for (size_t i = 0; i < count; i++) {
        for (size_t j = 0; j < list[i].patterns.count; j++)
            free(list[i].patterns.items[j].name);
        free(list[i].patterns.items);
    }
    free(list);
}

static bool add_pattern(user *u, const char *text, fault *f) {
    char scratch[DESTINATION_SIZE];
    bytes canonical;
    fault why;
    if (!destination_parse_grant(bytes_of(text), scratch, &canonical, &why))
        return fault_set(f, FAULT_INVALID, "user '%s': '%s' is not a destination pattern: %s",
                         u->name, text, why.text);
    ARRAY_PUSH(u->patterns,
               (pattern){destination_kind_of(canonical), memory_text(destination_name(canonical))});
    return true;
}

static bool add_user(user *list, size_t index, const access_user *given, fault *f) {
    user *u = &list[index];
    if (snprintf(u->name, sizeof u->name, "%s", given->name) >= ACCESS_NAME_SIZE)
        return fault_set(f, FAULT_INVALID, "user '%s': the name is longer than %d bytes",
                         given->name, ACCESS_NAME_SIZE - 1);
    if (!given->token[0])
        return fault_set(f, FAULT_INVALID, "user '%s': the token is empty", u->name);
    // A digest that was left as zeros would match a peer with no token.
    if (!SHA256((const unsigned char *)given->token, strlen(given->token), u->digest))
        return fault_set(f, FAULT_SYSTEM, "user '%s': OpenSSL made no digest", u->name);
    for (size_t i = 0; i < index; i++)
        if (memcmp(list[i].digest, u->digest, sizeof u->digest) == 0)
            return fault_set(f, FAULT_INVALID, "users '%s' and '%s' have the same token",
                             list[i].name, u->name);
    u->role = given->role;
    u->confined = given->destinations != NULL;
    for (size_t i = 0; u->confined && i < given->destination_count; i++)
        if (!add_pattern(u, given->destinations[i], f))
            return false;
    return true;
}

bool access_replace(const access_user *given, size_t count, fault *f) {
    user *list = memory_zeroed(count * sizeof *list);
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++)
        ok = add_user(list, i, &given[i], f);
    lock_take(&lock);
    if (ok && exposed && count == 0)
        ok = fault_set(f, FAULT_DENIED,
                       "refusing to remove the last user while listening beyond loopback");
    if (ok) {
        user *old = users;
        users = list;
        list = old;
        count = atomic_exchange(&user_count, count);
        generation++;
    }
    lock_drop(&lock);
    free_users(list, count);
    return ok;
}

bool access_restricted(void) {
    return user_count > 0;
}

bool access_expose(void) {
    lock_take(&lock);
    bool ok = access_restricted();
    exposed |= ok;
    lock_drop(&lock);
    return ok;
}

// Call it with the lock held. Digests of one length are compared in full with every user's, so the
// time taken says nothing of a token's length or content.
static const user *find_user(access_pass *pass) {
    if (pass->generation != generation) {
        pass->generation = generation;
        pass->user = user_count;
        for (size_t i = 0; i < user_count; i++)
            if (CRYPTO_memcmp(users[i].digest, pass->digest, sizeof pass->digest) == 0)
                pass->user = i;
    }
    return pass->user < user_count ? &users[pass->user] : NULL;
}

static bool unknown(fault *f) {
    return fault_set(f, FAULT_DENIED, "the token is missing or wrong");
}

bool access_login(access_pass *pass, bytes token, fault *f) {
    *pass = (access_pass){0};
    if (token.len)
        SHA256((const unsigned char *)token.ptr, token.len, pass->digest);
    return access_valid(pass, f);
}

bool access_valid(access_pass *pass, fault *f) {
    lock_take(&lock);
    bool ok = !access_restricted() || find_user(pass);
    lock_drop(&lock);
    return ok || unknown(f);
}

// A subscription's own `#` stands for any number of words, so a pattern's `*` must not admit it.
static bool covers(bytes allowed, bytes name) {
    const char *hash = destination_find_hash(name);
    if (!hash)
        return destination_matches(allowed, name);
    if (bytes_equal(allowed, name) || bytes_equal(allowed, BYTES("#")))
        return true;
    return hash > name.ptr && allowed.len > 2 &&
           memcmp(allowed.ptr + allowed.len - 2, ".#", 2) == 0 &&
           destination_matches(allowed, (bytes){name.ptr, (size_t)(hash - 1 - name.ptr)});
}

static bool reaches(const user *u, bytes destination) {
    if (!u->confined || !destination.ptr)
        return !u->confined;
    destination_kind kind = destination_kind_of(destination);
    for (size_t i = 0; i < u->patterns.count; i++)
        if (u->patterns.items[i].kind == kind &&
            covers(bytes_of(u->patterns.items[i].name), destination_name(destination)))
            return true;
    return false;
}

static bool judge(const user *u, access_action action, bytes destination, fault *f) {
    static const char *const verbs[] = {"send to", "consume from", "administer"};
    static const access_role needed[] = {ROLE_PRODUCER, ROLE_CONSUMER, ROLE_ADMIN};
    if (!u)
        return unknown(f);
    if (action != ACCESS_ADMINISTER && destination.ptr &&
        destination_kind_of(destination) == DESTINATION_TEMPORARY)
        return true;
    if ((u->role == ROLE_ADMIN || u->role == needed[action]) && reaches(u, destination))
        return true;
    bytes object = destination.ptr ? destination : BYTES("the whole host");
    return fault_set(f, FAULT_DENIED, "user '%s' may not %s %.*s", u->name, verbs[action],
                     BYTES_QUOTE(object));
}

bool access_allows(access_pass *pass, access_action action, bytes destination, fault *f) {
    lock_take(&lock);
    bool ok = !access_restricted() || judge(find_user(pass), action, destination, f);
    lock_drop(&lock);
    return ok;
}

bool access_allows_message(access_pass *pass, const message *m, fault *f) {
    if (!access_restricted())
        return true;
    if (!access_allows(pass, ACCESS_SEND, message_field(m, FIELD_DESTINATION), f))
        return false;
    // A reply-to that is no destination is only text, as nothing can be sent to it.
    char scratch[DESTINATION_SIZE];
    bytes reply_to = message_field(m, FIELD_REPLY_TO);
    fault ignored;
    return !reply_to.ptr || !destination_parse(reply_to, false, scratch, &reply_to, &ignored) ||
           access_allows(pass, ACCESS_SEND, reply_to, &ignored) ||
           fault_set(f, FAULT_DENIED, "reply-to: %s", ignored.text);
}

bool access_confined(access_pass *pass, char name[ACCESS_NAME_SIZE]) {
    lock_take(&lock);
    const user *u = find_user(pass);
    bool confined = u && u->confined;
    if (confined)
        memcpy(name, u->name, ACCESS_NAME_SIZE);
    lock_drop(&lock);
    return confined;
}
