#include "store/checkpoint.h"

#include "base/log.h"
#include "base/memory.h"
#include "base/restart.h"

#include <pthread.h>

#define LARGE_COMMIT_FRAMES 24
#define SMALL_WAL_FRAMES 1000
#define LARGE_WAL_FRAMES 7000
#define PASS_EVERY_FRAMES 600

struct checkpointer {
    sqlite3 *writer;
    // These belong to whoever holds the writer.
    int frames, passed_frames; // the WAL's length: after the last commit, and at the last pass
    bool started;
    pthread_t thread;

    pthread_mutex_t lock; // guards the rest
    pthread_cond_t changed;
    bool passing, closing;
};

// A failure leaves the pages in the WAL, for the next checkpoint.
static void copy_pages(sqlite3 *db) {
    sqlite3_wal_checkpoint_v2(db, "main", SQLITE_CHECKPOINT_PASSIVE, NULL, NULL);
}

static sqlite3 *connect_beside(sqlite3 *writer) {
    sqlite3 *db = NULL;
    sqlite3_open_v2(sqlite3_db_filename(writer, "main"), &db,
                    SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX, NULL);
    sqlite3_exec(db, "PRAGMA synchronous = FULL; PRAGMA user_version", NULL, NULL, NULL);
    return db;
}

// SQLite syncs the database only when a checkpoint reaches the WAL's end. Syncing
// now leaves little for that sync, which holds up the writer.
static void sync_pages(sqlite3 *db) {
    sqlite3_file *file = NULL;
    sqlite3_file_control(db, "main", SQLITE_FCNTL_FILE_POINTER, &file);
    if (file && file->pMethods && file->pMethods->xSync(file, SQLITE_SYNC_NORMAL) != SQLITE_OK) {
        // SQLite counts those pages as copied. Recovery copies them again.
        log_error("restarting, because the database file could not be synced");
        restart_now();
    }
}

static void *make_passes(void *user) {
    checkpointer *c = user;
    pthread_setname_np(pthread_self(), "checkpoint");
    sqlite3 *db = connect_beside(c->writer);
    pthread_mutex_lock(&c->lock);
    while (!c->closing) {
        if (!c->passing) {
            pthread_cond_wait(&c->changed, &c->lock);
            continue;
        }
        pthread_mutex_unlock(&c->lock);
        copy_pages(db);
        sync_pages(db);
        pthread_mutex_lock(&c->lock);
        c->passing = false;
        pthread_cond_broadcast(&c->changed);
    }
    pthread_mutex_unlock(&c->lock);
    sqlite3_close(db);
    return NULL;
}

static void ask_for_pass(checkpointer *c) {
    c->started = c->started || pthread_create(&c->thread, NULL, make_passes, c) == 0;
    pthread_mutex_lock(&c->lock);
    if (c->started && !c->passing) {
        c->passing = true;
        c->passed_frames = c->frames;
        pthread_cond_broadcast(&c->changed);
    }
    pthread_mutex_unlock(&c->lock);
}

static void finish(checkpointer *c) {
    pthread_mutex_lock(&c->lock);
    while (c->passing)
        pthread_cond_wait(&c->changed, &c->lock);
    pthread_mutex_unlock(&c->lock);
    copy_pages(c->writer);
}

static int after_commit(void *user, sqlite3 *db, const char *schema, int frames) {
    (void)db, (void)schema;
    checkpointer *c = user;
    if (frames <= c->frames)
        c->frames = c->passed_frames = 0;
    bool large = frames - c->frames >= LARGE_COMMIT_FRAMES;
    c->frames = frames;
    if (frames >= (large || c->passed_frames ? LARGE_WAL_FRAMES : SMALL_WAL_FRAMES))
        finish(c);
    else if (large && frames - c->passed_frames >= PASS_EVERY_FRAMES)
        ask_for_pass(c);
    return SQLITE_OK;
}

checkpointer *checkpoint_attach(sqlite3 *writer) {
    checkpointer *c = NEW(checkpointer);
    *c = (checkpointer){
        .writer = writer, .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    sqlite3_wal_hook(writer, after_commit, c);
    return c;
}

void checkpoint_detach(checkpointer *c) {
    if (!c)
        return;
    sqlite3_wal_hook(c->writer, NULL, NULL);
    pthread_mutex_lock(&c->lock);
    c->closing = true;
    pthread_cond_broadcast(&c->changed);
    pthread_mutex_unlock(&c->lock);
    if (c->started)
        pthread_join(c->thread, NULL);
    free(c);
}
