#include "postgres/fence.h"

#include "postgres/lexer.h"

#define TRANSACTION_WORDS "abort begin commit end release rollback savepoint start"
#define SESSION_WORDS "deallocate discard execute listen load prepare reset unlisten"
#define SCHEMA_WORDS                                                                               \
    "alter analyse analyze checkpoint cluster comment create do drop grant import reassign "       \
    "reindex revoke security vacuum"
#define SESSION_LOCKS                                                                              \
    "pg_advisory_lock pg_advisory_lock_shared pg_try_advisory_lock pg_try_advisory_lock_shared"
#define TRANSACTION_LOCKS                                                                          \
    "pg_advisory_xact_lock pg_advisory_xact_lock_shared pg_try_advisory_xact_lock "                \
    "pg_try_advisory_xact_lock_shared"
#define HOSTS_SETTINGS                                                                             \
    "array_nulls bytea_output client_encoding datestyle extra_float_digits names "                 \
    "standard_conforming_strings synchronous_commit transaction transaction_isolation "            \
    "transaction_read_only"

#define REFUSE(j, ...) (pg_error_set((j)->e, PG_OWN, __VA_ARGS__), (j)->e->code = "AUTH", false)

typedef struct {
    bytes rest;
    bool migration, lingers;
    pg_error *e;
} judgement;

static bool refuse_transaction(const judgement *j) {
    if (j->migration)
        return REFUSE(j, "BEGIN, COMMIT, ROLLBACK and SAVEPOINT are not allowed: a migration "
                         "already runs in a transaction, so leave them out");
    return REFUSE(j, "BEGIN, COMMIT, ROLLBACK and SAVEPOINT are not allowed: the host commits "
                     "when the handler returns. To roll back, raise an error or call "
                     "ctx:setRollbackOnly(); for transactions of your own, set "
                     "transactionManagement = \"BEAN\" and use ctx:transaction(fn)");
}

static bool refuse_session(const judgement *j, bytes what, const char *advice) {
    return REFUSE(j,
                  "%.*s is not allowed: it would outlive this transaction, on a connection that "
                  "others share%s",
                  BYTES_QUOTE(what), advice);
}

static bool refuse_schema(const judgement *j, bytes what) {
    return REFUSE(j, "%.*s is not allowed here: put schema changes in the listener's migrations",
                  BYTES_QUOTE(what));
}

static bool judge_setting(judgement *j, sql_token name) {
    j->lingers = true;
    return !sql_names(name, HOSTS_SETTINGS) ||
           REFUSE(j, "setting %.*s is not allowed: the host depends on it", BYTES_QUOTE(name.text));
}

static bool judge_set(judgement *j) {
    bytes rest = j->rest;
    sql_token scope = sql_next(&rest);
    if (sql_is(scope, "transaction"))
        return REFUSE(j, "SET TRANSACTION is not allowed: see isolation in activationConfig");
    if (!sql_is(scope, "local constraints"))
        return refuse_session(j, BYTES("SET"), "; use SET LOCAL");
    return judge_setting(j, sql_next(&rest));
}

// What follows is its arguments, of which the last says whether it is local.
static bool judge_set_config(judgement *j) {
    bytes rest = j->rest;
    sql_token before = sql_next(&rest), last = before, name = sql_peek(rest);
    int depth = 1;
    for (sql_token token; (token = sql_next(&rest)).kind; before = last, last = token)
        if (!(depth += sql_is(token, "(") - sql_is(token, ")")))
            break;
    if (!sql_is(last, "true") || !sql_is(before, ", >"))
        return refuse_session(j, BYTES("set_config"), "; write true as its last argument");
    name.kind = name.kind == SQL_STRING ? SQL_QUOTED_NAME : SQL_END;
    return judge_setting(j, name);
}

