#include "protocols/http/http_server.h"

#include "base/limit.h"
#include "net/loop.h"
#include "net/port.h"
#include "net/stranger.h"
#include "net/stream.h"
#include "protocols/http/http_budget.h"
#include "protocols/http/http_head.h"
#include "protocols/http/http_output.h"
#include "protocols/http/http_response.h"

#include <limits.h>
#include <utlist.h>

#define READ_BYTES 65536
// A body must grow by this much in each stall timeout.
#define BODY_STEP_BYTES HTTP_BUDGET_STEP_BYTES
// A stranger needs room among the bodies for one that it announces as larger than this.
#define SMALL_BODY_BYTES 16384
// A stranger that has room for a body dawdles unless it keeps sending one part in this many.
#define BODY_PARTS 8
// Room for the request line and HTTP's own headers, beside a message's.
#define HEAD_SLACK_BYTES 8192
// Longer than the minute after which load balancers drop idle connections, so that they close
// first.
#define IDLE_STALL_TIMEOUTS 3
#define CLOSING_TIMEOUT_MS 1000

typedef enum {
    PHASE_IDLE,      // between requests
    PHASE_HEAD,      // reading the request line and headers
    PHASE_BODY,      // admitted, and reading the body
    PHASE_HANDLING,  // the handler has the request, so the connection must not be freed
    PHASE_ANSWERED,  // writing the response
    PHASE_LINGERING, // discarding input, as closing with input unread would destroy the response
} phase;

typedef struct connection {
    http_request request;
    http_server *server;
    stream stream;
    stranger stranger;
    struct event *readable, *writable, *timer;
    http_parser parser;
    http_head head;
    buffer input;
    size_t input_used;
    http_output output;
    phase phase;
    bool keep_alive;
    bool whole;   // all of the request has been read
    bool ended;   // no more input will come
    bool broken;  // nothing more can be written either
    bool driving; // `drive` is on the stack, and will pick up whatever changes
    void (*abandon)(http_request *r);
    size_t body_room;   // what a stranger has asked for; 0 while its body is small
    size_t uncommitted; // the size of a body that the handler has made into a message
    http_charge charge;
    struct connection *prev, *next;
} connection;

struct http_server {
    http_server_options options;
    port *port;
    connection *connections;
    http_budget budget;
    void (*closed)(void *); // set while it is closing
    void *closed_argument;
};

static void drive(connection *c);

static void allow_stalls(connection *c, int count) {
    const http_server *s = c->server;
    loop_arm(c->timer, s->closed ? CLOSING_TIMEOUT_MS : count * s->options.stall_timeout_ms);
}

static bool is_held_back(const connection *c) {
    return c->phase == PHASE_BODY && http_budget_holds_back(&c->server->budget, &c->charge);
}

static void watch(struct event *event, bool wanted) {
    if (wanted == (event_pending(event, EV_READ | EV_WRITE, NULL) != 0))
        return;
    if (wanted)
        event_add(event, NULL);
    else
        event_del(event);
}

// Reading stays on while a request is handled, which saves system calls and notices a peer that
// leaves. It stops once input is waiting.
static void watch_socket(connection *c) {
    watch(c->readable, !c->ended && !c->input.len && !is_held_back(c) && !c->stranger.waiting);
    watch(c->writable,
          !c->broken && (c->output.text.len || (c->stream.needs_write && !c->stranger.waiting)));
}

static void reserve_body(connection *c, size_t size) {
    c->body_room = size;
    stranger_reserve_body(&c->stranger, size);
}

static bool crosses_step(size_t size, size_t added, size_t step) {
    return size % step < added;
}

static void charge_stranger(connection *c, size_t added) {
    size_t size = c->request.body.len;
    if (crosses_step(size, added, BODY_STEP_BYTES))
        allow_stalls(c, 1);
    if (!c->body_room && size > BODY_STEP_BYTES) // it is chunked, so its size is unknown
        reserve_body(c, c->request.body_limit);
    else if (c->body_room && crosses_step(size, added, c->body_room / BODY_PARTS + 1))
        stranger_advance(&c->stranger);
}

static void report_memory(connection *c) {
    const http_request *r = &c->request;
    size_t body_bytes = r->body.capacity + c->uncommitted;
    c->stranger.busy = c->phase == PHASE_HANDLING && !c->abandon;
    stranger_hold(&c->stranger, c->stream.tls_bytes + c->input.capacity +
                                    http_output_capacity(&c->output) +
                                    http_head_bytes(&c->head, r) + body_bytes);
}

