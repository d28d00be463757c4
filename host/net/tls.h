// The host's certificate, which every TLS port shares. Any thread may call these.
#pragma once

#include "base/buffer.h"
#include "base/fault.h"

#include <openssl/ssl.h>

// Loads a PEM certificate chain and its key, for connections made from now on. On failure the
// certificate in use stays.
bool tls_load(const char *certificate_path, const char *key_path, fault *f);
bool tls_loaded(void);
void tls_unload(void);
// The caller's new server session with the present certificate, or NULL.
SSL *tls_accepting(void);
// Appends the chain and the key as PEM text, each NUL-terminated, for NNG's own TLS engine.
void tls_export(buffer *chain, buffer *key);

// The caller's new client session, which verifies that the peer is `host`, against `ca_path` or
// else the system's authorities.
SSL *tls_connecting(const char *host, const char *ca_path, fault *f);
// Describes OpenSSL's last error on this thread, after `what`. Returns false.
bool tls_fault(fault *f, fault_code code, const char *what);
