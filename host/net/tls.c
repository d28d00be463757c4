#include "net/tls.h"

#include "base/lock.h"

#include <malloc.h>
#include <openssl/err.h>
#include <openssl/x509v3.h>

static ranked_lock lock = RANKED_LOCK(LOCK_LEAF); // protects `serving`
static SSL_CTX *serving;

static _Thread_local int64_t allocated_bytes;

static void *counted_malloc(size_t size, const char *file, int line) {
    (void)file, (void)line;
    void *block = size ? malloc(size) : NULL;
    allocated_bytes += (int64_t)malloc_usable_size(block);
    return block;
}

static void counted_free(void *block, const char *file, int line) {
    (void)file, (void)line;
    allocated_bytes -= (int64_t)malloc_usable_size(block);
    free(block);
}

static void *counted_realloc(void *block, size_t size, const char *file, int line) {
    if (!size) {
        counted_free(block, file, line);
        return NULL;
    }
    size_t before = malloc_usable_size(block);
    void *moved = realloc(block, size);
    if (moved)
        allocated_bytes += (int64_t)malloc_usable_size(moved) - (int64_t)before;
    return moved;
}

// OpenSSL takes an allocator only before its first allocation.
__attribute__((constructor)) static void count_allocations(void) {
    if (!CRYPTO_set_mem_functions(counted_malloc, counted_realloc, counted_free))
        abort();
}

int64_t tls_allocated_bytes(void) {
    return allocated_bytes;
}

bool tls_fault(fault *f, fault_code code, const char *what) {
    unsigned long error = ERR_get_error();
    const char *reason =
        ERR_SYSTEM_ERROR(error) ? strerror(ERR_GET_REASON(error)) : ERR_reason_error_string(error);
    ERR_clear_error();
    return fault_set(f, code, "%s: %s", what, reason ? reason : "the connection was closed");
}

static SSL_CTX *new_context(const SSL_METHOD *method) {
    SSL_CTX *context = SSL_CTX_new(method);
    SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
    // Frames and HTTP messages mark their own ends, so a missing close_notify hides nothing.
    SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION | SSL_OP_IGNORE_UNEXPECTED_EOF);
    // A TLS 1.3 ticket arrives just as a client first writes. python3-stomp reads it on another
    // thread, with no lock, and now and then hangs.
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER |
                                  SSL_MODE_RELEASE_BUFFERS);
    return context;
}

static SSL_CTX *unusable(SSL_CTX *context, const char *role, const char *path, fault *f) {
    char what[sizeof f->text];
    snprintf(what, sizeof what, "cannot use '%s' as %s", path, role);
    tls_fault(f, FAULT_INVALID, what);
    SSL_CTX_free(context);
    return NULL;
}

SSL_CTX *tls_read(const char *certificate_path, const char *key_path, fault *f) {
    SSL_CTX *context = new_context(TLS_server_method());
    // Anybody could fill a cache of sessions.
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    // An encrypted key must fail, and not ask the terminal for its passphrase.
    SSL_CTX_set_default_passwd_cb_userdata(context, "");
    if (SSL_CTX_use_certificate_chain_file(context, certificate_path) != 1)
        return unusable(context, "a PEM certificate", certificate_path, f);
    if (SSL_CTX_use_PrivateKey_file(context, key_path, SSL_FILETYPE_PEM) != 1 ||
        SSL_CTX_check_private_key(context) != 1)
        return unusable(context, "the certificate's unencrypted PEM key", key_path, f);
    return context;
}

void tls_install(SSL_CTX *context) {
    lock_take(&lock);
    SSL_CTX_free(serving);
    serving = context;
    lock_drop(&lock);
}

bool tls_loaded(void) {
    lock_take(&lock);
    bool loaded = serving != NULL;
    lock_drop(&lock);
    return loaded;
}

SSL *tls_accepting(void) {
    lock_take(&lock);
    SSL *session = serving ? SSL_new(serving) : NULL;
    lock_drop(&lock);
    if (session)
        SSL_set_accept_state(session);
    return session;
}

SSL *tls_connecting(const char *host, const char *ca_path, fault *f) {
    SSL_CTX *context = new_context(TLS_client_method());
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, NULL);
    if (!ca_path) {
        SSL_CTX_set_default_verify_paths(context);
    } else if (SSL_CTX_load_verify_file(context, ca_path) != 1) {
        unusable(context, "PEM certificate authorities", ca_path, f);
        return NULL;
    }
    SSL *session = SSL_new(context);
    SSL_CTX_free(context);
    // Without a name to match, any trusted certificate would pass.
    if (!session || (X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(session), host) != 1 &&
                     !(SSL_set1_host(session, host) && SSL_set_tlsext_host_name(session, host)))) {
        tls_fault(f, FAULT_INVALID, "cannot ask TLS to verify the host's name");
        SSL_free(session);
        return NULL;
    }
    SSL_set_connect_state(session);
    return session;
}
