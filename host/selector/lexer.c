#include "selector/lexer.h"

#include "base/decimal.h"
#include "base/memory.h"
#include "base/utf8.h"

#include <math.h>

#define DIGITS "0123456789"
#define HEX_DIGITS DIGITS "abcdefABCDEF"

static const char *const spellings[TOKEN_COUNT] = {
    [TOKEN_NOT_EQUAL] = "<>",
    "<=",
    ">=",
    "=",
    "<",
    ">",
    "+",
    "-",
    "*",
    "/",
    "(",
    ")",
    ",",
    [TOKEN_AND] = "AND",
    "OR",
    "NOT",
    "BETWEEN",
    "LIKE",
    "ESCAPE",
    "IN",
    "IS",
    "NULL",
    "TRUE",
    "FALSE",
};

static bool is_one_of(char c, const char *set) {
    return c && strchr(set, c);
}

static token failed(const char *at, const char *error) {
    return (token){.kind = TOKEN_ERROR, .text = {at, 0}, .error = error};
}

// Java's letters are most of Unicode. These ranges are the spaces, punctuation and symbols that a
// word processor slips into text.
static bool is_wide_letter(bytes character) {
    static const uint32_t others[][2] = {
        {0x80, 0xA1},     {0xA6, 0xA9},     {0xAB, 0xB4},     {0xB6, 0xB9},
        {0xBB, 0xBF},     {0xD7, 0xD7},     {0xF7, 0xF7},     {0x2000, 0x203E},
        {0x2041, 0x206F}, {0x2190, 0x2BFF}, {0x3000, 0x3004}, {0x3008, 0x3020},
        {0xFEFF, 0xFEFF}, {0xFF05, 0xFF0F}, {0xFF1A, 0xFF20}, {0x1F000, 0x1FAFF},
    };
    uint32_t code = character.ptr[0] & (0x7F >> character.len);
    for (size_t i = 1; i < character.len; i++)
        code = code << 6 | (character.ptr[i] & 0x3F);
    for (size_t i = 0; i < COUNT_OF(others); i++)
        if (code >= others[i][0] && code <= others[i][1])
            return false;
    return true;
}

// The length of the letter or digit that starts the text, or 0.
static size_t letter_length(bytes text) {
    size_t length = utf8_length(text);
    if (length != 1)
        return length && is_wide_letter((bytes){text.ptr, length}) ? length : 0;
    char lower = (char)(text.ptr[0] | 0x20);
    return (lower >= 'a' && lower <= 'z') || is_one_of(text.ptr[0], DIGITS "_$");
}

// Unlike strncasecmp, this is the same in every locale.
static bool is_keyword(bytes word, const char *keyword) {
    size_t i = 0;
    while (i < word.len && keyword[i] && (word.ptr[i] & ~0x20) == keyword[i])
        i++;
    return i == word.len && !keyword[i];
}

// ActiveMQ's and Artemis's additions to the language. Each is an ordinary name unless a certain
// character follows.
static const char *advice_on_foreign(bytes word, const char *after) {
    static const struct {
        const char *word;
        char next;
        const char *advice;
    } words[] = {
        {"hyphenated_props", ':', "leave out hyphenated_props:, and put the name in double quotes"},
        {"convert_string_expressions", ':',
         "leave out convert_string_expressions:, as header text is converted anyway"},
        {"XPATH", '\'', "XPATH is not supported, as a selector cannot see the body"},
        {"XQUERY", '\'', "XQUERY is not supported, as a selector cannot see the body"},
        {"REGEX", '(', "REGEX is not supported: use LIKE"},
    };
    char next = after[strspn(after, " ")];
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (next == words[i].next && bytes_is_word(word, words[i].word))
            return words[i].advice;
    return NULL;
}

static token read_word(bytes rest) {
    bytes word = {rest.ptr, 0};
    for (size_t step; (step = letter_length(bytes_after(rest, word.len)));)
        word.len += step;
    const char *advice = advice_on_foreign(word, rest.ptr + word.len);
    if (advice)
        return failed(word.ptr, advice);
    for (token_kind kind = TOKEN_AND; kind < TOKEN_COUNT; kind++)
        if (is_keyword(word, spellings[kind]))
            return (token){.kind = kind, .text = word};
    return (token){.kind = TOKEN_IDENTIFIER, .text = word};
}

// A quote inside is written twice.
static token read_quoted(bytes rest) {
    char quote = rest.ptr[0];
    bool string = quote == '\'';
    for (size_t at = 1, step; at < rest.len; at += step) {
        step = utf8_length(bytes_after(rest, at));
        if (step == 0)
            return failed(rest.ptr + at, "the text is not UTF-8");
        if (rest.ptr[at] != quote || rest.ptr[at + step++] == quote)
            continue;
        if (!string && at == 1)
            return failed(rest.ptr, LEXER_QUOTES_ADVICE);
        return (token){.kind = string ? TOKEN_STRING : TOKEN_QUOTED_IDENTIFIER,
                       .text = {rest.ptr, at + 1}};
    }
    return failed(rest.ptr,
                  string ? "the string has no closing quote" : "the name has no closing quote");
}

