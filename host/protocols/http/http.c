#include "protocols/http/http.h"

#include "net/loop.h"
#include "net/port.h"
#include "protocols/http/http_api.h"
#include "protocols/http/http_send.h"
#include "protocols/http/http_server.h"
#include "protocols/http/webhook.h"

#include <semaphore.h>
#include <stdio.h>

#define API_BODY_BYTES (4 << 20)
#define STARTING "the host is starting"
#define STOPPING "the host is stopping"

// Only the loop's thread uses these.
static broker *host_broker;
static char unready[256] = STARTING;     // empty when the host is ready
static const char *no_intake = STARTING; // NULL while sends are taken
static bool stopping;

static http_server *servers[2]; // the second is for webhooks

static void refuse(http_request *r, fault_code code, const char *text) {
    fault f;
    fault_set(&f, code, "%s", text);
    http_refuse_fault(r, &f);
}

// Before the first deployment a topic's subscriptions may not exist, and a message would be lost.
static bool is_taking_messages(http_request *r) {
    if (no_intake)
        refuse(r, FAULT_UNAVAILABLE, no_intake);
    return !no_intake;
}

static void handle_send(http_request *r) {
    if (is_taking_messages(r))
        http_send(r, host_broker);
}

static void handle_webhook(http_request *r) {
    if (is_taking_messages(r))
        webhook_send(r, host_broker);
}

static void handle_quick(http_request *r) {
    http_api_serve(r, false);
}

static void handle_slow(http_request *r) {
    http_api_serve(r, true);
}

static bool is_health_check(const http_request *r) {
    return bytes_equal(r->path, BYTES("/healthz")) || bytes_equal(r->path, BYTES("/readyz"));
}

static void answer_health_check(http_request *r) {
    if (r->method != HTTP_GET && r->method != HTTP_HEAD)
        http_refuse_method(r, "GET, HEAD");
    else if (unready[0] && bytes_equal(r->path, BYTES("/readyz")))
        refuse(r, FAULT_UNAVAILABLE, unready);
    else
        http_respond(r, &(http_response){HTTP_STATUS_OK, BYTES("application/json"),
                                         .body = BYTES("{\"ok\":true}\n")});
}

static bytes without_port(bytes host) {
    const char *colon = memrchr(host.ptr, ':', host.len);
    if (colon && host.ptr[host.len - 1] != ']')
        host.len = (size_t)(colon - host.ptr);
    return host;
}

// With no users, only the address protects the host. A page that has pointed a name of its own at
// this address still has to send that name.
static bool check_host(const http_request *r, fault *f) {
    bytes host = http_header(r, BYTES("host"));
    return !host.ptr || port_is_loopback(without_port(host)) || access_restricted() ||
           fault_set(f, FAULT_DENIED,
                     "the Host header '%.*s' is not loopback: other names need users or "
                     "MOONBEAN_TOKEN",
                     BYTES_QUOTE(host));
}

// Browsers set both headers, and pages can change neither. The scheme is not compared, as a proxy
// may have ended TLS.
static bool is_cross_site(const http_request *r) {
    bytes site = http_header(r, BYTES("sec-fetch-site"));
    if (site.ptr)
        return !bytes_equal(site, BYTES("same-origin")) && !bytes_equal(site, BYTES("none"));
    bytes origin = http_header(r, BYTES("origin"));
    if (!origin.ptr)
        return false;
    http_take_until(&origin, '/');
    http_take_until(&origin, '/');
    return !origin.len || !http_token_is(origin, http_header(r, BYTES("host")));
}

static bool check_site(const http_request *r, fault *f) {
    // Another site may link to the console, whose page is the same for everybody.
    bool follows_link = r->method == HTTP_GET && bytes_equal(r->path, BYTES("/")) &&
                        bytes_equal(http_header(r, BYTES("sec-fetch-dest")), BYTES("document"));
    return follows_link || !is_cross_site(r) ||
           fault_set(f, FAULT_DENIED, "a page from another site may not use this host");
}

static bool log_in(http_request *r) {
    bytes token = http_credentials(r, BYTES("Bearer"));
    fault f;
    r->trusted = access_login(&r->pass, token, &f);
    if (r->trusted)
        return true;
    http_refuse(r, HTTP_STATUS_UNAUTHORIZED, fault_name(FAULT_DENIED),
                token.ptr ? f.text
                          : "a token is needed: send the header Authorization: Bearer TOKEN",
                BYTES("WWW-Authenticate: Bearer realm=\"moonbean\"\r\n"));
    return false;
}