static void discharge(connection *c) {
    http_budget *budget = &c->server->budget;
    if (!http_budget_release(budget, &c->charge))
        return;
    for (http_charge *charge = budget->charges; charge; charge = charge->next) {
        connection *other = CONTAINER_OF(charge, connection, charge);
        if (other->phase == PHASE_BODY && !event_pending(other->readable, EV_READ, NULL)) {
            allow_stalls(other, 1);
            watch_socket(other);
        }
    }
}

void http_respond_taking(http_request *r, const http_response *response, buffer *body) {
    connection *c = CONTAINER_OF(r, connection, request);
    c->keep_alive = c->keep_alive && c->whole && !c->server->closed;
    bytes kept = c->parser.http_minor == 0 ? BYTES("keep-alive") : NO_BYTES;
    http_response_write_head(&c->output.text, response, c->keep_alive ? kept : BYTES("close"));
    if (r->method != HTTP_HEAD)
        http_output_add_body(&c->output, response->body, body);
    buffer_free(body);
    c->phase = PHASE_ANSWERED;
    c->abandon = NULL;
    drive(c);
}

void http_respond(http_request *r, const http_response *response) {
    http_respond_taking(r, response, &(buffer){0});
}

void http_on_abandon(http_request *r, void (*abandon)(http_request *r)) {
    connection *c = CONTAINER_OF(r, connection, request);
    c->abandon = abandon;
    discharge(c);
    c->uncommitted = 0;
    stranger_rest(&c->stranger);
    drive(c);
}

static int on_message_begin(http_parser *parser) {
    connection *c = parser->data;
    c->phase = PHASE_HEAD;
    allow_stalls(c, 1);
    return 0;
}

static int on_url(http_parser *parser, const char *at, size_t length) {
    http_head_add_target(&((connection *)parser->data)->head, (bytes){at, length});
    return 0;
}

// A chunked body's trailers come here too, and are ignored.
static int on_header_field(http_parser *parser, const char *at, size_t length) {
    connection *c = parser->data;
    if (c->phase == PHASE_HEAD)
        http_head_add_name(&c->head, (bytes){at, length});
    return 0;
}

static int on_header_value(http_parser *parser, const char *at, size_t length) {
    connection *c = parser->data;
    if (c->phase == PHASE_HEAD)
        http_head_add_value(&c->head, (bytes){at, length});
    return 0;
}

static void admit(connection *c, uint64_t announced_bytes) {
    http_request *r = &c->request;
    bytes coding = http_header(r, BYTES("transfer-encoding"));
    bytes expectation = http_header(r, BYTES("expect"));
    if (coding.ptr && !http_token_is(coding, BYTES("chunked"))) {
        c->whole = false;
        http_refuse(r, HTTP_STATUS_NOT_IMPLEMENTED, "invalid",
                    "the only Transfer-Encoding that is understood is chunked", NO_BYTES);
        return;
    }
    c->server->options.admit(r);
    if (r->trusted)
        stranger_leave(&c->stranger);
    if (c->phase == PHASE_ANSWERED)
        return;
    c->phase = PHASE_BODY;
    if (announced_bytes > r->body_limit) {
        http_refuse_size(r);
        return;
    }
    if (stranger_is(&c->stranger) && announced_bytes > SMALL_BODY_BYTES)
        reserve_body(c, announced_bytes);
    if (!c->whole && c->parser.http_minor && http_token_is(expectation, BYTES("100-continue")))
        buffer_append(&c->output.text, BYTES("HTTP/1.1 100 Continue\r\n\r\n"));
}

static int on_headers_complete(http_parser *parser) {
    connection *c = parser->data;
    uint64_t announced_bytes = parser->flags & F_CONTENTLENGTH ? parser->content_length : 0;
    c->request.method = parser->method;
    c->keep_alive = http_should_keep_alive(parser);
    c->whole = !announced_bytes && !(parser->flags & F_CHUNKED);
    fault f;
    if (http_head_finish(&c->head, parser, &c->request, &f)) {
        admit(c, announced_bytes);
    } else {
        c->whole = false;
        http_refuse_fault(&c->request, &f);
    }
    if (c->phase == PHASE_ANSWERED && !c->whole)
        http_parser_pause(parser, 1);
    return 0;
}

