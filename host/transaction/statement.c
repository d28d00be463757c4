#include "transaction/statement.h"

#include <stdarg.h>
#include <stdio.h>

bool statement_fail(statement *s, const char *code, const char *format, ...) {
    s->error->code = code;
    s->error->shortage = false;
    s->error->sqlstate[0] = 0;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(s->error->text, sizeof s->error->text, format, arguments);
    va_end(arguments);
    return false;
}
