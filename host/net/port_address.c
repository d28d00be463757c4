#include "net/port_address.h"

#include "base/decimal.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <strings.h>

static bool skip_scheme(const char **url, const char *scheme) {
    size_t length = strlen(scheme);
    if (strncasecmp(*url, scheme, length) != 0 || strncmp(*url + length, "://", 3) != 0)
        return false;
    *url += length + 3;
    return true;
}

static bytes without_brackets(bytes host) {
    bool bracketed = host.len >= 2 && host.ptr[0] == '[' && host.ptr[host.len - 1] == ']';
    return bracketed ? (bytes){host.ptr + 1, host.len - 2} : host;
}

bool port_parse(const char *url, const char *scheme, const char *tls_scheme, port_address *out,
                fault *f) {
    const char *rest = url;
    *out = (port_address){.tls = skip_scheme(&rest, tls_scheme)};
    if (strchr(url, '@'))
        return fault_set(f, FAULT_INVALID, "a %s URL cannot carry credentials", scheme);

    const char *colon = out->tls || skip_scheme(&rest, scheme) ? strrchr(rest, ':') : NULL;
    bytes digits = colon ? bytes_of(colon + 1) : NO_BYTES;
    digits.len -= digits.len && digits.ptr[digits.len - 1] == '/';
    uint64_t number;
    if (!colon || !decimal_read_digits(digits, &number) || number > UINT16_MAX ||
        (size_t)(colon - rest) >= sizeof out->host)
        return fault_set(f, FAULT_INVALID, "'%s' is neither %s://HOST:PORT nor %s://HOST:PORT", url,
                         scheme, tls_scheme);
    bytes host = without_brackets((bytes){rest, (size_t)(colon - rest)});
    if (host.len == 0 || bytes_equal(host, BYTES("*")))
        host = BYTES("0.0.0.0");
    memcpy(out->host, host.ptr, host.len);
    out->number = (unsigned)number;
    return true;
}

bool port_parse_with_ipc(const char *url, port_address *out, fault *f) {
    if (!skip_scheme(&url, "ipc"))
        return port_parse(url, "tcp", "tls+tcp", out, f);
    *out = (port_address){.ipc = true};
    size_t length = strlen(url), most = sizeof(struct sockaddr_un){0}.sun_path - 1;
    if (length == 0 || length > most)
        return fault_set(f, FAULT_INVALID, "an IPC path has 1 to %zu bytes, and '%s' has %zu", most,
                         url, length);
    memcpy(out->host, url, length);
    return true;
}

struct addrinfo port_locate_ipc(const port_address *address, struct sockaddr_un *path) {
    *path = (struct sockaddr_un){.sun_family = AF_UNIX};
    memcpy(path->sun_path, address->host, strnlen(address->host, sizeof path->sun_path - 1));
    return (struct addrinfo){
        .ai_family = AF_UNIX, .ai_addr = (struct sockaddr *)path, .ai_addrlen = sizeof *path};
}

bool port_is_loopback(bytes host) {
    char text[INET6_ADDRSTRLEN] = "";
    host = without_brackets(host);
    if (host.len == 0 || host.len >= sizeof text || memchr(host.ptr, '\0', host.len))
        return false;
    memcpy(text, host.ptr, host.len);
    struct in6_addr address;
    if (inet_pton(AF_INET, text, &address) == 1)
        return address.s6_addr[0] == IN_LOOPBACKNET;
    if (inet_pton(AF_INET6, text, &address) == 1)
        return IN6_IS_ADDR_LOOPBACK(&address) ||
               (IN6_IS_ADDR_V4MAPPED(&address) && address.s6_addr[12] == IN_LOOPBACKNET);
    return strcasecmp(text, "localhost") == 0;
}

struct addrinfo *port_resolve(const port_address *address, fault *f) {
    char service[8];
    snprintf(service, sizeof service, "%u", address->number);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV}, *found = NULL;
    int error = getaddrinfo(address->host, service, &hints, &found);
    if (error)
        fault_set(f, FAULT_UNAVAILABLE, "cannot look up '%s': %s", address->host,
                  gai_strerror(error));
    return error ? NULL : found;
}