static int on_body(http_parser *parser, const char *at, size_t length) {
    connection *c = parser->data;
    if (length > c->request.body_limit - c->request.body.len) {
        http_refuse_size(&c->request);
        http_parser_pause(parser, 1);
    } else {
        buffer *body = &c->request.body;
        // Doubling would overrun the room, and leave the smaller blocks behind.
        if (!c->stranger.waiting && body->capacity < c->body_room)
            *body = (buffer){memory_resize(body->ptr, c->body_room), body->len, c->body_room};
        buffer_append(body, (bytes){at, length});
        if (stranger_is(&c->stranger))
            charge_stranger(c, length);
        else if (http_budget_charge(&c->server->budget, &c->charge, body->len))
            allow_stalls(c, 1);
    }
    return 0;
}

static int on_message_complete(http_parser *parser) {
    connection *c = parser->data;
    http_parser_pause(parser, 1);
    if (c->phase == PHASE_BODY) {
        c->whole = true;
        c->phase = PHASE_HANDLING;
        c->uncommitted = c->request.body.len;
        c->request.handle(&c->request);
    }
    return 0;
}

static void parse(connection *c) {
    static const http_parser_settings callbacks = {
        .on_message_begin = on_message_begin,
        .on_url = on_url,
        .on_header_field = on_header_field,
        .on_header_value = on_header_value,
        .on_headers_complete = on_headers_complete,
        .on_body = on_body,
        .on_message_complete = on_message_complete,
    };
    bytes rest = bytes_after(buffer_bytes(&c->input), c->input_used);
    c->input_used += http_parser_execute(&c->parser, &callbacks, rest.ptr, rest.len);
    enum http_errno error = HTTP_PARSER_ERRNO(&c->parser);
    if (error == HPE_OK || error == HPE_PAUSED)
        return;
    c->whole = false;
    http_refuse_malformed(&c->request, error);
}

static void clear_request(connection *c) {
    http_request *r = &c->request;
    discharge(c);
    http_buffer_empty(&r->body);
    c->body_room = c->uncommitted = 0;
    stranger_rest(&c->stranger);
    http_head_clear(&c->head);
    free(r->headers.items);
    *r = (http_request){.body = r->body};
    c->whole = false;
    http_parser_init(&c->parser, HTTP_REQUEST);
}

// Follows the last byte of a response.
static void finish_request(connection *c) {
    bool all_read = c->whole && c->input_used == c->input.len;
    clear_request(c);
    c->phase = c->keep_alive ? PHASE_IDLE : PHASE_LINGERING;
    allow_stalls(c, c->keep_alive ? IDLE_STALL_TIMEOUTS : 1);
    if (!c->keep_alive) {
        stream_shut(&c->stream);
        c->ended = c->ended || all_read;
    }
}

static void flush(connection *c) {
    if (!c->output.text.len || c->broken)
        return;
    ssize_t sent = http_output_write(&c->output, &c->stream);
    if (sent < 0)
        c->broken = c->ended = true;
    else if (c->output.text.len && (sent || !event_pending(c->writable, EV_WRITE, NULL)))
        allow_stalls(c, 1);
}

// Does one thing that needs no waiting, and returns whether there was any.
static bool step(connection *c) {
    flush(c);
    if (c->phase == PHASE_HANDLING && c->abandon && (c->ended || c->server->closed))
        c->abandon(&c->request);
    else if (c->phase == PHASE_ANSWERED && !c->output.text.len)
        finish_request(c);
    else if (c->phase < PHASE_HANDLING && c->input_used < c->input.len && !c->broken)
        parse(c);
    else
        return false;
    return true;
}

static void finish_closing(http_server *s) {
    if (!s->closed || s->connections)
        return;
    port_close(s->port);
    s->closed(s->closed_argument);
    free(s);
}

static void destroy(connection *c) {
    http_server *s = c->server;
    stranger_leave(&c->stranger);
    clear_request(c);
    event_free(c->readable);
    event_free(c->writable);
    event_free(c->timer);
    stream_close(&c->stream);
    http_head_free(&c->head);
    buffer_free(&c->request.body);
    buffer_free(&c->input);
    http_output_free(&c->output);
    DL_DELETE(s->connections, c);
    free(c);
    port_forget(s->port);
    finish_closing(s);
}

