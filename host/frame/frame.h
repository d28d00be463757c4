// The STOMP frame codec, which every way in and every client shares.
#pragma once

#include "base/buffer.h"
#include "base/decimal.h"
#include "base/memory.h"
#include "message/draft.h"

// Decides how headers are escaped. CONNECT and CONNECTED frames never are.
typedef enum { STOMP_1_2, STOMP_1_1, STOMP_1_0 } frame_version;

typedef struct {
    bytes name, value;
} frame_header;

// It points into the input and the parser, so it lasts until either changes.
typedef struct {
    bytes command;
    const frame_header *headers; // unescaped, in order, repeats included
    size_t header_count;
    bytes body;
} frame;

// How far the parser has come in an unfinished frame. All are offsets from the frame's start.
typedef struct {
    size_t scanned, line, command_len, body, body_len;
    bool sized; // body_len came from content-length
} frame_progress;

typedef struct {
    uint32_t start, name_len, value_len;
} frame_line;

// Zero-initialise it. The first two fields may be set between frames; the rest is private.
typedef struct {
    frame_version version;
    bool trusting; // the peer is a host, which has applied limits of its own
    frame_progress progress;
    ARRAY(frame_line) lines;
    ARRAY(frame_header) headers;
    buffer unescaped;
} frame_parser;

typedef enum { FRAME_READY, FRAME_PARTIAL, FRAME_BAD } frame_status;

// Parses one frame, and moves `input` past it and past any heart-beats before it. After
// FRAME_PARTIAL, call again with what is left of `input` (it may move) and more: nothing is scanned
// twice. `last` says that no more will come, which makes the final NUL optional, and FRAME_PARTIAL
// then means that no frame is left. A limit is FRAME_BAD as soon as it is known to be passed, and
// `out` then holds the headers read so far.
frame_status frame_parse(frame_parser *p, bytes *input, bool last, frame *out, fault *f);
void frame_parser_free(frame_parser *p);

// Whether the command is CONNECT or its synonym.
bool frame_connects(bytes command);
bool frame_escapes(frame_version version, bytes command);

// The first header of that name, or an absent string. Inline, a constant name needs no memcmp.
static inline bytes frame_get(const frame *fr, bytes name) {
    for (size_t i = 0; i < fr->header_count; i++)
        if (bytes_equal(name, fr->headers[i].name))
            return fr->headers[i].value;
    return NO_BYTES;
}

// Without the spaces around it.
bytes frame_trim(bytes text);
// Reads a whole number of decimal digits, of at most 18.
bool frame_number(bytes text, uint64_t *number);
// Reads the heart-beat header, which is "0,0" if absent.
bool frame_heart_beats(const frame *fr, uint64_t *sends_ms, uint64_t *wants_ms);
// Gives every header to a draft that has been begun.
bool frame_fill_draft(const frame *fr, draft *d, fault *f);
// The caller's new message from a SEND frame, or NULL. The draft is scratch space.
message *frame_to_message(const frame *fr, draft *d, fault *f);

// Appends a frame to `out`: frame_begin, any headers, then frame_end or frame_end_with.
typedef struct {
    buffer *out;
    frame_version version;
} frame_writer;

frame_writer frame_begin(buffer *out, frame_version version, bytes command);
// An absent value writes nothing. What the version cannot carry (a NUL, or a line break that it has
// no escape for) is written as a space, so that no text can add a header or end the frame.
void frame_put(frame_writer w, bytes name, bytes text);
// Ends a header whose start the caller has appended, with the rest of its value.
void frame_end_header(frame_writer w, bytes text);

// For a name and a value that are present, and have nothing to escape.
static inline void frame_put_plain(frame_writer w, bytes name, bytes text) {
    char *out = mempcpy(buffer_extend(w.out, name.len + text.len + 2), name.ptr, name.len);
    *out = ':';
    *(char *)mempcpy(out + 1, text.ptr, text.len) = '\n';
}

// In these two, the name has nothing to escape. The value must be present.
static inline void frame_put_value(frame_writer w, bytes name, bytes text) {
    *(char *)mempcpy(buffer_extend(w.out, name.len + 1), name.ptr, name.len) = ':';
    frame_end_header(w, text);
}

static inline void frame_put_number(frame_writer w, bytes name, uint64_t number) {
    char scratch[DECIMAL_SIZE];
    frame_put_plain(w, name, decimal_write_digits(number, scratch));
}

// The headers that a header_cursor gives. The first of a name counts, so write your own before
// these.
void frame_put_message(frame_writer w, const message *m, unsigned omitted);
void frame_end(frame_writer w);
// Writes content-length and the body.
void frame_end_with(frame_writer w, bytes body);
// Describes the fault, in a frame that was begun as ERROR.
void frame_end_error(frame_writer w, const fault *f);
// A whole RECEIPT frame, or an ERROR frame with `message` and `code`. `receipt` may be absent.
void frame_write_receipt(buffer *out, frame_version version, bytes receipt);
void frame_write_error(buffer *out, frame_version version, bytes receipt, const fault *f);
// The fault that an ERROR frame describes. Returns false.
bool frame_read_error(const frame *fr, fault *f);
