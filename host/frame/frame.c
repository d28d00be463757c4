// Reading frames. Errors never quote a header line, which might hold a token.
#include "frame/frame.h"

#include "base/decimal.h"
#include "base/limit.h"

#define COMMAND_MAX 16
// Keeps the offsets in a frame_line from overflowing.
#define TRUSTED_BYTES ((size_t)1 << 31)

static size_t header_limit(const frame_parser *p) {
    return p->trusting ? TRUSTED_BYTES : limits.header_bytes;
}

static size_t body_limit(const frame_parser *p) {
    return p->trusting ? TRUSTED_BYTES : limits.body_bytes;
}

static frame_status invalid(fault *f, const char *text) {
    fault_set(f, FAULT_INVALID, "%s", text);
    return FRAME_BAD;
}

static frame_status too_large(fault *f, const char *subject, size_t limit) {
    fault_set(f, FAULT_TOO_LARGE, "%s larger than the limit of %zu bytes", subject, limit);
    return FRAME_BAD;
}

static bytes skip_line_ends(bytes text) {
    while (text.len && (text.ptr[0] == '\n' || text.ptr[0] == '\r'))
        text = bytes_after(text, 1);
    return text;
}

static frame_status scan_command(frame_progress *at, bytes in, fault *f) {
    size_t length = 0;
    while (length < in.len && length < COMMAND_MAX && in.ptr[length] >= 'A' &&
           in.ptr[length] <= 'Z')
        length++;
    size_t end = length + (length < in.len && in.ptr[length] == '\r');
    if (end == in.len)
        return FRAME_PARTIAL;
    if (bytes_start_with(in, BYTES("GET ")))
        return invalid(f, "expected a STOMP frame: this port takes no HTTP and no WebSocket");
    if (in.ptr[end] != '\n')
        return invalid(f, "expected a STOMP frame, whose first line is a command such as SEND");
    at->command_len = length;
    at->line = at->scanned = end + 1;
    return FRAME_READY;
}

// Notes the header lines up to the blank one, which sets `progress.body`.
static frame_status scan_lines(frame_parser *p, bytes in, fault *f) {
    frame_progress *at = &p->progress;
    size_t end = in.len < header_limit(p) ? in.len : header_limit(p);
    while (at->scanned < end) {
        const char *newline = memchr(in.ptr + at->scanned, '\n', end - at->scanned);
        if (!newline) {
            at->scanned = end;
            break;
        }
        const char *line = in.ptr + at->line;
        size_t length = (size_t)(newline - line) - (newline[-1] == '\r');
        at->scanned = (size_t)(newline - in.ptr) + 1;
        if (length == 0) {
            at->body = at->scanned;
            return FRAME_READY;
        }
        const char *colon = memchr(line, ':', length);
        if (!colon || colon == line) {
            fault_set(f, FAULT_INVALID,
                      "line %zu of the frame is neither name:value nor the blank line before the "
                      "body",
                      p->lines.count + 2);
            return FRAME_BAD;
        }
        uint32_t name_len = (uint32_t)(colon - line);
        ARRAY_PUSH(p->lines,
                   (frame_line){(uint32_t)at->line, name_len, (uint32_t)length - name_len - 1});
        at->line = at->scanned;
    }
    return end == header_limit(p) ? too_large(f, "the headers are", end) : FRAME_PARTIAL;
}

static frame_status scan_head(frame_parser *p, bytes in, fault *f) {
    frame_progress *at = &p->progress;
    frame_status status = at->command_len ? FRAME_READY : scan_command(at, in, f);
    if (status != FRAME_READY)
        return status;
    size_t from = at->scanned;
    status = scan_lines(p, in, f);
    if (memchr(in.ptr + from, '\0', at->scanned - from))
        return invalid(f, "the frame has a NUL before the blank line that ends its headers");
    return status;
}

// The caller has made room, so that earlier results stay where they are.
static bool unescape(buffer *out, bytes *text) {
    size_t start = out->len;
    for (size_t i = 0; i < text->len; i++) {
        char byte = text->ptr[i];
        if (byte == '\\') {
            static const char codes[] = "ncr\\", meanings[] = "\n:\r\\";
            const char *code = ++i < text->len ? strchr(codes, text->ptr[i]) : NULL;
            if (!code)
                return false;
            byte = meanings[code - codes];
        }
        out->ptr[out->len++] = byte;
    }
    *text = (bytes){out->ptr + start, out->len - start};
    return true;
}

bytes frame_trim(bytes text) {
    while (text.len && text.ptr[0] == ' ')
        text = bytes_after(text, 1);
    while (text.len && text.ptr[text.len - 1] == ' ')
        text.len--;
    return text;
}

// Turns the noted lines into headers, and returns false at a bad escape.
static bool read_headers(frame_parser *p, bytes in, bool escaped, frame *out) {
    bytes command = {in.ptr, p->progress.command_len};
    size_t head_len = p->progress.line;
    if (escaped) {
        p->unescaped.len = 0;
        buffer_extend(&p->unescaped, head_len);
        p->unescaped.len = 0;
    }
    bool ok = true;
    p->headers.count = 0;
    for (size_t i = 0; i < p->lines.count; i++) {
        frame_line line = p->lines.items[i];
        frame_header header = {{in.ptr + line.start, line.name_len},
                               {in.ptr + line.start + line.name_len + 1, line.value_len}};
        if (p->version == STOMP_1_0) // whose own examples pad their values
            header.value = frame_trim(header.value);
        if (!escaped ||
            (unescape(&p->unescaped, &header.name) && unescape(&p->unescaped, &header.value)))
            ARRAY_PUSH(p->headers, header);
        else
            ok = false;
    }
    *out = (frame){command, p->headers.items, p->headers.count, BYTES("")};
    return ok;
}

