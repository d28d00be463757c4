#include "modules/http_client.h"

#include "base/buffer.h"
#include "base/dynamic.h"
#include "base/limit.h"
#include "base/memory.h"
#include "modules/body_text.h"
#include "modules/http_slot.h"
#include "modules/pem.h"

// Its type-checking macros would hide the functions from the table.
#define CURL_DISABLE_TYPECHECK
#include <curl/curl.h>
#include <errno.h>
#include <strings.h>
#include <sys/eventfd.h>
#include <unistd.h>
#undef curl_easy_getinfo
#undef curl_easy_setopt

// clang-format off
#define CURL_FUNCTIONS(X) \
    X(curl_easy_cleanup) X(curl_easy_getinfo) X(curl_easy_init) X(curl_easy_perform) \
    X(curl_easy_reset) X(curl_easy_setopt) X(curl_easy_strerror) X(curl_slist_append) \
    X(curl_slist_free_all)
// clang-format on
DYNAMIC_LIBRARY(curl, "libcurl.so.4", CURL_FUNCTIONS);

#define SET(c, option, value) curl.curl_easy_setopt((c)->slot->handle, CURLOPT_##option, value)
// A larger reply's memory is not kept for the next one.
#define KEPT_BODY_BYTES ((size_t)256 << 10)
#define PARTIAL_CONTENT 206

struct http_client {
    http_slot *slot; // from http_client_await_turn until the request ends
    bool has_sent, connected, lacked_descriptor;
    buffer body;
    buffer head; // the reply's header lines, each ending in a newline
    bool head_ended;
    buffer joined;
    ARRAY(http_client_header) headers;
    const char *overflow; // which part of the reply was too large
    size_t overflow_limit;
    char error[CURL_ERROR_SIZE];
};

http_client *http_client_open(void) {
    return NEW(http_client);
}

void http_client_close(http_client *c) {
    if (!c)
        return;
    if (c->has_sent)
        http_slot_close_oldest();
    buffer_free(&c->body);
    buffer_free(&c->head);
    buffer_free(&c->joined);
    free(c->headers.items);
    free(c);
}

static bool starts_with_any_case(bytes text, const char *prefix) {
    return text.ptr && text.len >= strlen(prefix) &&
           strncasecmp(text.ptr, prefix, strlen(prefix)) == 0;
}

static bool is_named(bytes name, const char *wanted) {
    return name.len == strlen(wanted) && starts_with_any_case(name, wanted);
}

static bool is_token(bytes text) {
    for (size_t i = 0; i < text.len; i++) {
        unsigned char c = text.ptr[i];
        if (c <= ' ' || c >= 0x7F || strchr("\"(),/:;<=>?@[\\]{}", c))
            return false;
    }
    return text.len > 0;
}

static bool has_control(bytes text) {
    for (size_t i = 0; i < text.len; i++)
        if (((unsigned char)text.ptr[i] < ' ' && text.ptr[i] != '\t') || text.ptr[i] == 0x7F)
            return true;
    return false;
}

static bytes trimmed(bytes text) {
    while (text.len && (unsigned char)text.ptr[0] <= ' ')
        text = bytes_after(text, 1);
    while (text.len && (unsigned char)text.ptr[text.len - 1] <= ' ')
        text.len--;
    return text;
}

bool http_client_check(const http_client_request *r, fault *f) {
    if (!starts_with_any_case(r->url, "http://") && !starts_with_any_case(r->url, "https://"))
        return fault_set(f, FAULT_INVALID, "the url must start with http:// or https://");
    if (has_control(r->url) || memchr(r->url.ptr, ' ', r->url.len))
        return fault_set(f, FAULT_INVALID, "the url has a space or a control character");
    if (r->method.ptr && !is_token(r->method))
        return fault_set(f, FAULT_INVALID, "the method must be one word, such as POST");
    if (r->body.len && is_named(r->method, "HEAD"))
        return fault_set(f, FAULT_INVALID, "a HEAD request has no body");
    if (r->key.ptr && !r->certificate.ptr)
        return fault_set(f, FAULT_INVALID, "a key needs its certificate");
    if ((r->ca.ptr || r->certificate.ptr) && !starts_with_any_case(r->url, "https://"))
        return fault_set(f, FAULT_INVALID,
                         "ca and certificate need a url that starts with https://");
    for (size_t i = 0; i < r->header_count; i++) {
        if (!is_token(r->headers[i].name))
            return fault_set(f, FAULT_INVALID, "'%.*s' is not a header name",
                             BYTES_QUOTE(r->headers[i].name));
        if (has_control(r->headers[i].value))
            return fault_set(f, FAULT_INVALID,
                             "the header %.*s has a line break or another control character",
                             BYTES_QUOTE(r->headers[i].name));
    }
    return true;
}

