#include "postgres/pipeline.h"

#include "base/clock.h"
#include "postgres/errand.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/ioctl.h>

#define MOST_OWED 16384
#define MOST_UNSENT_BYTES (1 << 20)
// How long a live server may take to act on a cancellation.
#define CANCEL_MS 1000

static void record(pipeline *p, const pg_error *e) {
    if (p->failure.kind)
        return;
    p->failure = *e;
    p->failure.tag = p->answered < p->owed.count ? p->owed.items[p->answered].tag : p->public.tag;
}

static void forget_row(pipeline *p) {
    pg_rows_free(p->row);
    p->row = NULL;
}

// Returns what libpq has of it, for the caller to finish.
static PGconn *detach(pipeline *p, const pg_error *why) {
    PGconn *conn = p->conn;
    record(p, why);
    forget_row(p);
    p->conn = NULL;
    p->owed.count = p->answered = 0;
    return conn;
}

static void lose(pipeline *p, const char *why) {
    pg_error e;
    pg_error_set(&e, PG_LOST, "lost the connection to %s: %s", p->public.server_name, why);
    libpq.PQfinish(detach(p, &e));
}

typedef struct {
    pg_errand errand;
    PGconn *conn;
    bool answered;
} cancellation;

// The connection stays open meanwhile, or a pooler would not know whose statement is meant.
static void cancel(pg_errand *errand) {
    cancellation *self = CONTAINER_OF(errand, cancellation, errand);
    PGcancel *request = libpq.PQgetCancel(self->conn);
    char problem[256];
    struct pollfd input = {libpq.PQsocket(self->conn), POLLIN, 0};
    self->answered = request && libpq.PQcancel(request, problem, sizeof problem) &&
                     poll(&input, 1, CANCEL_MS) > 0;
    libpq.PQfreeCancel(request);
}

static void end_cancellation(pg_errand *errand) {
    cancellation *self = CONTAINER_OF(errand, cancellation, errand);
    libpq.PQfinish(self->conn);
    free(self);
}

// Returns whether the server took the request within `wait_ms`. The connection is never used again,
// since a late request would hit its next statement.
static bool cancel_and_close(pipeline *p, const pg_error *why, int64_t wait_ms) {
    cancellation *self = NEW(cancellation);
    *self = (cancellation){{.run = cancel, .destroy = end_cancellation}, .conn = detach(p, why)};
    if (!pg_errand_start(&self->errand, &(fault){0}))
        return false;
    bool done = false;
    for (int64_t end_ns = clock_monotonic_ns() + wait_ms * NS_PER_MS;
         !done && clock_monotonic_ns() < end_ns;)
        done = pg_errand_done(&self->errand, true);
    bool answered = done && self->answered;
    pg_errand_drop(&self->errand);
    return answered;
}

void pipeline_abandon(pipeline *p, const pg_error *why) {
    if (pg_busy(&p->public))
        cancel_and_close(p, why, 0);
    else if (p->conn)
        libpq.PQfinish(detach(p, why));
}

static void stop(pipeline *p) {
    pg_error e;
    pg_error_set(&e, PG_STOPPED, "interrupted");
    if (cancel_and_close(p, &e, 2 * CANCEL_MS) || p->failure.kind != PG_STOPPED)
        return;
    uint64_t tag = p->failure.tag;
    pg_error_set(&p->failure, PG_LOST, "%s does not answer", p->public.server_name);
    p->failure.tag = tag;
}

static void take_failure(pipeline *p, const owed_answer *owed, const PGresult *result) {
    pg_error e;
    ExecStatusType status = libpq.PQresultStatus(result);
    if (status == PGRES_FATAL_ERROR) {
        pg_error_read(&e, result);
        if (p->read_only && strcmp(e.code, "READONLY") == 0)
            e.kind = PG_OWN;
        // The tables may have changed since it was prepared. If so, it will work next time.
        bool misfit = e.kind == PG_OWN && bytes_start_with(bytes_of(e.sqlstate), BYTES("42"));
        if (misfit && owed->dated)
            e.kind = PG_CONFLICT;
        p->statements_stale |=
            misfit || strcmp(e.code, "SCHEMA") == 0 || strcmp(e.code, "MISMATCH") == 0;
    } else {
        pg_error_set(&e, PG_OWN, "COPY to or from the client is not supported");
    }
    // Another connection may find a server that is fit for work.
    if (e.kind == PG_LOST || status != PGRES_FATAL_ERROR)
        libpq.PQfinish(detach(p, &e));
    else
        record(p, &e);
}

