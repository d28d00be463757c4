#include "postgres/error.h"

#include "base/memory.h"
#include "postgres/libpq.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>

// The first whose `sqlstate` starts the error's applies.
static const struct {
    const char *sqlstate;
    pg_error_kind kind;
    const char *code;
} meanings[] = {
    {"08P01", PG_OWN, "ERROR"}, // a pooler's carry a severity of FATAL, which comes first
    {"08", PG_LOST, "IOERR"},
    {"22001", PG_OWN, "TOOBIG"},
    {"22012", PG_OWN, "ERROR"},
    {"22", PG_OWN, "MISMATCH"},
    {"23001", PG_OWN, "CONSTRAINT_FOREIGNKEY"},
    {"23502", PG_OWN, "CONSTRAINT_NOTNULL"},
    {"23503", PG_OWN, "CONSTRAINT_FOREIGNKEY"},
    {"23505", PG_OWN, "CONSTRAINT_UNIQUE"},
    {"23514", PG_OWN, "CONSTRAINT_CHECK"},
    {"23", PG_OWN, "CONSTRAINT"},
    {"25006", PG_LOST, "READONLY"},
    {"26000", PG_CONFLICT, "SCHEMA"},
    {"28", PG_LOST, "AUTH"},
    {"40002", PG_OWN, "CONSTRAINT"},
    {"40003", PG_LOST, "IOERR"},
    {"40", PG_CONFLICT, "BUSY"},
    {"42501", PG_DENIED, "PERM"},
    {"42804", PG_OWN, "MISMATCH"},
    {"53100", PG_LOST, "FULL"},
    {"53200", PG_OWN, "NOMEM"},
    {"53400", PG_OWN, "TOOBIG"},
    {"53", PG_LOST, "IOERR"},
    {"54", PG_OWN, "TOOBIG"},
    {"55P03", PG_OWN, "BUSY"},
    {"57014", PG_OWN, "INTERRUPT"},
    {"57", PG_LOST, "IOERR"},
    {"58", PG_LOST, "IOERR"},
    {"P0001", PG_OWN, "CONSTRAINT_TRIGGER"},
    {"XX001", PG_OWN, "CORRUPT"},
    {"XX002", PG_OWN, "CORRUPT"},
    {"", PG_OWN, "ERROR"},
};

// libpq's texts run over several indented lines.
static void make_one_line(char *text) {
    char *to = text;
    for (const char *from = text; *from; from++) {
        if (!isspace((unsigned char)*from))
            *to++ = *from;
        else if (to > text && from[1] && !isspace((unsigned char)from[1]))
            *to++ = ' ';
    }
    *to = 0;
}

bool pg_error_set(pg_error *e, pg_error_kind kind, const char *format, ...) {
    *e = (pg_error){kind, .code = kind == PG_LOST      ? "IOERR"
                                  : kind == PG_STOPPED ? "INTERRUPT"
                                                       : "ERROR"};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(e->text, sizeof e->text, format, arguments);
    va_end(arguments);
    make_one_line(e->text);
    return false;
}

static const char *field(const PGresult *failed, int which) {
    const char *text = libpq.PQresultErrorField(failed, which);
    return text ? text : "";
}

bool pg_error_read(pg_error *e, const PGresult *failed) {
    const char *sqlstate = field(failed, PG_DIAG_SQLSTATE);
    if (!*sqlstate)
        return pg_error_set(e, PG_LOST, "%s", libpq.PQresultErrorMessage(failed));
    size_t i = 0;
    while (!bytes_start_with(bytes_of(sqlstate), bytes_of(meanings[i].sqlstate)))
        i++;
    const char *detail = field(failed, PG_DIAG_MESSAGE_DETAIL);
    pg_error_set(e, meanings[i].kind, "%s%s%s", field(failed, PG_DIAG_MESSAGE_PRIMARY),
                 *detail ? ": " : "", detail);
    e->code = meanings[i].code;
    snprintf(e->sqlstate, sizeof e->sqlstate, "%s", sqlstate);
    snprintf(e->schema, sizeof e->schema, "%s", field(failed, PG_DIAG_SCHEMA_NAME));
    snprintf(e->constraint, sizeof e->constraint, "%s", field(failed, PG_DIAG_CONSTRAINT_NAME));
    const char *severity = field(failed, PG_DIAG_SEVERITY_NONLOCALIZED);
    if (strcmp(*severity ? severity : field(failed, PG_DIAG_SEVERITY), "ERROR") != 0)
        e->kind = PG_LOST;
    // "cached plan must not change result type", which the server may have translated.
    if (strcmp(field(failed, PG_DIAG_SOURCE_FUNCTION), "RevalidateCachedQuery") == 0) {
        e->kind = PG_CONFLICT;
        e->code = "SCHEMA";
    }
    // A row that a security policy refuses has the same sqlstate as a missing privilege.
    if (e->kind == PG_DENIED && strcmp(field(failed, PG_DIAG_SOURCE_FILE), "execMain.c") == 0)
        e->kind = PG_OWN;
    // The name that the server gives a primary key that its author has not named.
    const char *ending = strrchr(e->constraint, '_');
    if (strcmp(sqlstate, "23505") == 0 && ending && strcmp(ending, "_pkey") == 0)
        e->code = "CONSTRAINT_PRIMARYKEY";
    return false;
}

bool pg_error_fault(const pg_error *e, fault *f) {
    static const fault_code codes[] = {
        [PG_OWN] = FAULT_INVALID,      [PG_CONFLICT] = FAULT_CONFLICT, [PG_DENIED] = FAULT_DENIED,
        [PG_LOST] = FAULT_UNAVAILABLE, [PG_STOPPED] = FAULT_INVALID,
    };
    return fault_set(f, codes[e->kind], "%s", e->text);
}
