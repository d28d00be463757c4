#include "adapters/link.h"

#include "base/decimal.h"
#include "base/log.h"

#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/eventfd.h>

ranked_lock link_lock = RANKED_LOCK(LOCK_LINKS);

const char *link_text(const adapter_link *l, const char *name) {
    for (size_t i = 0; i < l->options.setting_count; i++)
        if (strcmp(l->options.settings[i].name, name) == 0)
            return l->options.settings[i].value;
    return NULL;
}

int64_t link_number(const adapter_link *l, const char *name) {
    double number;
    return decimal_read_double(bytes_of(link_text(l, name)), &number) ? (int64_t)number : 0;
}

bool link_halting(const adapter_link *l) {
    // What a forgetful system has sent would be lost with the session, so it is stored instead.
    return l->stopping || (l->paused && !l->options.driver->forgetful);
}

bool link_connected(const adapter_link *l) {
    return l->state == LINK_CONNECTED;
}

void link_hurry(adapter_link *l) {
    l->hurried = true;
}

void link_wake(adapter_link *l) {
    eventfd_write(l->wake_fd, 1);
}

void link_rearm(adapter_link *l) {
    eventfd_t count;
    eventfd_read(l->wake_fd, &count);
}

void link_wait(adapter_link *l, int fd, int timeout_ms) {
    struct pollfd watched[] = {{.fd = l->wake_fd, .events = POLLIN}, {.fd = fd, .events = POLLIN}};
    poll(watched, COUNT_OF(watched), timeout_ms);
}

void link_enter(adapter_link *l, link_state state, const fault *trouble) {
    // Only this thread writes the state, so it may read it without the lock.
    if (state == l->state && (!trouble || strcmp(trouble->text, l->trouble.text) == 0))
        return;
    lock_take(&link_lock);
    l->state = state;
    if (trouble)
        l->trouble = *trouble;
    lock_drop(&link_lock);

    // The connection has reported an outage already, once for all of these.
    if (l->options.role != LINK_USUAL && (!trouble || trouble->code == FAULT_UNAVAILABLE))
        return;
    log_field fields[] = {
        {BYTES("connection"), bytes_of(l->options.connection), false},
        {BYTES("listener"), bytes_of(l->options.listener), false},
        {BYTES("error"), trouble ? bytes_of(trouble->text) : NO_BYTES, false},
    };
    if (state == LINK_CONNECTED)
        log_write(LOG_LEVEL_INFO, BYTES("connection is up"), fields, COUNT_OF(fields));
    else if (state == LINK_DISCONNECTED)
        log_write(LOG_LEVEL_WARN, BYTES("connection is down"), fields, COUNT_OF(fields));
}

void link_report(adapter_link *l, const fault *trouble) {
    if (trouble && l->state != LINK_DISCONNECTED)
        l->counters.failures++;
    link_enter(l, trouble ? LINK_DISCONNECTED : LINK_CONNECTED, trouble);
}

void link_lose(adapter_link *l, uint64_t count, const char *format, ...) {
    fault why = {.code = FAULT_NOT_FOUND};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(why.text, sizeof why.text, format, arguments);
    va_end(arguments);
    lock_take(&link_lock);
    l->counters.lost += count;
    l->last_loss = why;
    lock_drop(&link_lock);

    char digits[DECIMAL_SIZE];
    log_field fields[] = {
        {BYTES("connection"), bytes_of(l->options.connection), false},
        {BYTES("listener"), bytes_of(l->options.listener), false},
        {BYTES("count"), decimal_write_digits(count, digits), true},
        {BYTES("reason"), bytes_of(why.text), false},
    };
    log_write(LOG_LEVEL_ERROR, BYTES("messages were lost"), fields, COUNT_OF(fields));
}
