#include "broker/run.h"

#include "broker/pending.h"

// The index of the first resident run at or after the key.
static size_t lower_bound(const queue *q, int64_t key) {
    size_t low = 0, high = q->runs.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (q->runs.items[middle]->key < key)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static run *make_resident(queue *q, int64_t key, segment *s) {
    run *r = NEW(run);
    *r = (run){.queue = q, .key = key, .segment = s, .pins = 1};
    size_t index = lower_bound(q, key);
    ARRAY_INSERT(q->runs, index, r);
    return r;
}

run *run_new(queue *q, int lane, segment *s) {
    s->references++;
    run *r = make_resident(q, LANE_START(lane) | ++q->last_position, s);
    r->due_ms = s->due_ms;
    return r;
}

run *run_resident(const queue *q, int64_t key) {
    size_t index = lower_bound(q, key);
    return index < q->runs.count && q->runs.items[index]->key == key ? q->runs.items[index] : NULL;
}

static bool note_retry(const ledger_retry *row, void *user) {
    run *r = user;
    unsigned slot = SLOT_OF(row->place);
    if (!(r->present & BIT(slot)))
        return true;
    *run_note(r, slot) = (retry_note){(unsigned)row->attempts, row->group, row->holder};
    r->noted |= BIT(slot);
    if (row->due_ms > r->queue->broker->horizon_ms)
        r->waiting |= BIT(slot);
    return true;
}

typedef struct {
    queue *queue;
    run *run;
    fault fault;
} loading;

// Runs inside the query for the row, so that all three reads see one state of the database.
static bool load(const ledger_run *row, void *user) {
    loading *l = user;
    queue *q = l->queue;
    segment *s = scout_take(q->broker->scout, row);
    if (!s && !(s = segment_read(q->broker->ledger, row, &l->fault)))
        return false;
    l->run = make_resident(q, row->key, s);
    l->run->state = RUN_STORED;
    l->run->present = row->present;
    l->run->due_ms = row->due_ms;
    if (q->saved.retrying)
        ledger_each_retry(q->broker->ledger, q->id, PLACE(row->key, 0), PLACE(row->key + 1, 0),
                          note_retry, l->run, &l->fault);
    return false;
}

static bool may_be_stored(const queue *q, int64_t first, int64_t end) {
    int lane = LANE_OF(first);
    return first < end &&
           (lane >= LANE_COUNT || lane != LANE_OF(end - 1) || first <= q->last_stored[lane]);
}

bool run_find(queue *q, int64_t first, int64_t end, run **found) {
    size_t index = lower_bound(q, first);
    run *resident =
        index < q->runs.count && q->runs.items[index]->key < end ? q->runs.items[index] : NULL;
    if (resident)
        end = resident->key;
    *found = NULL;
    if (may_be_stored(q, first, end)) {
        loading l;
        l.queue = q;
        l.run = NULL;
        l.fault.code = FAULT_NONE;
        ledger_each_run(q->broker->ledger, q->id, first, end, load, &l, &l.fault);
        if (l.fault.code) {
            if (l.run)
                run_unpin(l.run);
            pending_stall(q->broker, &l.fault);
            return false;
        }
        *found = l.run;
    }
    if (!*found && resident) {
        resident->pins++;
        *found = resident;
    }
    return true;
}

void run_unpin(run *r) {
    if (--r->pins > 0)
        return;
    size_t index = lower_bound(r->queue, r->key);
    ARRAY_REMOVE(r->queue->runs, index);
    segment_release(r->segment);
    free(r->notes);
    free(r->identities);
    free(r);
}

retry_note *run_note(run *r, unsigned slot) {
    if (!r->notes)
        r->notes = memory_zeroed(SEGMENT_SLOTS * sizeof *r->notes);
    return &r->notes[slot];
}

unsigned run_attempts(const run *r, unsigned slot) {
    return r->noted & BIT(slot) ? r->notes[slot].attempts : 0;
}

const dedup_entry *run_identity(run *r, unsigned slot) {
    if (!message_has(r->segment->messages[slot], FIELD_IDENTITY))
        return NULL;
    if (!r->identities)
        r->identities = memory_alloc(SEGMENT_SLOTS * sizeof *r->identities);
    // The whole run at once, so that the cache misses of its lookups overlap.
    for (uint64_t left = r->present & ~r->identified; left; left &= left - 1) {
        bytes identity = message_field(r->segment->messages[FIRST_SLOT(left)], FIELD_IDENTITY);
        r->identities[FIRST_SLOT(left)] =
            dedup_prepare(r->queue->broker->dedup, queue_name(r->queue), identity);
    }
    r->identified |= r->present;
    return &r->identities[slot];
}

ledger_run run_row(const run *r) {
    ledger_run row = {r->queue->id, r->key, r->segment->id, r->present & ~r->finishing,
                      .due_ms = r->due_ms};
    for (uint64_t left = row.present; left; left &= left - 1) {
        const message *m = r->segment->messages[FIRST_SLOT(left)];
        if (!row.oldest_ms)
            row.oldest_ms = m->delivery_time_ms;
        if (m->expiration_ms && (!row.expires_ms || expiry_ms(m) < row.expires_ms))
            row.expires_ms = expiry_ms(m);
    }
    return row;
}