// Takes the connection as far as it can go, and may free it.
static void drive(connection *c) {
    if (c->driving)
        return;
    c->driving = true;
    while (step(c)) {
    }
    c->driving = false;
    if (c->input_used == c->input.len || c->phase == PHASE_LINGERING) {
        c->input_used = 0;
        http_buffer_empty(&c->input);
    }
    bool owes_answer = c->phase == PHASE_HANDLING || (c->phase == PHASE_ANSWERED && !c->broken);
    if (!owes_answer && (c->ended || (c->server->closed && c->phase != PHASE_LINGERING))) {
        destroy(c);
        return;
    }
    if (stranger_is(&c->stranger))
        report_memory(c);
    watch_socket(c);
}

static void on_socket(evutil_socket_t socket, short events, void *user) {
    (void)socket;
    connection *c = user;
    if ((events & EV_READ || c->stream.needs_write) &&
        stranger_may_read(&c->stranger, &c->stream)) {
        static char chunk[READ_BYTES];
        fault f;
        ssize_t got = stream_read(&c->stream, chunk, sizeof chunk, &f);
        if (got < 0)
            c->ended = true;
        else
            buffer_append(&c->input, (bytes){chunk, (size_t)got});
    }
    drive(c);
}

static void on_timeout(evutil_socket_t socket, short events, void *user) {
    (void)socket, (void)events;
    connection *c = user;
    if (c->phase == PHASE_HANDLING || is_held_back(c))
        return;
    if (c->phase == PHASE_HEAD || c->phase == PHASE_BODY)
        http_refuse(&c->request, HTTP_STATUS_REQUEST_TIMEOUT, "timeout",
                    "the request arrived too slowly, and nothing was sent", NO_BYTES);
    else
        destroy(c);
}

static void on_resumed(stranger *s) {
    connection *c = CONTAINER_OF(s, connection, stranger);
    allow_stalls(c, 1);
    drive(c);
}

// Its last words get one try.
static void on_evicted(stranger *s, const fault *why) {
    connection *c = CONTAINER_OF(s, connection, stranger);
    c->driving = true;
    if (c->phase == PHASE_HEAD || c->phase == PHASE_BODY)
        http_refuse_fault(&c->request, why);
    else if (c->abandon)
        c->abandon(&c->request);
    flush(c);
    destroy(c);
}

static void accept_connection(void *user, int socket) {
    static const stranger_handlers as_stranger = {on_resumed, on_evicted};
    http_server *s = user;
    connection *c = NEW(connection);
    c->server = s;
    c->stream = stream_accept(socket, port_uses_tls(s->port));
    c->readable = event_new(loop_base(), socket, EV_READ | EV_PERSIST, on_socket, c);
    c->writable = event_new(loop_base(), socket, EV_WRITE | EV_PERSIST, on_socket, c);
    c->timer = evtimer_new(loop_base(), on_timeout, c);
    c->parser.data = c;
    http_parser_init(&c->parser, HTTP_REQUEST);
    DL_APPEND(s->connections, c);
    stranger_arrive(&c->stranger, &as_stranger, s->port);
    allow_stalls(c, 1);
    drive(c);
}

http_server *http_server_open(const http_server_options *options, fault *f) {
    http_server *s = NEW(http_server);
    s->options = *options;
    s->port = port_open(&(port_options){.url = options->url,
                                        .scheme = "http",
                                        .tls_scheme = "https",
                                        .anonymous = options->anonymous,
                                        .max_connections = options->max_connections,
                                        .accept = accept_connection,
                                        .user = s},
                        f);
    if (s->port)
        return s;
    free(s);
    return NULL;
}

void http_server_start(http_server *s) {
    size_t head_bytes = limits.header_bytes + HEAD_SLACK_BYTES;
    http_parser_set_max_header_size(head_bytes < INT_MAX ? head_bytes : INT_MAX);
    port_start(s->port);
}

const char *http_server_url(const http_server *s) {
    return port_url(s->port);
}

void http_server_close(http_server *s, void (*closed)(void *), void *argument) {
    port_stop(s->port);
    s->closed = closed;
    s->closed_argument = argument;
    if (!s->connections) {
        finish_closing(s);
        return;
    }
    // The server goes with its last connection, so the loop must not look at it again.
    for (connection *c = s->connections, *next; c; c = next) {
        next = c->next;
        allow_stalls(c, 1);
        drive(c);
    }
}