// Takes the result.
static void take_result(pipeline *p, const owed_answer *owed, PGresult *result) {
    ExecStatusType status = libpq.PQresultStatus(result);
    bool fine = status == PGRES_COMMAND_OK || status == PGRES_TUPLES_OK ||
                status == PGRES_SINGLE_TUPLE || status == PGRES_EMPTY_QUERY;
    if (fine && owed->kind == OWED_ROWS) {
        p->row = result;
    } else if (fine && owed->kind == OWED_RESULT) {
        *owed->result = result;
    } else {
        if (!fine && owed->kind == OWED_FLAG)
            *owed->succeeds = false;
        if (!fine && status != PGRES_PIPELINE_ABORTED)
            take_failure(p, owed, result);
        libpq.PQclear(result);
    }
}

// Takes the answers that libpq has whole, as far as the next row.
static void take_answers(pipeline *p) {
    while (p->answered < p->owed.count && !p->row) {
        const owed_answer *owed = &p->owed.items[p->answered];
        if (owed->kind == OWED_ROWS && !p->begun)
            libpq.PQsetSingleRowMode(p->conn);
        p->begun = true;
        if (libpq.PQisBusy(p->conn))
            return;
        PGresult *result = libpq.PQgetResult(p->conn);
        // Every answer but a sync's ends with a NULL.
        if (result && libpq.PQresultStatus(result) != PGRES_PIPELINE_SYNC) {
            take_result(p, owed, result);
        } else if (result || owed->kind != OWED_SYNC) {
            pg_rows_free(result);
            p->answered++;
            p->begun = false;
        }
        if (p->conn && libpq.PQstatus(p->conn) != CONNECTION_OK)
            lose(p, libpq.PQerrorMessage(p->conn));
        else if (p->conn && p->unreplicated)
            lose(p, "it stopped waiting for its standby to confirm a commit");
    }
    if (p->answered == p->owed.count)
        p->owed.count = p->answered = 0;
}

static void read_input(pipeline *p) {
    p->heard = true;
    if (!libpq.PQconsumeInput(p->conn))
        lose(p, libpq.PQerrorMessage(p->conn));
}

// Waits until the socket can be read, or written if `sending`. Otherwise the connection is lost.
static bool await_socket(pipeline *p, bool sending) {
    const pg_connection *c = &p->public;
    struct pollfd socket = {libpq.PQsocket(p->conn), POLLIN | (sending ? POLLOUT : 0), 0};
    int64_t since_ns = clock_monotonic_ns();
    while (!c->stop || !*c->stop) {
        if (poll(&socket, 1, PG_TICK_MS) > 0)
            return true;
        if (pg_hurried(since_ns) ||
            (c->patience_ms && clock_monotonic_ns() - since_ns > c->patience_ms * NS_PER_MS)) {
            pg_error e;
            pg_error_set(&e, PG_LOST, "%s does not answer", c->server_name);
            // The process may be about to end, and the request with it.
            cancel_and_close(p, &e, CANCEL_MS / 2);
            return false;
        }
    }
    stop(p);
    return false;
}

// What has come since the last row.
typedef struct {
    unsigned reads;
    uint64_t first_mark, bytes;
} gathering;

