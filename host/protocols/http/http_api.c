#include "protocols/http/http_api.h"

#include "base/clock.h"
#include "base/lock.h"
#include "base/log.h"
#include "base/thread.h"
#include "net/loop.h"
#include "runtime/runtime.h"

#include <sched.h>
#include <stdatomic.h>
#include <time.h>
#include <utlist.h>

#define IDLE_NS (30000 * NS_PER_MS)
// A state that a large answer has swollen is replaced.
#define STATE_KEPT_KIB 8192

#define PAGE_HEADERS                                                                               \
    "Cache-Control: no-store\r\n"                                                                  \
    "Referrer-Policy: no-referrer\r\n"                                                             \
    "Content-Security-Policy: default-src 'none'; script-src 'self'; style-src 'self'; "           \
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "                    \
    "frame-ancestors 'none'; require-trusted-types-for 'script'\r\n"

// The loop leaves a request alone until it is answered, so a thread may read it meanwhile.
typedef struct job {
    http_request *request;
    loop_task answer;
    buffer scratch;
    // The result: the methods that are allowed, or else a body; but a failure unless `served`.
    bool served;
    fault failure;
    char *allow, *content_type;
    buffer body;
    int64_t rested_at_ns; // on the thread's processor clock; 0 before the first rest
    struct job *prev, *next;
} job;

typedef struct {
    job *waiting;
    size_t waiting_count, threads, idle, most_threads;
    pthread_cond_t work;
} thread_pool;

static broker *host_broker;
static void *host_pool;
static atomic_bool stopping;
static atomic_int long_jobs; // those that take rests

static ranked_lock lock = RANKED_LOCK(LOCK_LEAF); // guards what follows
static pthread_cond_t thread_ended = PTHREAD_COND_INITIALIZER;
static thread_pool quick_threads = {.most_threads = 2, .work = PTHREAD_COND_INITIALIZER};
static thread_pool slow_threads = {.most_threads = 4, .work = PTHREAD_COND_INITIALIZER};
static bool closing;
// Each thread that ends joins the one that ended before it, and http_api_close joins the last.
static pthread_t last_ended;
static bool has_ended;

static int allows(lua_State *L) {
    static const char *const names[] = {"send", "consume", "administer", NULL};
    http_request *r = lua_touserdata(L, lua_upvalueindex(1));
    access_action action = (access_action)luaL_checkoption(L, 1, NULL, names);
    bytes destination = lua_isnoneornil(L, 2) ? NO_BYTES : runtime_check_bytes(L, 2);
    fault f;
    if (!access_allows(&r->pass, action, destination, &f))
        return runtime_push_fault(L, &f);
    lua_pushboolean(L, true);
    return 1;
}

static int is_stopping(lua_State *L) {
    lua_pushboolean(L, stopping);
    return 1;
}

static int write_body(lua_State *L) {
    job *j = lua_touserdata(L, lua_upvalueindex(1));
    for (int index = 1; index <= lua_gettop(L); index++)
        buffer_append(&j->body, runtime_check_bytes(L, index));
    return 0;
}

// A lower priority would not do: these threads take locks that the committing thread needs.
static int rest(lua_State *L) {
    job *j = lua_touserdata(L, lua_upvalueindex(1));
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    int64_t used_ns = used.tv_sec * 1000 * NS_PER_MS + used.tv_nsec + 1;
    if (!j->rested_at_ns)
        long_jobs++;
    int others = long_jobs - 1;
    if (j->rested_at_ns && others)
        clock_sleep_ns((used_ns - j->rested_at_ns) * others);
    else
        sched_yield();
    j->rested_at_ns = used_ns;
    return 0;
}

static void set_closure(lua_State *L, const char *name, lua_CFunction function, void *upvalue) {
    lua_pushlightuserdata(L, upvalue);
    lua_pushcclosure(L, function, 1);
    lua_setfield(L, -2, name);
}

// A moonbean.ApiRequest.
static void push_request(lua_State *L, job *j) {
    http_request *r = j->request;
    lua_newtable(L);
    runtime_set_bytes(L, "method", bytes_of(http_method_str(r->method)));
    runtime_set_bytes(L, "path", r->path);
    runtime_set_bytes(L, "body", buffer_bytes(&r->body));
    lua_newtable(L);
    bytes query = r->query;
    http_pair parameter;
    for (int index = 1; http_next_parameter(&query, &j->scratch, &parameter); index++) {
        lua_newtable(L);
        runtime_set_bytes(L, "name", parameter.name);
        runtime_set_bytes(L, "value", parameter.value);
        lua_rawseti(L, -2, index);
    }
    lua_setfield(L, -2, "query");
    lua_pushlightuserdata(L, host_broker);
    lua_setfield(L, -2, "broker");
    lua_pushlightuserdata(L, host_pool);
    lua_setfield(L, -2, "pool");
    set_closure(L, "allows", allows, r);
    set_closure(L, "write", write_body, j);
    set_closure(L, "rest", rest, j);
    lua_pushcfunction(L, is_stopping);
    lua_setfield(L, -2, "stopping");
}

