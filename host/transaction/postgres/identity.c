#include "transaction/postgres/identity.h"

#include "postgres/inbox.h"
#include "postgres/queue_row.h"

// Some messages, by where each is recorded.
typedef struct {
    ARRAY(ledger_key) own;
    ARRAY(inbox_key) lent;
    ARRAY(pg_queue_row) queued; // on this very server
    ARRAY(member *) lent_by, queued_by;
} identities;

static bool is_lent(const delivery *d) {
    return message_has(d->message, FIELD_SOURCE);
}

// One that its batch has set aside is finished by its dead letter.
static identities sort_out(const data_source *source, member *members, size_t count) {
    identities all = {0};
    for (member *m = members; m < members + count; m++) {
        for (const delivery *d = m->delivery; d && !m->repeats; d = d->companion) {
            pg_queue_row row;
            bytes identity = message_field(d->message, FIELD_IDENTITY);
            if (d->rejection)
                continue;
            if (!is_lent(d)) {
                ARRAY_PUSH(all.own, ledger_key_of(d));
            } else if (pg_queue_row_of(source->options.server, identity, &row)) {
                ARRAY_PUSH(all.queued, row);
                ARRAY_PUSH(all.queued_by, m);
            } else {
                ARRAY_PUSH(all.lent, pg_inbox_key(source->listener, d->message));
                ARRAY_PUSH(all.lent_by, m);
            }
        }
    }
    return all;
}

static void free_identities(identities *all) {
    free(all->own.items);
    free(all->lent.items);
    free(all->queued.items);
    free(all->lent_by.items);
    free(all->queued_by.items);
}

static bool look_on_server(data_source *source, member *members, size_t count, pg_connection *c,
                           pg_error *e) {
    identities all = sort_out(source, members, count);
    size_t lent = all.lent.count, queued = all.queued.count;
    bool *found = memory_zeroed(lent + queued + 1);
    bool looked = (!lent || pg_inbox_look(c, source->listener, all.lent.items, lent, found, e)) &&
                  (!queued || pg_queue_look(c, all.queued.items, queued, found + lent, e));
    for (size_t i = 0; looked && i < lent + queued; i++)
        (i < lent ? all.lent_by.items[i] : all.queued_by.items[i - lent])->repeats += found[i];
    source->inbox_rows += (int64_t)lent; // with their effects or their dead letters
    free(found);
    free_identities(&all);
    return looked;
}

static inbox_key rejection_key(const data_source *source, const delivery *d) {
    if (is_lent(d))
        return pg_inbox_key(~source->listener, d->message);
    ledger_key own = ledger_key_of(d);
    return pg_inbox_key_of(~source->listener, (bytes){(const char *)&own, sizeof own});
}

// What the handler did about such a message has committed, so it only needs its dead letter.
static bool look_for_rejections(data_source *source, member *batch, pg_connection *c, pg_error *e) {
    ARRAY(inbox_key) keys = {0};
    for (const delivery *d = batch->delivery; d; d = d->companion)
        ARRAY_PUSH(keys, rejection_key(source, d));
    char **reasons = memory_zeroed(keys.count * sizeof *reasons), **reason = reasons;
    bool looked =
        pg_inbox_look_for_rejections(c, source->listener, keys.items, keys.count, reasons, e);
    for (delivery *d = batch->delivery; d; d = d->companion) {
        d->rejection = *reason++;
        batch->repeats += d->rejection != NULL;
    }
    free(reasons);
    free(keys.items);
    return looked;
}

static void record_rejections(data_source *source, const member *batch, pg_connection *c) {
    ARRAY(inbox_key) keys = {0};
    ARRAY(char *) reasons = {0};
    for (const delivery *d = batch->delivery; d && !batch->repeats; d = d->companion) {
        if (d->rejection) {
            ARRAY_PUSH(keys, rejection_key(source, d));
            ARRAY_PUSH(reasons, d->rejection);
        }
    }
    if (keys.count)
        pg_inbox_record_rejections(c, source->listener, keys.items, keys.count, reasons.items);
    source->inbox_rows += (int64_t)keys.count;
    free(keys.items);
    free(reasons.items);
}

bool identity_is_shared(const member *members, size_t count) {
    for (const member *m = members; m < members + count; m++)
        for (const delivery *d = m->delivery; d && !m->repeats; d = d->companion)
            if (is_lent(d))
                return true;
    return false;
}

static bool ask_server(data_source *source, member *members, size_t count, pg_error *e) {
    const data_source_options *o = &source->options;
    bool doubtful = ledger_in_doubt(source->ledger);
    bool shared = !o->own_commits && identity_is_shared(members, count);
    bool batched = !o->own_commits && o->batches;
    if (!doubtful && !shared && !batched)
        return true;
    pg_connection *c = outer_connect(source, e);
    bool answered = c && (!doubtful || ledger_resolve(source->ledger, source->broker, c, e)) &&
                    (!shared || look_on_server(source, members, count, c, e)) &&
                    (!batched || members->repeats || look_for_rejections(source, members, c, e));
    pg_release(c);
    return answered;
}

bool identity_look(data_source *source, member *members, size_t count, pg_error *e) {
    if (!ask_server(source, members, count, e))
        return false;
    for (member *m = members; m < members + count; m++) {
        for (const delivery *d = m->delivery; d; d = d->companion) {
            m->messages++;
            m->repeats += !is_lent(d) && ledger_holds(source->ledger, d);
        }
    }
    return true;
}

bool identity_overtaken(data_source *source, member *m) {
    if (source->options.own_commits || !identity_is_shared(m, 1))
        return false;
    pg_error e;
    pg_connection *c = outer_connect(source, &e);
    bool looked = c && look_on_server(source, m, 1, c, &e);
    pg_release(c);
    return looked && m->repeats == m->messages;
}

bool identity_record(transaction *t, member *members, size_t count) {
    data_source *source = t->source;
    pg_connection *c = t->session->connection;
    identities all = sort_out(source, members, count);
    outer_take_back(t);
    if (all.queued.count)
        pg_queue_finish(c, all.queued.items, all.queued.count);
    if (all.lent.count)
        pg_inbox_record(c, source->listener, all.lent.items, all.lent.count);
    if (all.own.count)
        ledger_record(source->ledger, c, t->session->entry, members->delivery->queue,
                      (bytes){(const char *)all.own.items, all.own.count * sizeof(ledger_key)});
    if (source->options.batches)
        record_rejections(source, members, c);
    source->ledger_keys += (int64_t)all.own.count;
    free_identities(&all);
    return all.own.count > 0;
}

bool identity_taken(const pg_error *e) {
    return pg_inbox_repeated(e);
}