static void admit_send(http_request *r) {
    bytes coding = http_header(r, BYTES("content-encoding"));
    fault f;
    if (r->method != HTTP_POST)
        http_refuse_method(r, "POST");
    else if (!http_send_admit(r, &f))
        http_refuse_fault(r, &f);
    else if (coding.len && !http_token_is(coding, BYTES("identity")))
        http_refuse(r, HTTP_STATUS_UNSUPPORTED_MEDIA_TYPE, fault_name(FAULT_INVALID),
                    "a body is stored as it is, so it may have no Content-Encoding", NO_BYTES);
    else if (is_taking_messages(r))
        r->handle = handle_send;
}

static void admit_api(http_request *r) {
    bool quick = bytes_equal(r->path, BYTES("/api/status")) ||
                 bytes_equal(r->path, BYTES("/api/info")) ||
                 bytes_equal(r->path, BYTES("/metrics"));
    r->handle = quick ? handle_quick : handle_slow;
    r->body_limit = API_BODY_BYTES;
}

static void admit(http_request *r) {
    fault f;
    if (!check_host(r, &f) || !check_site(r, &f)) {
        http_refuse_fault(r, &f);
    } else if (http_send_is_path(r->path)) {
        if (log_in(r))
            admit_send(r);
    } else if (is_health_check(r)) {
        answer_health_check(r);
    } else if (bytes_start_with(r->path, BYTES("/api/")) ||
               bytes_equal(r->path, BYTES("/metrics"))) {
        if (log_in(r))
            admit_api(r);
    } else if (r->method == HTTP_GET || r->method == HTTP_HEAD) {
        r->handle = handle_quick; // the console's files, which need no token
    } else {
        fault_set(&f, FAULT_NOT_FOUND,
                  "there is nothing at %.*s: messages go to /queue/NAME or /topic/NAME",
                  BYTES_QUOTE(r->path));
        http_refuse_fault(r, &f);
    }
}

// A browser names the origin of every POST, and says which GETs a page has made. Its origin has a
// scheme or is "null", where a CloudEvents sender's is a bare name.
static bool is_from_page(const http_request *r) {
    bytes site = http_header(r, BYTES("sec-fetch-site")), origin = http_header(r, BYTES("origin"));
    return (site.ptr && !bytes_equal(site, BYTES("none"))) || bytes_equal(origin, BYTES("null")) ||
           (origin.ptr && memchr(origin.ptr, ':', origin.len));
}

// Any Host is welcome, since a tunnel or proxy brings webhooks under a public name.
static void admit_webhook(http_request *r) {
    if (is_from_page(r))
        refuse(r, FAULT_DENIED, "a web page may not call a webhook");
    else if (webhook_admit(r) && is_taking_messages(r))
        r->handle = handle_webhook;
}

static void start_server(void *argument) {
    const http_options *options = argument;
    host_broker = options->broker;
    if (!options->webhooks)
        http_api_open(options->broker, options->pool);
    http_server_start(servers[options->webhooks]);
}

const char *http_listen(const http_options *options, fault *f) {
    if (servers[options->webhooks]) {
        fault_set(f, FAULT_CONFLICT, "cannot listen on %s: that way in is open", options->url);
        return NULL;
    }
    if (!loop_hold(f))
        return NULL;
    http_server_options wanted = {.url = options->url,
                                  .anonymous = options->webhooks,
                                  .max_connections = options->max_connections,
                                  .stall_timeout_ms = options->stall_timeout_ms,
                                  .admit = options->webhooks ? admit_webhook : admit};
    http_server *s = servers[options->webhooks] = http_server_open(&wanted, f);
    if (!s) {
        loop_release();
        return NULL;
    }
    loop_call(start_server, (void *)options);
    return http_server_url(s);
}

void http_configure(void (*change)(void *), void *argument) {
    if (servers[0] || servers[1])
        loop_call(change, argument);
    else
        change(argument);
}

static void set_ready(void *reason) {
    if (stopping)
        return;
    snprintf(unready, sizeof unready, "%s", reason ? (const char *)reason : "");
    no_intake = NULL;
}

void http_set_ready(const char *reason) {
    http_configure(set_ready, (void *)reason);
}

static void quiesce(void *unused) {
    (void)unused;
    stopping = true;
    no_intake = memcpy(unready, STOPPING, sizeof STOPPING);
    http_api_stop();
}

void http_quiesce(void) {
    http_configure(quiesce, NULL);
}

typedef struct {
    http_server *server;
    sem_t done;
} closing;

static void closed(void *argument) {
    sem_post(&((closing *)argument)->done);
}

static void close_server(void *argument) {
    http_server_close(((closing *)argument)->server, closed, argument);
}

void http_close(void) {
    http_quiesce();
    for (size_t i = 0; i < COUNT_OF(servers); i++) {
        closing c = {.server = servers[i]};
        if (!c.server)
            continue;
        sem_init(&c.done, 0, 0);
        loop_call(close_server, &c);
        while (sem_wait(&c.done) != 0) {
        }
        sem_destroy(&c.done);
        servers[i] = NULL;
        http_api_close();
        loop_release();
    }
    webhook_replace((webhook_list){0});
}