// Java allows underscores between digits.
static const char *skip_digits(const char *p, const char *digits) {
    while (is_one_of(*p, digits)) {
        const char *next = p + 1 + strspn(p + 1, "_");
        p = is_one_of(*next, digits) ? next : p + 1;
    }
    return p;
}

// `plain` is the literal without its underscores or suffix.
static const char *convert_real(token *t, const char *plain, bool hex, bool single) {
    double real = INFINITY;
    if (hex)
        real = strtod(plain, NULL);
    else
        decimal_read_double(bytes_of(plain), &real);
    t->number = (value){VALUE_DOUBLE, .real = single ? (float)real : real};
    return isfinite(t->number.real) ? NULL : "the number is too large";
}

static const char *convert_integer(token *t, const char *plain, int base) {
    base = base == 10 && plain[0] == '0' ? 8 : base;
    uint64_t sum = 0;
    for (const char *p = plain + (base == 2 || base == 16 ? 2 : 0); *p; p++) {
        int digit = *p <= '9' ? *p - '0' : (*p | 0x20) - 'a' + 10;
        if (digit >= base)
            return "a number that starts with 0 is octal, and has no 8 or 9";
        if (__builtin_mul_overflow(sum, base, &sum) || __builtin_add_overflow(sum, digit, &sum))
            return "the integer does not fit in 64 bits";
    }
    // As in Java, the other bases may set the sign bit.
    t->number = (value){VALUE_INTEGER, .integer = (int64_t)sum};
    t->needs_minus = base == 10 && sum > INT64_MAX;
    return t->needs_minus && t->number.integer != INT64_MIN ? "the integer does not fit in 64 bits"
                                                            : NULL;
}

static token read_number(const char *start) {
    int base = 10;
    if (start[0] == '0' && is_one_of(start[1], "xXbB"))
        base = is_one_of(start[1], "xX") ? 16 : 2;
    const char *digits = base == 16 ? HEX_DIGITS : base == 2 ? "01" : DIGITS;
    const char *first = base == 10 ? start : start + 2;
    const char *end = skip_digits(first, digits);
    bool point = base != 2 && *end == '.';
    if (point)
        end = skip_digits(end + 1, digits);
    if (end == first + point)
        return failed(start, "the number has no digits");
    bool exponent = base != 2 && is_one_of(*end, base == 16 ? "pP" : "eE");
    if (exponent) {
        end += 1 + is_one_of(end[1], "+-");
        if (!is_one_of(*end, DIGITS))
            return failed(start, "the number's exponent has no digits");
        end = skip_digits(end, DIGITS);
    } else if (point && base == 16) {
        return failed(start, "a hexadecimal fraction needs an exponent");
    }
    bool real = point || exponent || (base == 10 && is_one_of(*end, "fFdD"));
    bool suffix = is_one_of(*end, real ? "fFdD" : "lL");

    char *plain = memory_zeroed(end - start + 1), *out = plain;
    for (const char *p = start; p < end; p++)
        if (*p != '_')
            *out++ = *p;
    token t = {.kind = TOKEN_NUMBER, .text = {start, end + suffix - start}};
    const char *error = real ? convert_real(&t, plain, base == 16, is_one_of(*end, "fF"))
                             : convert_integer(&t, plain, base);
    free(plain);
    return error ? failed(start, error) : t;
}

static token read_symbol(bytes rest) {
    static const char *const mistakes[][2] = {
        {"==", "write = in place of =="},
        {"!=", "write <> in place of !="},
        {"!", "write NOT in place of !"},
        {"&&", "write AND in place of &&"},
        {"||", "write OR in place of ||"},
        {"`", "a name takes double quotes"},
        {"\u2018", "strings take straight single quotes"},
        {"\u2019", "strings take straight single quotes"},
        {"\u201C", "strings take straight single quotes"},
        {"\u00A0", "a no-break space is not white space"},
    };
    for (size_t i = 0; i < COUNT_OF(mistakes); i++)
        if (bytes_start_with(rest, bytes_of(mistakes[i][0])))
            return failed(rest.ptr, mistakes[i][1]);
    for (token_kind kind = TOKEN_NOT_EQUAL; kind < TOKEN_AND; kind++)
        if (bytes_start_with(rest, bytes_of(spellings[kind])))
            return (token){.kind = kind, .text = {rest.ptr, strlen(spellings[kind])}};
    return failed(rest.ptr, utf8_length(rest) ? "unexpected character" : "the text is not UTF-8");
}

token lexer_next(bytes *rest) {
    *rest = bytes_after(*rest, strspn(rest->ptr, " \t\f\r\n"));
    const char *p = rest->ptr;
    token t;
    if (rest->len == 0)
        t = (token){.kind = TOKEN_END, .text = *rest};
    else if (*p == '\'' || *p == '"')
        t = read_quoted(*rest);
    else if (is_one_of(p[*p == '.'], DIGITS))
        t = read_number(p);
    else if (letter_length(*rest))
        t = read_word(*rest);
    else
        t = read_symbol(*rest);
    *rest = bytes_after(*rest, t.text.len);
    return t;
}
