// The host's certificate, which every TLS port shares, and clients' sessions. Any thread may call
// these.
#pragma once

#include "base/fault.h"

#include <openssl/ssl.h>

// The caller's new server context, from a PEM certificate chain and its key, or NULL.
SSL_CTX *tls_read(const char *certificate_path, const char *key_path, fault *f);
// Takes the context, for connections made from now on.
void tls_install(SSL_CTX *context);
bool tls_loaded(void);
// The caller's new server session with the present certificate, or NULL.
SSL *tls_accepting(void);
// How much OpenSSL has allocated on this thread, less what it has freed there. The change across a
// call on a session is what that call has made the session hold.
int64_t tls_allocated_bytes(void);

// The caller's new client session, which verifies that the peer is `host`, against `ca_path` or
// else the system's authorities.
SSL *tls_connecting(const char *host, const char *ca_path, fault *f);
// Describes OpenSSL's last error on this thread, after `what`. Returns false.
bool tls_fault(fault *f, fault_code code, const char *what);