static void add_line(struct curl_slist **lines, const char *line) {
    *lines = curl.curl_slist_append(*lines, line);
    if (!*lines)
        abort(); // out of memory, which the host never survives
}

static struct curl_slist *header_lines(const http_client_request *r) {
    struct curl_slist *lines = NULL;
    buffer line = {0};
    bool may_compress = true;
    for (size_t i = 0; i < r->header_count; i++) {
        bytes name = r->headers[i].name, text = trimmed(r->headers[i].value);
        // A range of a compressed body could not be decompressed.
        may_compress &= !is_named(name, "accept-encoding") && !is_named(name, "range");
        // Only the body decides where the request ends.
        if (is_named(name, "content-length") || is_named(name, "transfer-encoding"))
            continue;
        line.len = 0;
        buffer_append(&line, name);
        buffer_append(&line, text.len ? BYTES(": ") : BYTES(";")); // curl's empty header
        buffer_append(&line, text);
        buffer_put(&line, '\0');
        add_line(&lines, line.ptr);
    }
    buffer_free(&line);
    if (may_compress)
        add_line(&lines, "Accept-Encoding: gzip, deflate");
    // A name alone removes curl's own guess, and leaves the caller's header.
    add_line(&lines, "Content-Type:");
    add_line(&lines, "Expect:");
    return lines;
}

static bool fits(http_client *c, size_t size, size_t limit, const char *part) {
    if (size > limit) {
        c->overflow = part;
        c->overflow_limit = limit;
    }
    return size <= limit;
}

static size_t receive_body(char *data, size_t size, size_t count, void *client) {
    http_client *c = client;
    if (!fits(c, c->body.len + size * count, limits.body_bytes, "body is"))
        return 0;
    buffer_append(&c->body, (bytes){data, size * count});
    return size * count;
}

static size_t receive_header(char *data, size_t size, size_t count, void *client) {
    http_client *c = client;
    bytes line = {data, size * count};
    if (!fits(c, c->head.len + line.len, limits.header_bytes, "headers are"))
        return 0;
    if (bytes_start_with(line, BYTES("HTTP/"))) {
        c->head.len = 0; // what came before belonged to a proxy or to a 1xx reply
        c->head_ended = false;
    } else if (trimmed(line).len == 0) {
        c->head_ended = true;
    } else {
        if (c->head.len && (data[0] == ' ' || data[0] == '\t'))
            c->head.ptr[c->head.len - 1] = ' '; // a folded line
        buffer_append(&c->head, trimmed(line));
        buffer_put(&c->head, '\n');
    }
    return line.len;
}

static void split_headers(http_client *c) {
    c->headers.count = 0;
    for (size_t at = 0, length; at < c->head.len; at += length + 1) {
        char *line = c->head.ptr + at;
        length = (char *)memchr(line, '\n', c->head.len - at) - line;
        size_t colon = 0;
        for (; colon < length && line[colon] != ':'; colon++)
            if (line[colon] >= 'A' && line[colon] <= 'Z')
                line[colon] += 'a' - 'A';
        if (colon < length)
            ARRAY_PUSH(c->headers, (http_client_header){
                                       trimmed((bytes){line, colon}),
                                       trimmed((bytes){line + colon + 1, length - colon - 1})});
    }
}

static void join_repeated_headers(http_client *c) {
    if (c->headers.count == 0)
        return;
    named_bytes_sort(c->headers.items, c->headers.count);
    // The values take less room than their lines did, so the buffer never moves below them.
    buffer_free(&c->joined);
    buffer_grow(&c->joined, c->head.len);
    size_t kept = 0;
    for (size_t i = 0; i < c->headers.count; i++) {
        http_client_header next = c->headers.items[i];
        if (kept && bytes_equal(next.name, c->headers.items[kept - 1].name))
            buffer_append(&c->joined,
                          is_named(next.name, "set-cookie") ? BYTES("\n") : BYTES(", "));
        else
            c->headers.items[kept++] =
                (http_client_header){next.name, {c->joined.ptr + c->joined.len, 0}};
        buffer_append(&c->joined, next.value);
        bytes *whole = &c->headers.items[kept - 1].value;
        whole->len = c->joined.ptr + c->joined.len - whole->ptr;
    }
    c->headers.count = kept;
}

