#include "store/sql_error.h"

#include <stdarg.h>
#include <stdio.h>

int sql_error_set(sql_error *error, int code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->text, sizeof error->text, format, arguments);
    va_end(arguments);
    return error->code = code;
}