// Some clients escape a STOMP frame's headers, but stomp.py and Spring write it as they do CONNECT.
static bool build_head(frame_parser *p, bytes in, frame *out) {
    bytes command = {in.ptr, p->progress.command_len};
    bool escaped = memchr(in.ptr, '\\', p->progress.line) && frame_escapes(p->version, command);
    return read_headers(p, in, escaped, out) ||
           (frame_connects(command) && read_headers(p, in, false, out));
}

static frame_status read_head(frame_parser *p, bytes in, frame *out, fault *f) {
    frame_status status = scan_head(p, in, f);
    if (status != FRAME_READY)
        return status;
    if (!build_head(p, in, out))
        return invalid(f, "a header has a backslash that is not one of \\\\, \\n, \\r and \\c");
    bytes length = frame_get(out, BYTES("content-length"));
    if (!length.ptr)
        return FRAME_READY;
    uint64_t body_len;
    if (!frame_number(frame_trim(length), &body_len))
        return invalid(f, "content-length: expected a number of bytes");
    if (body_len > body_limit(p))
        return too_large(f, "the body is", body_limit(p));
    p->progress.sized = true;
    p->progress.body_len = body_len;
    return FRAME_READY;
}

// Sets `progress.body_len`, and `progress.scanned` to the end of the frame.
static frame_status scan_body(frame_parser *p, bytes in, bool last, fault *f) {
    frame_progress *at = &p->progress;
    size_t end = at->body + at->body_len;
    if (!at->sized) {
        const char *nul = memchr(in.ptr + at->scanned, '\0', in.len - at->scanned);
        end = at->scanned = nul ? (size_t)(nul - in.ptr) : in.len;
        at->body_len = end - at->body;
        if (at->body_len > body_limit(p))
            return too_large(f, "the body is", body_limit(p));
    }
    if (end > in.len && last)
        return invalid(f, "the body is shorter than its content-length");
    if (end >= in.len && !last)
        return FRAME_PARTIAL;
    if (end < in.len && in.ptr[end] == '\0')
        at->scanned = end + 1;
    else if (last && skip_line_ends(bytes_after(in, end)).len == 0)
        at->scanned = in.len;
    else
        return invalid(f, "the body is longer than its content-length, which counts bytes");
    return FRAME_READY;
}

frame_status frame_parse(frame_parser *p, bytes *input, bool last, frame *out, fault *f) {
    frame_progress *at = &p->progress;
    if (!at->command_len)
        *input = skip_line_ends(*input);
    if (input->len == 0)
        return FRAME_PARTIAL;
    bool resumed = at->body != 0;
    frame_status status = resumed ? FRAME_READY : read_head(p, *input, out, f);
    if (status == FRAME_PARTIAL && last)
        status = invalid(f, "the frame ends before the blank line that follows its headers");
    if (status == FRAME_READY)
        status = scan_body(p, *input, last, f);
    if (status == FRAME_PARTIAL)
        return status;
    if (resumed || status == FRAME_BAD)
        build_head(p, *input, out);
    if (status == FRAME_READY) {
        out->body = (bytes){input->ptr + at->body, at->body_len};
        *input = bytes_after(*input, at->scanned);
    }
    *at = (frame_progress){0};
    p->lines.count = 0;
    return status;
}

void frame_parser_free(frame_parser *p) {
    free(p->lines.items);
    free(p->headers.items);
    buffer_free(&p->unescaped);
    *p = (frame_parser){0};
}

bool frame_escapes(frame_version version, bytes command) {
    return version != STOMP_1_0 && !bytes_equal(command, BYTES("CONNECT")) &&
           !bytes_equal(command, BYTES("CONNECTED"));
}

bool frame_connects(bytes command) {
    return bytes_equal(command, BYTES("CONNECT")) || bytes_equal(command, BYTES("STOMP"));
}

bool frame_number(bytes text, uint64_t *number) {
    return text.len <= 18 && decimal_read_digits(text, number);
}

bool frame_heart_beats(const frame *fr, uint64_t *sends_ms, uint64_t *wants_ms) {
    bytes text = frame_get(fr, BYTES("heart-beat"));
    *sends_ms = *wants_ms = 0;
    if (!text.ptr)
        return true;
    const char *comma = memchr(text.ptr, ',', text.len);
    size_t first_len = comma ? (size_t)(comma - text.ptr) : 0;
    return comma && frame_number(frame_trim((bytes){text.ptr, first_len}), sends_ms) &&
           frame_number(frame_trim(bytes_after(text, first_len + 1)), wants_ms);
}

bool frame_fill_draft(const frame *fr, draft *d, fault *f) {
    for (size_t i = 0; i < fr->header_count; i++)
        if (!draft_header(d, fr->headers[i].name, fr->headers[i].value, f))
            return false;
    return true;
}

message *frame_to_message(const frame *fr, draft *d, fault *f) {
    draft_begin(d);
    return frame_fill_draft(fr, d, f) ? draft_finish(d, fr->body, f) : NULL;
}

bool frame_read_error(const frame *fr, fault *f) {
    fault_code code = fault_named(frame_get(fr, BYTES("code")), FAULT_INVALID);
    bytes text = frame_get(fr, BYTES("message")), detail = fr->body;
    if (!text.ptr)
        text = BYTES("the peer sent an ERROR frame");
    if (bytes_start_with(detail, text))
        detail.len = 0;
    return fault_set(f, code, "%.*s%s%.*s", (int)text.len, text.ptr, detail.len ? ": " : "",
                     BYTES_QUOTE(detail));
}