// libpq would gather a row of any size, and does not say how much it holds. Only TCP counts what
// has passed; for a local socket, what waits to be read is a lower bound.
static bool within_row_limit(pipeline *p, gathering *g) {
    // Most rows come in one read, and are spared the system call.
    if (!p->most_row_bytes || !g->reads++)
        return true;
    struct tcp_info tcp = {0};
    int socket = libpq.PQsocket(p->conn), waiting = 0;
    if (getsockopt(socket, IPPROTO_TCP, TCP_INFO, &tcp, &(socklen_t){sizeof tcp}) == 0) {
        g->first_mark = g->first_mark ? g->first_mark : tcp.tcpi_bytes_received;
        g->bytes = tcp.tcpi_bytes_received - g->first_mark;
    } else if (ioctl(socket, FIONREAD, &waiting) == 0) {
        g->bytes += (uint64_t)waiting;
    }
    if (g->bytes <= p->most_row_bytes)
        return true;
    pg_error e;
    pg_error_set(&e, PG_OWN, ROW_TOO_LARGE);
    e.code = "TOOBIG";
    pipeline_abandon(p, &e);
    return false;
}

// Sends and receives until a row has come, or all is sent and at most `owed` answers are to come.
static void exchange(pipeline *p, size_t owed) {
    gathering gathered = {0};
    for (take_answers(p); p->conn && !p->row; take_answers(p)) {
        int sending = libpq.PQflush(p->conn);
        // Sending reads too, when the server is slow to take it.
        if (p->unsent_bytes)
            take_answers(p);
        if (!p->conn || p->row)
            return;
        if (sending < 0) {
            lose(p, libpq.PQerrorMessage(p->conn));
            return;
        }
        if (!sending)
            p->unsent_bytes = 0;
        if (!sending && p->owed.count - p->answered <= owed)
            return;
        if (await_socket(p, sending) && (sending || within_row_limit(p, &gathered)))
            read_input(p);
    }
}

void pipeline_owe(pipeline *p, int queued, owed_answer answer) {
    if (!queued) {
        lose(p, libpq.PQerrorMessage(p->conn));
        return;
    }
    answer.tag = p->public.tag;
    ARRAY_PUSH(p->owed, answer);
    p->unsynced = answer.kind != OWED_SYNC;
    p->unsent_bytes++;
}

void pipeline_pace(pipeline *p) {
    // The server holds back at most 8 KiB of answers, which is far fewer than half of these.
    if (p->owed.count - p->answered > MOST_OWED)
        exchange(p, MOST_OWED / 2);
    else if (p->unsent_bytes > MOST_UNSENT_BYTES)
        exchange(p, MOST_OWED);
    if (p->answered > MOST_OWED) {
        p->owed.count -= p->answered;
        memmove(p->owed.items, p->owed.items + p->answered, p->owed.count * sizeof *p->owed.items);
        p->answered = 0;
    }
}

void pg_flush(pg_connection *c) {
    pipeline *p = pipeline_of(c);
    if (!p->conn || !p->unsynced)
        return;
    pipeline_owe(p, libpq.PQpipelineSync(p->conn), (owed_answer){.kind = OWED_SYNC});
    // A pooler may now change the session.
    p->unnamed = NULL;
    exchange(p, SIZE_MAX);
}

PGresult *pipeline_next(pipeline *p) {
    forget_row(p);
    pg_flush(&p->public);
    if (!p->row)
        exchange(p, 0);
    return p->row;
}

bool pg_await(pg_connection *c, pg_error *e) {
    pipeline *p = pipeline_of(c);
    while (pipeline_next(p)) {
    }
    if (!p->failure.kind)
        return true;
    *e = p->failure;
    if (p->conn)
        p->failure.kind = PG_FINE;
    return false;
}

bool pg_script(pg_connection *c, const char *sql, pg_error *e) {
    pipeline *p = pipeline_of(c);
    if (!pg_await(c, e))
        return false;
    libpq.PQexitPipelineMode(p->conn);
    pipeline_owe(p, libpq.PQsendQuery(p->conn, sql), (owed_answer){.kind = OWED_OUTCOME});
    p->unsynced = false;
    bool ran = pg_await(c, e);
    if (p->conn)
        libpq.PQenterPipelineMode(p->conn);
    return ran;
}

const pg_error *pg_failure(const pg_connection *c) {
    const pipeline *p = pipeline_of(c);
    return p->failure.kind ? &p->failure : NULL;
}

bool pg_busy(const pg_connection *c) {
    const pipeline *p = pipeline_of(c);
    return p->answered < p->owed.count;
}

bool pg_lost(const pg_connection *c) {
    return !pipeline_of(c)->conn;
}