static bool judge_verb(judgement *j, sql_token verb) {
    if (sql_is(verb, TRANSACTION_WORDS) ||
        (sql_is(verb, "prepare") && sql_is(sql_peek(j->rest), "transaction")))
        return refuse_transaction(j);
    if (sql_is(verb, "set"))
        return judge_set(j);
    if (sql_is(verb, SESSION_WORDS))
        return refuse_session(j, verb.text, "");
    if (sql_is(verb, "copy"))
        return REFUSE(j, "COPY is not allowed: use INSERT or SELECT");
    j->lingers |= sql_is(verb, "call declare lock refresh truncate");
    return j->migration || !sql_is(verb, SCHEMA_WORDS) || refuse_schema(j, verb.text);
}

static bool judge_own_schema(const judgement *j, sql_token previous) {
    bytes rest = j->rest;
    bool qualifies = sql_is(sql_next(&rest), ".");
    if (qualifies ? sql_names(sql_next(&rest), "send") && sql_is(sql_next(&rest), "(")
                  : !sql_is(previous, "schema"))
        return true;
    return REFUSE(j, "the schema moonbean belongs to the host: listeners may not use it, except to "
                     "call moonbean.send");
}

static bool judge_word(judgement *j, sql_token verb, sql_token previous, sql_token word) {
    if (sql_names(word, "moonbean"))
        return judge_own_schema(j, previous);
    if (sql_is(verb, "declare") && sql_is(previous, "with") && sql_is(word, "hold"))
        return refuse_session(j, BYTES("WITH HOLD"), "");
    if (!j->migration && !sql_is(previous, "as .")) {
        if (sql_is(word, "into") && !sql_is(previous, "insert merge"))
            return refuse_schema(j, BYTES("SELECT INTO"));
        if (sql_is(verb, "explain") && sql_is(word, "create"))
            return refuse_schema(j, word.text);
    }
    if (!sql_is(sql_peek(j->rest), "("))
        return true;
    if (sql_names(word, SESSION_LOCKS))
        return refuse_session(j, word.text, "; use pg_advisory_xact_lock");
    j->lingers |= sql_names(word, TRANSACTION_LOCKS);
    return !sql_names(word, "set_config") || judge_set_config(j);
}

// Takes the statement that starts with `verb`, and its semicolon.
static bool judge_statement(judgement *j, sql_token verb) {
    if (!judge_verb(j, verb))
        return false;
    // Semicolons part the statements inside a rule's brackets, and in BEGIN ATOMIC ... END.
    int brackets = sql_is(verb, "("), blocks = 0;
    for (sql_token previous = verb, token; (token = sql_next(&j->rest)).kind; previous = token) {
        if (sql_is(token, ";") && brackets <= 0 && !blocks)
            break;
        brackets += sql_is(token, "(") - sql_is(token, ")");
        if (sql_is(previous, "begin") && sql_is(token, "atomic"))
            blocks++;
        else if (blocks)
            blocks += sql_is(token, "case") - sql_is(token, "end");
        if ((token.kind == SQL_WORD || token.kind == SQL_QUOTED_NAME) &&
            !judge_word(j, verb, previous, token))
            return false;
    }
    return true;
}

static bool judge_all(judgement *j, unsigned *statements) {
    if (memchr(j->rest.ptr, 0, j->rest.len))
        return pg_error_set(j->e, PG_OWN, "the SQL holds a NUL byte");
    for (sql_token verb; (verb = sql_next(&j->rest)).kind; *statements += !sql_is(verb, ";"))
        if (!sql_is(verb, ";") && !judge_statement(j, verb))
            return false;
    return true;
}

bool pg_fence_statement(bytes text, bool *lingers, pg_error *e) {
    judgement j = {text, .e = e};
    unsigned statements = 0;
    if (!judge_all(&j, &statements))
        return false;
    *lingers = j.lingers;
    return statements == 1 ||
           pg_error_set(e, PG_OWN,
                        statements ? "each call runs one statement, and this SQL has more"
                                   : "the SQL holds no statement");
}

bool pg_fence_migration(bytes text, pg_error *e) {
    return judge_all(&(judgement){text, .migration = true, .e = e}, &(unsigned){0});
}