static void read_response(lua_State *L, int index, job *j) {
    const char *error = runtime_field_string(L, index, "error", NULL);
    if (error) {
        bytes name = bytes_of(runtime_field_string(L, index, "code", NULL));
        fault_set(&j->failure, fault_named(name, FAULT_SYSTEM), "%s", error);
    }
    j->allow = memory_text(bytes_of(runtime_field_string(L, index, "allow", NULL)));
    j->content_type = memory_text(bytes_of(runtime_field_string(L, index, "type", NULL)));
    lua_getfield(L, index, "body");
    if (!lua_isnil(L, -1))
        buffer_append(&j->body, runtime_check_bytes(L, -1));
    j->served = !error;
}

static int serve(lua_State *L) {
    job *j = lua_touserdata(L, 1);
    lua_getglobal(L, "require");
    if (lua_isnil(L, -1)) {
        runtime_open(L);
        lua_getglobal(L, "require");
    }
    lua_pushliteral(L, "moonbean.host.api");
    lua_call(L, 1, 1);
    lua_getfield(L, -1, "serve");
    push_request(L, j);
    lua_call(L, 1, 1);
    read_response(L, lua_gettop(L), j);
    return 0;
}

// Returns the state to use next time, or NULL.
static lua_State *run(lua_State *L, job *j) {
    if (!L && !(L = luaL_newstate()))
        abort();
    bool served = lua_cpcall(L, serve, j) == 0;
    if (!served) {
        log_error("%.*s failed: %s", BYTES_QUOTE(j->request->path), lua_tostring(L, -1));
        fault_set(&j->failure, FAULT_SYSTEM, "the request failed; the host's log says why");
    }
    long_jobs -= j->rested_at_ns != 0;
    loop_post(&j->answer);
    if (served && lua_gc(L, LUA_GCCOUNT, 0) <= STATE_KEPT_KIB)
        return L;
    lua_close(L);
    return NULL;
}

// The next job, or NULL once the thread has been idle for long. Call it with the lock held.
static job *await_job(thread_pool *pool) {
    int64_t deadline_ns = clock_monotonic_ns() + IDLE_NS;
    pool->idle++;
    while (!pool->waiting && !closing && clock_monotonic_ns() < deadline_ns)
        lock_wait_until(&pool->work, &lock, deadline_ns);
    pool->idle--;
    job *j = pool->waiting;
    if (j) {
        DL_DELETE(pool->waiting, j);
        pool->waiting_count--;
    }
    return j;
}

static void *work(void *argument) {
    thread_pool *pool = argument;
    lua_State *L = NULL;
    lock_take(&lock);
    for (job *j; (j = await_job(pool));) {
        lock_drop(&lock);
        L = run(L, j);
        lock_take(&lock);
    }
    pthread_t earlier = last_ended;
    bool joins = has_ended;
    last_ended = pthread_self();
    has_ended = true;
    pool->threads--;
    pthread_cond_signal(&thread_ended);
    lock_drop(&lock);
    if (L)
        lua_close(L);
    if (joins)
        pthread_join(earlier, NULL);
    return NULL;
}

static void answer(loop_task *task) {
    job *j = CONTAINER_OF(task, job, answer);
    if (!j->served)
        http_refuse_fault(j->request, &j->failure);
    else if (j->allow)
        http_refuse_method(j->request, j->allow);
    else
        http_respond_taking(j->request,
                            &(http_response){HTTP_STATUS_OK, bytes_of(j->content_type),
                                             BYTES(PAGE_HEADERS), buffer_bytes(&j->body)},
                            &j->body);
    buffer_free(&j->scratch);
    buffer_free(&j->body);
    free(j->allow);
    free(j->content_type);
    free(j);
}

void http_api_open(broker *b, void *pool) {
    host_broker = b;
    host_pool = pool;
}

// A new thread inherits the loop's signal mask, so it takes no signals either.
void http_api_serve(http_request *r, bool slow) {
    job *j = NEW(job);
    j->request = r;
    j->answer.run = answer;
    thread_pool *pool = slow ? &slow_threads : &quick_threads;
    lock_take(&lock);
    if (pool->waiting_count >= pool->idle && pool->threads < pool->most_threads)
        pool->threads += thread_start(THREAD_API, work, pool, &(pthread_t){0}, &(fault){0});
    if (pool->threads) {
        DL_APPEND(pool->waiting, j);
        pool->waiting_count++;
        pthread_cond_signal(&pool->work);
    } else {
        fault_set(&j->failure, FAULT_UNAVAILABLE, "the host cannot start another thread");
        loop_post(&j->answer);
    }
    lock_drop(&lock);
}

void http_api_stop(void) {
    stopping = true;
}

void http_api_close(void) {
    lock_take(&lock);
    closing = true;
    pthread_cond_broadcast(&quick_threads.work);
    pthread_cond_broadcast(&slow_threads.work);
    while (quick_threads.threads || slow_threads.threads)
        lock_wait(&thread_ended, &lock);
    bool joins = has_ended;
    has_ended = false;
    lock_drop(&lock);
    if (joins)
        pthread_join(last_ended, NULL);
}
