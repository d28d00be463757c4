// Writing frames.
#include "frame/frame.h"

#include "message/header.h"

frame_writer frame_begin(buffer *out, frame_version version, bytes command) {
    buffer_append(out, command);
    buffer_put(out, '\n');
    return (frame_writer){out, frame_escapes(version, command) ? version : STOMP_1_0};
}

static char *write_escaped(char *out, bytes text, frame_version version, bool is_name) {
    static const char escapes[256] = {
        ['\0'] = ' ', ['\n'] = 'n', ['\r'] = 'r', [':'] = 'c', ['\\'] = '\\'};
    for (size_t i = 0; i < text.len; i++) {
        char byte = text.ptr[i], escape = escapes[(unsigned char)byte];
        if (!escape || (version == STOMP_1_0 && (byte == '\\' || (byte == ':' && !is_name)))) {
            *out++ = byte;
        } else if (version == STOMP_1_0 || !byte || (version == STOMP_1_1 && byte == '\r')) {
            *out++ = ' ';
        } else {
            *out++ = '\\';
            *out++ = escape;
        }
    }
    return out;
}

// Whether any of the eight bytes is a colon, a backslash, or CR or below.
static bool may_need_escape(uint64_t word) {
    const uint64_t each = UINT64_C(0x0101010101010101);
    uint64_t colons = word ^ each * ':', backslashes = word ^ each * '\\';
    return (((word - each * ('\r' + 1)) & ~word) | ((colons - each) & ~colons) |
            ((backslashes - each) & ~backslashes)) &
           each * 0x80;
}

// Nearly all text is plain, so it is checked and copied a word at a time. The last word overlaps.
static char *write_text(char *out, bytes text, frame_version version, bool is_name) {
    uint64_t word;
    if (text.len < sizeof word)
        return write_escaped(out, text, version, is_name);
    for (size_t done = 0; done < text.len; done += sizeof word) {
        size_t at = done + sizeof word <= text.len ? done : text.len - sizeof word;
        memcpy(&word, text.ptr + at, sizeof word);
        if (may_need_escape(word))
            return write_escaped(out + done, bytes_after(text, done), version, is_name);
        memcpy(out + at, &word, sizeof word);
    }
    return out + text.len;
}

void frame_end_header(frame_writer w, bytes text) {
    char *out = write_text(buffer_extend(w.out, 2 * text.len + 1), text, w.version, false);
    *out++ = '\n';
    w.out->len = (size_t)(out - w.out->ptr);
}

void frame_put(frame_writer w, bytes name, bytes text) {
    if (!text.ptr || name.len == 0)
        return;
    char *out = write_text(buffer_extend(w.out, 2 * name.len + 1), name, w.version, true);
    *out++ = ':';
    w.out->len = (size_t)(out - w.out->ptr);
    frame_end_header(w, text);
}

void frame_put_message(frame_writer w, const message *m, unsigned omitted) {
    for (header_cursor c = {.message = m, .omitted = omitted}; header_next(&c);) {
        if (c.id == HEADER_NONE)
            frame_put(w, c.name, c.text);
        else if (c.id < FIELD_COUNT)
            frame_put_value(w, c.name, c.text);
        else
            frame_put_plain(w, c.name, c.text);
    }
}

void frame_end(frame_writer w) {
    buffer_append(w.out, BYTES("\n\0"));
}

void frame_end_with(frame_writer w, bytes body) {
    frame_put_number(w, HEADER_TEXT(HEADER_CONTENT_LENGTH), body.len);
    buffer_put(w.out, '\n');
    buffer_append(w.out, body);
    buffer_put(w.out, '\0');
}

void frame_write_receipt(buffer *out, frame_version version, bytes receipt) {
    frame_writer w = {out, version};
    buffer_append(out, BYTES("RECEIPT\n"));
    frame_put(w, BYTES("receipt-id"), receipt);
    frame_end(w);
}

void frame_end_error(frame_writer w, const fault *f) {
    frame_put(w, BYTES("code"), bytes_of(fault_name(f->code)));
    frame_put(w, BYTES("message"), bytes_of(f->text));
    frame_put(w, BYTES("content-type"), BYTES("text/plain"));
    frame_end_with(w, bytes_of(f->text));
}

void frame_write_error(buffer *out, frame_version version, bytes receipt, const fault *f) {
    frame_writer w = frame_begin(out, version, BYTES("ERROR"));
    frame_put(w, BYTES("receipt-id"), receipt);
    frame_end_error(w, f);
}
