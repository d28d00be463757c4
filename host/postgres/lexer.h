// Splits SQL into tokens as PostgreSQL does, as far as placeholders and the fence need.
#pragma once

#include "base/bytes.h"

typedef struct {
    enum {
        SQL_END,
        SQL_WORD,
        SQL_QUOTED_NAME,
        SQL_STRING,
        SQL_NUMBER,
        SQL_SIGN, // one character, or :: or ??
    } kind;
    bytes text;
} sql_token;

// Takes the next token off `rest`, past any space and comments. An unclosed one runs to the end.
sql_token sql_next(bytes *rest);
static inline sql_token sql_peek(bytes rest) {
    return sql_next(&rest);
}
bool sql_is_name_byte(char byte);
// Whether it is one of these signs or unquoted words, which are in lower case with spaces between.
bool sql_is(sql_token token, const char *choices);
// The same for a name, which may be quoted.
bool sql_names(sql_token token, const char *choices);
