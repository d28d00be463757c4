// One version of a listener: a snapshot of its source, from which every instance is made, and the
// settings that it is deployed with.
#pragma once

#include "base/memory.h"
#include "broker/delivery/consumer.h"
#include "postgres/server.h"
#include "transaction/transaction.h"

typedef enum { TRANSACTION_REQUIRED, TRANSACTION_NOT_SUPPORTED, TRANSACTION_BEAN } transaction_mode;

typedef struct {
    const char *module; // NULL for the script itself
    const char *path;
    bytes text;
} source_file;

// Whatever its fields point to comes from script_keep. It does not change once it is deployed.
typedef struct script {
    source_file main;
    ARRAY(source_file) libs;
    int64_t load_timeout_ms;
    size_t memory_limit_bytes;
    // The rest is set for deployment. Until then the name is the path.
    consumer_options consumer;
    const char *identity; // what its once keys are stored under; it outlasts a change of name
    transaction_mode transaction;
    unsigned max_session;
    int64_t timeout_ms, writer_timeout_ms;
    bool jit;
    pg_server *server; // its data source, or NULL for the host's own database
    pg_isolation isolation;
    bool waiting; // for that server: this version only holds its place, and never starts
    ARRAY(migration_script) migrations;
    ARRAY(const char *) connections;
    const char *reply_connection; // the outside system that its messages come from, or NULL
    const char *outgoing, *outgoing_connection; // where the handler's result is sent, or NULL
    bytes settings;                             // see marshal.h; absent for none
    // The pool's.
    struct instance *loaded;         // the state that it was first loaded in, until that is started
    struct data_source *data_source; // on `server`, while it is deployed
    uint64_t digest;
    ARRAY(char *) kept;
} script;

// A NUL-terminated copy that lasts as long as the script.
bytes script_keep(script *s, bytes text);
// Names the source, whatever order the libs are in. Never 0.
uint64_t script_digest(const script *s);
void script_free(script *s);
