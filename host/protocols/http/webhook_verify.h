// The ways in which a webhook's sender proves who it is.
#pragma once

#include "protocols/http/http_request.h"

typedef struct webhook_scheme webhook_scheme;

// NULL for a name that is no scheme's.
const webhook_scheme *webhook_scheme_named(const char *name);
// Whether the proof is a password in the request's head, and not a signature of its body.
bool webhook_scheme_is_password(const webhook_scheme *scheme);
// The WWW-Authenticate line of a refusal.
bytes webhook_scheme_challenge(const webhook_scheme *scheme);
// The query parameter that may hold the password, or an absent string.
bytes webhook_scheme_parameter(const webhook_scheme *scheme);

// Any one of the keys will do. A key is what signs, or the password as a request spells it. If
// the sender's deliveries can be told apart, this appends to `identity` what all the repeats of
// this one have in common. It uses only what is signed, so a replay cannot change it.
bool webhook_verify(const webhook_scheme *scheme, const buffer *keys, size_t key_count,
                    const http_request *r, buffer *identity, fault *f);