// libcurl could do this, but it fails a reply whose encoding it does not know, and takes one that
// was cut short for whole.
static bool decompress_body(http_client *c, fault *f) {
    labelled_body body = {.content = buffer_bytes(&c->body)};
    for (size_t i = 0; i < c->headers.count; i++)
        if (is_named(c->headers.items[i].name, BODY_ENCODING_PROPERTY))
            body.encoding = c->headers.items[i].value;
    if (!body.content.len || !body_is_compressed(body.encoding))
        return true;
    buffer plain = {0};
    fault why;
    bool sound = body_decompress(body, &plain, &body.content, &why);
    if (plain.ptr) {
        buffer_free(&c->body);
        c->body = plain;
    }
    size_t kept = 0;
    for (size_t i = 0; i < c->headers.count; i++)
        if (!is_named(c->headers.items[i].name, BODY_ENCODING_PROPERTY) &&
            !is_named(c->headers.items[i].name, "content-length"))
            c->headers.items[kept++] = c->headers.items[i];
    c->headers.count = kept;
    return sound || fault_set(f, why.code == FAULT_TOO_LARGE ? why.code : FAULT_UNAVAILABLE,
                              "the reply's body cannot be read: %s", why.text);
}

static void set_method_and_body(http_client *c, const http_client_request *r) {
    // Servers want a Content-Length with these, even of 0.
    if (r->body.len || (r->body.ptr && !r->method.ptr) || is_named(r->method, "POST") ||
        is_named(r->method, "PUT") || is_named(r->method, "PATCH")) {
        SET(c, POSTFIELDSIZE_LARGE, (curl_off_t)r->body.len);
        SET(c, POSTFIELDS, r->body.ptr ? r->body.ptr : "");
    }
    SET(c, NOBODY, (long)is_named(r->method, "HEAD"));
    char *method = memory_text(r->method);
    for (char *p = method; p && *p; p++)
        if (*p >= 'a' && *p <= 'z')
            *p -= 'a' - 'A';
    SET(c, CUSTOMREQUEST, method);
    free(method);
}

static bool is_shortage(int error) {
    return error == EMFILE || error == ENFILE;
}

static curl_socket_t open_socket(void *client, curlsocktype purpose, struct curl_sockaddr *to) {
    (void)purpose;
    http_client *c = client;
    int fd = socket(to->family, to->socktype | SOCK_CLOEXEC, to->protocol);
    c->slot->sockets += fd >= 0;
    c->lacked_descriptor |= fd < 0 && is_shortage(errno);
    return fd;
}

static int close_socket(void *slot, curl_socket_t fd) {
    ((http_slot *)slot)->sockets--;
    return close(fd);
}

// NOLINTNEXTLINE(readability-non-const-parameter): libcurl gives the type
static int note_connected(void *client, char *to, char *from, int to_port, int from_port) {
    (void)to, (void)from, (void)to_port, (void)from_port;
    http_client *c = client;
    c->connected = true;
    http_slot_connected(c->slot);
    return CURL_PREREQFUNC_OK;
}

static void count_sockets(http_client *c) {
    SET(c, OPENSOCKETFUNCTION, open_socket);
    SET(c, OPENSOCKETDATA, c);
    SET(c, CLOSESOCKETFUNCTION, close_socket);
    SET(c, CLOSESOCKETDATA, c->slot);
    SET(c, PREREQFUNCTION, note_connected);
    SET(c, PREREQDATA, c);
}

// Listeners' own files, or the system's limits, can leave less than was counted on. libcurl then
// blames the name, the address or the certificates.
static bool lacked_resources(const http_client *c) {
    if (c->connected)
        return false;
    if (c->lacked_descriptor || strstr(c->error, "thread failed to start"))
        return true;
    int probes[3];
    bool lacking = false;
    for (size_t i = 0; i < COUNT_OF(probes); i++)
        lacking |= (probes[i] = eventfd(0, EFD_CLOEXEC)) < 0 && is_shortage(errno);
    for (size_t i = 0; i < COUNT_OF(probes); i++)
        if (probes[i] >= 0)
            close(probes[i]);
    return lacking;
}

static bool report_shortage(fault *f) {
    return fault_set(f, FAULT_FULL, "the host has no descriptor or thread left for a request");
}

// libcurl reuses a connection only for the same text, so a file that is renewed counts at once.
static bool set_pem(http_client *c, CURLoption option, bytes given, const char *what,
                    bool needs_key, fault *f) {
    if (!given.ptr)
        return true;
    buffer pem = {0};
    bool loaded = pem_load(given, what, option == CURLOPT_SSLKEY_BLOB, &pem, f) &&
                  (!needs_key || pem_has_key(buffer_bytes(&pem)) ||
                   fault_set(f, FAULT_INVALID, "%s holds no private key", what));
    // Without the option, the request would go out with the wrong trust or identity.
    if (loaded && curl.curl_easy_setopt(c->slot->handle, option,
                                        &(struct curl_blob){pem.ptr, pem.len, CURL_BLOB_COPY}))
        loaded = fault_set(f, FAULT_SYSTEM, "libcurl refused the %s", what);
    buffer_free(&pem);
    return loaded;
}

