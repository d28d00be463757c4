// A read sees one committed state, and commits go on meanwhile. Every claim that a commit changes
// is resident until that commit has been applied, and a resident claim wins over its row. So a read
// is out of date only if such a claim has come and gone within it, which claim_search records.
#include "broker/queues/loader.h"

#include "broker/health.h"
#include "broker/queues/read_ahead.h"
#include "store/reader.h"

typedef struct {
    broker *broker;
    queue_tables *tables;
    bool with_retries;
    fault *fault;
    bool failed;
    // What was found. There is no segment if there is no row.
    claim_row row;
    segment *segment;
    uint64_t noted;
    retry_note notes[SEGMENT_SLOTS];
} reading;

static bool read_retry(const retry_row *row, void *user) {
    reading *r = user;
    unsigned slot = SLOT_OF(row->place);
    r->notes[slot] = (retry_note){(unsigned)row->attempts, row->due_ms, row->group, row->holder};
    r->noted |= BIT(slot) & r->row.present;
    return true;
}

// Runs inside the query for the row, so that all three reads see one state of the database.
static bool read_rest(const claim_row *row, void *user) {
    reading *r = user;
    r->row = *row;
    r->segment = read_ahead_take(r->broker->read_ahead, row);
    if (!r->segment)
        r->segment = segment_read(r->tables, row, r->fault);
    r->failed =
        !r->segment || (r->with_retries &&
                        !queue_tables_each_retry(r->tables, row->queue, PLACE(row->key, 0),
                                                 PLACE(row->key + 1, 0), read_retry, r, r->fault));
    return false;
}

// This one is called without the lock.
static bool read_first(reading *r, int64_t queue, const claim_search *search, load_way way) {
    broker *b = r->broker;
    bool borrowed = way == LOAD_ON_WRITER && store_borrow(b->store);
    r->tables = borrowed ? b->tables : reader_take(b->reader);
    bool read = queue_tables_each_claim(r->tables, queue, search->first, search->end, read_rest, r,
                                        r->fault);
    if (borrowed)
        store_release(b->store);
    else
        reader_give_back(b->reader);
    return read && !r->failed;
}

static claim *install(queue *q, reading *r) {
    claim *c = claim_new(q, r->row.key, r->segment);
    c->storage = CLAIM_STORED;
    c->due_ms = r->row.due_ms;
    for (uint64_t slots = r->noted; slots; slots &= slots - 1) {
        unsigned slot = FIRST_SLOT(slots);
        claim_set_note(c, slot, r->notes[slot]);
        claim_move(c, BIT(slot), STATE_ABSENT, claim_resting_state(c, slot));
    }
    claim_move(c, r->row.present & ~r->noted, STATE_ABSENT,
               c->due_ms ? STATE_DELAYED : STATE_WAITING);
    return c;
}

// Where the keys end that only a read can tell about. That is `first` if there are none.
static int64_t end_of_unknown(const queue *q, int64_t first, int64_t end) {
    const claim *resident = claim_resident(q, first, end);
    if (resident)
        end = resident->key + !resident->segment;
    int lane = LANE_OF(first);
    if (first < end && lane < LANE_COUNT && lane == LANE_OF(end - 1) && q->last_stored[lane] < end)
        end = q->last_stored[lane] + 1;
    return end > first ? end : first;
}

bool loader_find_resident(queue *q, int64_t first, int64_t end, claim **found) {
    if (end_of_unknown(q, first, end) > first)
        return false;
    *found = claim_resident(q, first, end);
    if (*found)
        claim_pin(*found);
    return true;
}

// Uses what was read, if it still holds. Otherwise it moves `*first` past whatever it has ruled
// out.
static claim *use_reading(queue *q, const claim_search *search, reading *r, int64_t *first) {
    int64_t read_to = r->segment ? r->row.key + 1 : search->end;
    claim *resident = claim_resident(q, search->first, read_to), *found = NULL;
    if (search->lowest_changed < (resident ? resident->key + !resident->segment : read_to)) {
        found = NULL;
    } else if (!resident && r->segment) {
        return install(q, r);
    } else if (!resident) {
        *first = read_to;
    } else if (resident->segment) {
        found = resident;
    } else if (r->segment && r->row.key == resident->key) {
        resident->segment = r->segment;
        claim_pin(resident);
        return resident;
    } else {
        // Its row is gone, so the commit in progress finishes all of it.
        *first = resident->key + 1;
    }
    if (r->segment)
        segment_release(r->segment);
    if (found)
        claim_pin(found);
    return found;
}

bool loader_find(queue *q, int64_t first, int64_t end, load_way way, claim **found) {
    broker *b = q->broker;
    while (!loader_find_resident(q, first, end, found)) {
        int64_t search_end = end_of_unknown(q, first, end);
        claim_search search = {first, search_end, search_end, NULL};
        fault f;
        reading r; // its notes are too large to clear for every claim
        memset(&r, 0, offsetof(reading, notes));
        r.broker = b;
        r.fault = &f;
        r.with_retries = q->saved.retrying || q->saving.retrying;
        LL_PREPEND(q->searches, &search);
        q->pins++;
        broker_unlock(b);
        bool read = read_first(&r, q->id, &search, way);
        broker_lock(b);
        q->pins--;
        LL_DELETE(q->searches, &search);
        if (!read) {
            if (r.segment)
                segment_release(r.segment);
            health_stall(b, &f);
            return false;
        }
        if ((*found = use_reading(q, &search, &r, &first)))
            break;
    }
    return true;
}
