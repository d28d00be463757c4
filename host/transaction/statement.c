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

// An element is its type in a byte, then eight bytes of its number or length, then any text.
#define ELEMENT_HEAD_BYTES (1 + sizeof(int64_t))

void cell_list_add(buffer *list, const cell *element) {
    int64_t number = cell_has_text(element)       ? (int64_t)element->text.len
                     : element->type == CELL_NULL ? 0
                                                  : element->integer;
    char *head = buffer_extend(list, ELEMENT_HEAD_BYTES);
    *head = (char)element->type;
    memcpy(head + 1, &number, sizeof number);
    if (cell_has_text(element))
        buffer_append(list, element->text);
}

size_t cell_list_open(buffer *list, cell_type type) {
    cell_list_add(list, &(cell){type, .text = NO_BYTES});
    return list->len;
}

void cell_list_close(buffer *list, size_t opened) {
    int64_t length = (int64_t)(list->len - opened);
    memcpy(list->ptr + opened - sizeof length, &length, sizeof length);
}

bool cell_list_next(bytes *list, cell *element) {
    if (!list->len)
        return false;
    element->type = (unsigned char)*list->ptr;
    memcpy(&element->integer, list->ptr + 1, sizeof element->integer);
    *list = bytes_after(*list, ELEMENT_HEAD_BYTES);
    if (cell_has_text(element)) {
        element->text = (bytes){list->ptr, (size_t)element->integer};
        *list = bytes_after(*list, element->text.len);
    }
    return true;
}
