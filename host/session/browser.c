#include "session/browser.h"

#include "base/memory.h"
#include "broker/walk.h"

#define STEP_MESSAGES 64
#define STEP_BYTES ((size_t)256 << 10)

struct browser {
    broker *broker;
    walk walk;
    ARRAY(delivery) found; // by the last step, each with a copy of its message
    size_t shown, found_bytes;
};

static void visit(void *user, const message *m, unsigned attempts, message_state state) {
    browser *self = user;
    if (state != STATE_WAITING && state != STATE_RETRYING && state != STATE_IN_FLIGHT)
        return;
    message *copy = memcpy(memory_alloc(m->size), m, m->size);
    ARRAY_PUSH(self->found, (delivery){copy, attempts + 1, .redelivered = attempts > 0});
    self->found_bytes += m->size;
    if (self->found_bytes >= STEP_BYTES)
        self->walk.limit = 0;
}

static void forget_found(browser *self) {
    for (size_t i = 0; i < self->found.count; i++)
        free((message *)self->found.items[i].message);
    self->found.count = self->shown = self->found_bytes = 0;
}

browser *browser_open(broker *b, const char *queue, bytes selector_text, fault *f) {
    selector *compiled = selector_compile(selector_text, f);
    if (!compiled)
        return NULL;
    browser *self = NEW(browser);
    self->broker = b;
    self->walk = (walk){bytes_of(memory_text(bytes_of(queue))), WALK_BROWSE, compiled,
                        .visit = visit, .user = self};
    return self;
}

void browser_close(browser *self) {
    if (!self)
        return;
    forget_found(self);
    free(self->found.items);
    selector_free((selector *)self->walk.selector);
    free((char *)self->walk.queue.ptr);
    free(self);
}

browser_result browser_next(browser *self, const delivery **out, fault *f) {
    if (self->shown == self->found.count) {
        forget_found(self);
        if (self->walk.finished)
            return BROWSER_END;
        self->walk.limit = STEP_MESSAGES;
        if (!walk_step(self->broker, &self->walk, f))
            return f->code == FAULT_NOT_FOUND ? BROWSER_END : BROWSER_FAILED;
        if (!self->found.count)
            return BROWSER_AGAIN;
    }
    *out = &self->found.items[self->shown++];
    return BROWSER_MESSAGE;
}
