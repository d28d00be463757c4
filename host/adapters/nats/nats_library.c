#ifdef MOONBEAN_HAS_NATS
#include "adapters/nats/nats_library.h"

#include <errno.h>
#include <stdio.h>

#define PING_INTERVAL_MS 5000
#define WRITE_DEADLINE_MS 10000
#define TEXT_OF(number) #number
#define SONAME(major, minor) "libnats.so." TEXT_OF(major) "." TEXT_OF(minor)

nats_functions libnats;

bool nats_library_load(fault *f) {
    static const char *const names[] = {NATS_FUNCTIONS(DYNAMIC_NAME) NULL};
    static dynamic_library library = {SONAME(NATS_VERSION_MAJOR, NATS_VERSION_MINOR), names,
                                      &libnats, false};
    return dynamic_load(&library, f);
}

bool nats_library_check(natsStatus status, const char *what, fault *f) {
    if (status == NATS_OK)
        return true;
    natsStatus last;
    const char *detail = libnats.nats_GetLastError(&last);
    // The detail starts with its place in the library: "(conn.c:2000): ".
    const char *text = detail && last == status ? strstr(detail, "): ") : NULL;
    return fault_set(f, FAULT_UNAVAILABLE, "%s: %s", what,
                     text ? text + 3 : libnats.natsStatus_GetText(status));
}

static natsStatus set_servers(natsOptions *options, const char *urls) {
    char *copy = memory_text(bytes_of(urls));
    ARRAY(const char *) servers = {0};
    for (char *rest = copy; rest;)
        ARRAY_PUSH(servers, strsep(&rest, ","));
    natsStatus status = libnats.natsOptions_SetServers(options, servers.items, (int)servers.count);
    free(servers.items);
    free(copy);
    return status;
}

// What a .creds file holds. libnats's own reader fails on one that was saved with CRLF.
typedef struct {
    char *jwt, *seed;
} credentials;

// It is read for each connection, so that a renewed file needs no reload.
static bool read_credentials(const char *path, credentials *c, fault *f) {
    FILE *file = fopen(path, "re");
    if (!file)
        return fault_set(f, FAULT_UNAVAILABLE, "cannot read %s: %s", path, strerror(errno));
    for (char *word; fscanf(file, "%ms", &word) == 1;) {
        if (!c->jwt && bytes_start_with(bytes_of(word), BYTES("eyJ")))
            c->jwt = word;
        else if (!c->seed && bytes_start_with(bytes_of(word), BYTES("SU")))
            c->seed = word;
        else
            free(word);
    }
    fclose(file);
    return (c->jwt && c->seed) ||
           fault_set(f, FAULT_INVALID, "%s must hold a user's JWT and seed, as UTF-8 text", path);
}

static natsStatus give_jwt(char **jwt, char **error, void *text) {
    (void)error;
    *jwt = memory_text(bytes_of(text));
    return NATS_OK;
}

static natsStatus sign(char **error, unsigned char **signature, int *length, const char *nonce,
                       void *seed) {
    (void)error;
    return libnats.nats_Sign(seed, nonce, signature, length);
}

static natsStatus set_security(natsOptions *options, const adapter_link *l, const credentials *c) {
    const char *user = link_text(l, "user"), *token = link_text(l, "token");
    const char *ca = link_text(l, "tls.ca"), *certificate = link_text(l, "tls.certificate");
    natsStatus s = NATS_OK;
    if (user)
        s = libnats.natsOptions_SetUserInfo(options, user, link_text(l, "password"));
    if (!s && token)
        s = libnats.natsOptions_SetToken(options, token);
    if (!s && c->jwt)
        s = libnats.natsOptions_SetUserCredentialsCallbacks(options, give_jwt, c->jwt, sign,
                                                            c->seed);
    if (!s && link_text(l, "tls"))
        s = libnats.natsOptions_SetSecure(options, true);
    if (!s && ca)
        s = libnats.natsOptions_LoadCATrustedCertificates(options, ca);
    if (!s && certificate)
        s = libnats.natsOptions_LoadCertificatesChain(options, certificate,
                                                      link_text(l, "tls.key"));
    return s;
}

static natsConnection *connect_as(const adapter_link *l, const credentials *c, bool unbuffered,
                                  fault *f) {
    // libnats's threads inherit this. They signal each other for every message, and on a busy
    // machine each signal would otherwise take the processor from whoever had it.
    pthread_setschedparam(pthread_self(), SCHED_BATCH, &(struct sched_param){0});
    natsOptions *options = NULL;
    natsConnection *connection = NULL;
    natsStatus s = libnats.natsOptions_Create(&options);
    s = s ? s : set_servers(options, link_text(l, "url"));
    s = s ? s : set_security(options, l, c);
    s = s ? s : libnats.natsOptions_SetName(options, "moonbean");
    s = s ? s : libnats.natsOptions_SetAllowReconnect(options, false);
    s = s ? s : libnats.natsOptions_SetPingInterval(options, PING_INTERVAL_MS);
    s = s ? s : libnats.natsOptions_SetWriteDeadline(options, WRITE_DEADLINE_MS);
    s = s ? s : libnats.natsOptions_SetSendAsap(options, unbuffered);
    s = s ? s : libnats.natsConnection_Connect(&connection, options);
    nats_library_check(s, "cannot connect", f);
    libnats.natsOptions_Destroy(options);
    return connection;
}

natsConnection *nats_library_connect(const adapter_link *l, bool unbuffered, fault *f) {
    const char *path = link_text(l, "credentials");
    credentials c = {0};
    natsConnection *connection =
        !path || read_credentials(path, &c, f) ? connect_as(l, &c, unbuffered, f) : NULL;
    free(c.jwt);
    free(c.seed);
    return connection;
}
#endif
