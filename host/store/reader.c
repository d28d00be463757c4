#include "store/reader.h"

#include "base/lock.h"
#include "store/space.h"

struct reader {
    store *store;
    ranked_lock lock; // guards the rest
    sqlite3 *db;
    queue_tables *tables;
    step_table *steps;
};

reader *reader_open(store *s, fault *f) {
    sqlite3 *db = store_connect(s, f);
    if (!db)
        return NULL;
    reader *r = NEW(reader);
    *r =
        (reader){s, RANKED_LOCK(LOCK_READER), db, queue_tables_open(db), step_table_open(db, NULL)};
    return r;
}

void reader_close(reader *r) {
    if (!r)
        return;
    queue_tables_close(r->tables);
    step_table_close(r->steps);
    sqlite3_close(r->db);
    free(r);
}

queue_tables *reader_take(reader *r) {
    lock_take(&r->lock);
    return r->tables;
}

void reader_give_back(reader *r) {
    lock_drop(&r->lock);
}

uint64_t reader_room(reader *r) {
    reader_take(r);
    uint64_t room_bytes = store_room(r->store, r->db);
    reader_give_back(r);
    return room_bytes;
}

int64_t reader_file_bytes(reader *r) {
    reader_take(r);
    int64_t file_bytes = space_file_bytes(r->db);
    reader_give_back(r);
    return file_bytes;
}

bool reader_each_step(reader *r, step_owner owner, step_visitor *visit, void *user, fault *f) {
    reader_take(r);
    bool read = step_table_each(r->steps, owner, visit, user, f);
    reader_give_back(r);
    return read;
}
