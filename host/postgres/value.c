#include "postgres/value.h"

#include "postgres/libpq.h"

#include <arpa/inet.h>
#include <stdlib.h>

typedef struct {
    uint32_t dimensions, has_nulls, element, count, first_index;
} array_head;

void pg_array_start(buffer *array, pg_type element) {
    array_head head = {htonl(1), 0, htonl(element), 0, htonl(1)};
    array->len = 0;
    buffer_append(array, (bytes){(const char *)&head, sizeof head});
}

void pg_array_add(buffer *array, bytes element) {
    uint32_t length = htonl(element.ptr ? (uint32_t)element.len : UINT32_MAX);
    buffer_append(array, (bytes){(const char *)&length, sizeof length});
    buffer_append(array, element);
    array_head *head = (array_head *)array->ptr;
    head->count = htonl(ntohl(head->count) + 1);
}

void pg_array_add_integer(buffer *array, int64_t element) {
    pg_type type = ntohl(((const array_head *)array->ptr)->element);
    size_t size = type == PG_INT8 ? 8 : type == PG_INT4 ? 4 : type == PG_INT2 ? 2 : 1;
    uint64_t ordered = htobe64((uint64_t)element);
    pg_array_add(array, (bytes){(const char *)&ordered + sizeof ordered - size, size});
}

int pg_row_count(const pg_rows *rows) {
    return libpq.PQntuples(rows);
}

int64_t pg_changes(const pg_rows *rows) {
    PGresult *result = (PGresult *)rows;
    if (bytes_start_with(bytes_of(libpq.PQcmdStatus(result)), BYTES("SELECT")))
        return 0;
    return strtoll(libpq.PQcmdTuples(result), NULL, 10);
}

bytes pg_bytes(const pg_rows *rows, int row, int column) {
    if (libpq.PQgetisnull(rows, row, column))
        return NO_BYTES;
    return (bytes){libpq.PQgetvalue(rows, row, column),
                   (size_t)libpq.PQgetlength(rows, row, column)};
}

int64_t pg_integer(const pg_rows *rows, int row, int column) {
    bytes value = pg_bytes(rows, row, column);
    uint64_t integer = value.len && value.ptr[0] & 0x80 ? UINT64_MAX : 0;
    for (size_t i = 0; i < value.len; i++)
        integer = integer << 8 | (uint8_t)value.ptr[i];
    return (int64_t)integer;
}

void pg_rows_free(pg_rows *rows) {
    if (rows)
        libpq.PQclear(rows);
}
