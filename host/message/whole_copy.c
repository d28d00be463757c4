#include "message/whole_copy.h"

#include "base/clock.h"

void draft_begin_whole(draft *d, const message *original, unsigned omitted) {
    draft_begin_copy(d, original, ~omitted);
    d->expiration_ms = original->expiration_ms > 0 ? original->expiration_ms : 0;
    bytes name;
    value v;
    for (size_t cursor = 0; message_next_property(original, &cursor, &name, &v);)
        draft_property(d, name, v);
}

message *draft_finish_whole(draft *d, bytes body) {
    message *m = draft_finish(d, body, &(fault){0});
    m->delivery_time_ms = d->original->delivery_time_ms;
    if (m->delivery_time_ms > m->timestamp_ms)
        m->skew_ms = clock_steady_ms() - clock_wall_ms();
    return m;
}
