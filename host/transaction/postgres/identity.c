#include "transaction/postgres/identity.h"

#include "postgres/inbox.h"

typedef ARRAY(inbox_key) inbox_keys;

static bool is_lent(const delivery *d) {
    return message_has(d->message, FIELD_SOURCE);
}

static bool look_in_inbox(data_source *source, member *members, size_t count, pg_connection *c,
                          pg_error *e) {
    inbox_keys keys = {0};
    ARRAY(member *) owners = {0};
    for (member *m = members; m < members + count; m++) {
        for (const delivery *d = m->delivery; d; d = d->companion) {
            if (is_lent(d)) {
                ARRAY_PUSH(keys, pg_inbox_key(source->listener, d->message));
                ARRAY_PUSH(owners, m);
            }
        }
    }
    bool *found = memory_zeroed(keys.count + 1);
    bool looked =
        !keys.count || pg_inbox_look(c, source->listener, keys.items, keys.count, found, e);
    for (size_t i = 0; i < owners.count; i++)
        owners.items[i]->repeats += found[i];
    free(found);
    free(keys.items);
    free(owners.items);
    return looked;
}

bool identity_is_shared(const member *members, size_t count) {
    for (const member *m = members; m < members + count; m++)
        for (const delivery *d = m->delivery; d && !m->repeats; d = d->companion)
            if (is_lent(d))
                return true;
    return false;
}

bool identity_look(data_source *source, member *members, size_t count, pg_error *e) {
    for (member *m = members; m < members + count; m++)
        m->messages = m->repeats = 0;
    bool doubtful = ledger_in_doubt(source->ledger), looked = true;
    bool shared = !source->options.own_commits && identity_is_shared(members, count);
    if (doubtful || shared) {
        pg_connection *c = outer_connect(source, e);
        looked = c && (!doubtful || ledger_resolve(source->ledger, source->broker, c, e)) &&
                 (!shared || look_in_inbox(source, members, count, c, e));
        pg_release(c);
    }
    for (member *m = members; m < members + count; m++) {
        for (const delivery *d = m->delivery; d; d = d->companion) {
            m->messages++;
            m->repeats += !is_lent(d) && ledger_holds(source->ledger, d);
        }
    }
    return looked;
}

bool identity_record(transaction *t, const member *members, size_t count) {
    data_source *source = t->source;
    outer *s = t->session;
    inbox_keys lent = {0};
    ARRAY(ledger_key) own = {0};
    for (const member *m = members; m < members + count; m++) {
        for (const delivery *d = m->delivery; d && !m->repeats; d = d->companion) {
            if (d->rejection)
                continue;
            if (is_lent(d))
                ARRAY_PUSH(lent, pg_inbox_key(source->listener, d->message));
            else
                ARRAY_PUSH(own, ledger_key_of(d));
        }
    }
    outer_take_back(t);
    if (lent.count)
        pg_inbox_record(s->connection, source->listener, lent.items, lent.count);
    if (own.count)
        ledger_record(source->ledger, s->connection, s->entry, members->delivery->queue,
                      (bytes){(const char *)own.items, own.count * sizeof *own.items});
    source->inbox_rows += (int64_t)lent.count;
    source->ledger_keys += (int64_t)own.count;
    free(lent.items);
    free(own.items);
    return own.count > 0;
}

bool identity_taken(const pg_error *e) {
    return pg_inbox_repeated(e);
}
