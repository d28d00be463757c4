// Who may do what. There is one set of users in the process, and any thread may consult it.
#pragma once

#include "base/fault.h"
#include "message/message.h"

#define ACCESS_NAME_SIZE 65

typedef enum { ROLE_PRODUCER, ROLE_CONSUMER, ROLE_ADMIN } access_role;

typedef enum {
    ACCESS_SEND,    // producers and admins. Any user may send to a temporary queue, to reply
    ACCESS_CONSUME, // consumers and admins. Any user may consume from a temporary queue of its own
    ACCESS_ADMINISTER, // admins. One with patterns administers only destinations that match them
} access_action;

typedef struct {
    const char *name, *token;
    access_role role;
    const char *const *destinations; // patterns such as "orders.*"; NULL for every destination
    size_t destination_count;
} access_user;

// Replaces all the users or, on failure, none. Strings are copied. It refuses to leave no users
// once access_expose has succeeded.
bool access_replace(const access_user *users, size_t count, fault *f);
// Whether there are users. Without any, everybody may do everything.
bool access_restricted(void);
// Notes that a port is open beyond loopback. False if there are no users.
bool access_expose(void);

// What a peer has presented. It holds no token and needs no freeing; a zeroed one is a peer that
// presented nothing. Every check is against the present users, so a reload reaches open
// connections.
typedef struct {
    unsigned char digest[32];
    unsigned generation; // with `user`, remembers the last lookup
    size_t user;
} access_pass;

// Fills in the pass, and fails if it belongs to no user (HTTP's 401). The token may be absent.
bool access_login(access_pass *pass, bytes token, fault *f);
// Whether the pass still belongs to a user.
bool access_valid(access_pass *pass, fault *f);
// `destination` is canonical, perhaps a topic pattern. If it is absent, the action concerns the
// whole host, which a user with patterns may not do. A refusal is FAULT_DENIED (HTTP's 403).
bool access_allows(access_pass *pass, access_action action, bytes destination, fault *f);
// ACCESS_SEND for the message's destination and for its reply-to, to which a listener would send.
bool access_allows_message(access_pass *pass, const message *m, fault *f);
// Whether the user is confined to patterns. If so, this writes the user's name.
bool access_confined(access_pass *pass, char name[ACCESS_NAME_SIZE]);