static bool set_tls(http_client *c, const http_client_request *r, fault *f) {
    const char *authorities = r->ca_file ? r->ca_file : getenv("SSL_CERT_FILE");
    if (r->ca.ptr) {
        SET(c, CAINFO, NULL);
        SET(c, CAPATH, NULL);
    } else if (authorities && *authorities) {
        SET(c, CAINFO, authorities);
    }
    return set_pem(c, CURLOPT_CAINFO_BLOB, r->ca, "ca", false, f) &&
           set_pem(c, CURLOPT_SSLCERT_BLOB, r->certificate, "certificate", !r->key.ptr, f) &&
           set_pem(c, CURLOPT_SSLKEY_BLOB, r->key, "key", true, f);
}

static CURLcode perform(http_client *c, const http_client_request *r) {
    count_sockets(c);
    char *url = memory_text(r->url);
    CURLcode code = SET(c, URL, url);
    free(url);
    if (code != CURLE_OK)
        return code;
    if (r->direct)
        SET(c, NOPROXY, "*");
    SET(c, NOSIGNAL, 1L);
    SET(c, TIMEOUT_MS, (long)r->timeout_ms);
    SET(c, USERAGENT, "moonbean/" MOONBEAN_VERSION);
    SET(c, ERRORBUFFER, c->error);
    SET(c, WRITEFUNCTION, receive_body);
    SET(c, WRITEDATA, c);
    SET(c, HEADERFUNCTION, receive_header);
    SET(c, HEADERDATA, c);
    set_method_and_body(c, r);
    struct curl_slist *lines = header_lines(r);
    SET(c, HTTPHEADER, lines);
    code = curl.curl_easy_perform(c->slot->handle);
    SET(c, HTTPHEADER, NULL);
    curl.curl_slist_free_all(lines);
    return code;
}

static bool exchange(http_client *c, const http_client_request *request, http_client_reply *reply,
                     fault *f) {
    if (!http_client_check(request, f))
        return false;
    c->connected = c->lacked_descriptor = false;
    c->error[0] = '\0';
    if (!dynamic_load(&curl_library, f))
        return lacked_resources(c) && report_shortage(f);
    c->slot->close_handle = curl.curl_easy_cleanup;
    if (!c->slot->handle && !(c->slot->handle = curl.curl_easy_init()))
        return fault_set(f, FAULT_SYSTEM, "libcurl could not start");
    if (c->body.capacity > KEPT_BODY_BYTES)
        buffer_free(&c->body);
    c->body.len = c->head.len = 0;
    c->head_ended = false;
    c->overflow = NULL;
    curl.curl_easy_reset(c->slot->handle);
    if (!set_tls(c, request, f))
        return false;

    CURLcode code = perform(c, request);
    if (c->overflow)
        return fault_set(f, FAULT_TOO_LARGE, "the reply's %s over the limit of %zu bytes",
                         c->overflow, c->overflow_limit);
    if (code != CURLE_OK && code != CURLE_URL_MALFORMAT && lacked_resources(c))
        return report_shortage(f);
    if (code != CURLE_OK)
        return fault_set(f, code == CURLE_URL_MALFORMAT ? FAULT_INVALID : FAULT_UNAVAILABLE, "%s",
                         c->error[0] ? c->error : curl.curl_easy_strerror(code));
    long status = 0;
    curl.curl_easy_getinfo(c->slot->handle, CURLINFO_RESPONSE_CODE, &status);
    // libcurl takes a hang-up among the headers for the end of an empty body.
    if (!c->head_ended || status < 200)
        return fault_set(f, FAULT_UNAVAILABLE, "the reply ended before its headers did");
    split_headers(c);
    join_repeated_headers(c);
    if (status != PARTIAL_CONTENT && !decompress_body(c, f))
        return false;
    *reply = (http_client_reply){(int)status, c->headers.items, c->headers.count,
                                 buffer_bytes(&c->body)};
    return true;
}

void http_client_await_turn(http_client *c) {
    if (!c->slot)
        c->slot = http_slot_take();
}

bool http_client_send(http_client *c, const http_client_request *request, http_client_reply *reply,
                      fault *f) {
    http_client_await_turn(c);
    bool replied = exchange(c, request, reply, f);
    http_slot_return(c->slot);
    c->slot = NULL;
    c->has_sent = true;
    return replied;
}
