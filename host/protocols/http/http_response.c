#include "protocols/http/http_response.h"

#include "base/decimal.h"

#include <event2/util.h>
#include <stdio.h>
#include <time.h>

static void append_number(buffer *out, size_t number) {
    char text[DECIMAL_SIZE];
    buffer_append(out, decimal_write_digits(number, text));
}

static bytes date_header(void) {
    static char line[64];
    static time_t written_at;
    time_t now = time(NULL);
    if (now != written_at) {
        struct tm parts;
        char date[32];
        evutil_date_rfc1123(date, sizeof date, gmtime_r(&now, &parts));
        snprintf(line, sizeof line, "\r\nDate: %s", date);
        written_at = now;
    }
    return bytes_of(line);
}

void http_response_write_head(buffer *out, const http_response *response, bytes connection) {
    buffer_append(out, BYTES("HTTP/1.1 "));
    append_number(out, response->status);
    buffer_put(out, ' ');
    buffer_append(out, bytes_of(http_status_str(response->status)));
    buffer_append(out, date_header());
    buffer_append(out, BYTES("\r\nContent-Type: "));
    buffer_append(out, response->content_type);
    buffer_append(out, BYTES("\r\nContent-Length: "));
    append_number(out, response->body.len);
    buffer_append(out, BYTES("\r\nX-Content-Type-Options: nosniff\r\n"));
    if (connection.ptr)
        buffer_printf(out, "Connection: %.*s\r\n", BYTES_QUOTE(connection));
    buffer_append(out, response->headers);
    buffer_append(out, BYTES("\r\n"));
}
