#include "modules/body_text.h"

#include "base/dynamic.h"
#include "base/limit.h"
#include "base/memory.h"
#include "base/position.h"
#include "base/utf8.h"

#include <errno.h>
#include <iconv.h>
#include <stdio.h>
#include <strings.h>
#define ZLIB_CONST
#include <zlib.h>

#define ZLIB_FUNCTIONS(X) X(inflate) X(inflateEnd) X(inflateInit2_) X(inflateReset)
DYNAMIC_LIBRARY(zlib, "libz.so.1", ZLIB_FUNCTIONS);

#define GZIP_MARK BYTES("\x1F\x8B")
#define STEP_BYTES 65536
// Each layer can cost as much work as a whole body.
#define MOST_LAYERS 3

// As inflateInit2 spells them.
typedef enum { WRAP_NONE = -MAX_WBITS, WRAP_ZLIB = MAX_WBITS, WRAP_GZIP = MAX_WBITS + 16 } wrapping;

static bool starts_with_word(bytes text, const char *word) {
    return text.len >= strlen(word) && strncasecmp(text.ptr, word, strlen(word)) == 0;
}

static bool is_word(bytes text, const char *word) {
    return text.len == strlen(word) && starts_with_word(text, word);
}

static bool is_gzip(bytes coding) {
    return is_word(coding, "gzip") || is_word(coding, "x-gzip");
}

// Takes the last item off a list, less the spaces and quotes around it.
static bytes take_last(bytes *list, char separator) {
    size_t start = list->len;
    while (start && list->ptr[start - 1] != separator)
        start--;
    bytes item = bytes_after(*list, start);
    list->len = start ? start - 1 : 0;
    while (item.len && strchr(" \t\"", item.ptr[0]))
        item = bytes_after(item, 1);
    while (item.len && strchr(" \t\"", item.ptr[item.len - 1]))
        item.len--;
    return item;
}

static bool is_utf8_text(bytes text) {
    for (size_t step; text.len; text = bytes_after(text, step))
        if (!text.ptr[0] || !(step = utf8_length(text)))
            return false;
    return true;
}

static bool refuse_size(fault *f) {
    return fault_set(f, FAULT_TOO_LARGE, "it unpacks to more than limits.body, %zu bytes",
                     limits.body_bytes);
}

// Gzip files that were joined are one text, and zeros after the last are padding.
static int inflate_step(z_stream *z, buffer *out) {
    z->next_out = (Bytef *)buffer_extend(out, STEP_BYTES);
    z->avail_out = STEP_BYTES;
    int status = zlib.inflate(z, Z_NO_FLUSH);
    out->len -= z->avail_out;
    for (; status == Z_STREAM_END && z->avail_in && !*z->next_in; z->avail_in--)
        z->next_in++;
    return status == Z_STREAM_END && z->avail_in ? zlib.inflateReset(z) : status;
}

static bool decompress(bytes packed, wrapping wrap, buffer *out, fault *f) {
    if (!dynamic_load(&zlib_library, f))
        return false;
    z_stream z = {.next_in = (const Bytef *)packed.ptr, .avail_in = (uInt)packed.len};
    int status = zlib.inflateInit2_(&z, wrap, ZLIB_VERSION, sizeof z);
    while (status == Z_OK && out->len <= limits.body_bytes)
        status = inflate_step(&z, out);
    const char *why = z.msg ? z.msg : "it ends too soon";
    zlib.inflateEnd(&z);
    if (out->len > limits.body_bytes)
        return refuse_size(f);
    return status == Z_STREAM_END || fault_set(f, FAULT_INVALID, "its %s data is damaged: %s",
                                               wrap == WRAP_GZIP ? "gzip" : "deflate", why);
}

// HTTP's deflate has zlib's header, which some senders leave out.
static wrapping deflate_wrapping(bytes packed) {
    const unsigned char *p = (const unsigned char *)packed.ptr;
    return packed.len >= 2 && (p[0] & 0x0F) == Z_DEFLATED && (p[0] << 8 | p[1]) % 31 == 0
               ? WRAP_ZLIB
               : WRAP_NONE;
}

// Puts the result of a step in place of its input, which may have been in `room`.
static bool replace(bool made, buffer *result, buffer *room, bytes *text) {
    buffer_free(room);
    *room = *result;
    *text = buffer_bytes(room);
    return made;
}

// A label on plain text is passed over: a proxy may have decompressed the body, and AMQP clients
// put "utf-8" there.
static bool undo_layer(bytes coding, buffer *room, bytes *text, fault *f) {
    buffer out = {0};
    if (bytes_start_with(*text, GZIP_MARK))
        return replace(decompress(*text, WRAP_GZIP, &out, f), &out, room, text);
    if (is_word(coding, "deflate")) {
        if (decompress(*text, deflate_wrapping(*text), &out, f))
            return replace(true, &out, room, text);
        buffer_free(&out);
        return f->code == FAULT_INVALID && is_utf8_text(*text);
    }
    if (!coding.len || is_word(coding, "identity") || is_utf8_text(*text))
        return true;
    if (is_gzip(coding))
        return fault_set(f, FAULT_INVALID, "its content encoding is gzip, but it is not gzip data");
    return fault_set(f, FAULT_INVALID,
                     "its content encoding is '%.*s', and only gzip and deflate can be undone",
                     BYTES_QUOTE(coding));
}

bool body_decompress(labelled_body body, buffer *room, bytes *content, fault *f) {
    *content = body.content;
    bytes codings = body.encoding.ptr ? body.encoding : BYTES("");
    int layers = 0;
    do {
        if (++layers > MOST_LAYERS)
            return fault_set(f, FAULT_INVALID, "it has more than %d content encodings",
                             MOST_LAYERS);
        if (!undo_layer(take_last(&codings, ','), room, content, f))
            return false;
    } while (codings.len);
    return true;
}

bool body_is_compressed(bytes encoding) {
    bool known = encoding.len > 0;
    while (known && encoding.len) {
        bytes coding = take_last(&encoding, ',');
        known = is_gzip(coding) || is_word(coding, "deflate");
    }
    return known;
}

static bytes charset_of(bytes content_type, bytes text) {
    if (bytes_start_with(text, BYTES("\xFF\xFE")) || bytes_start_with(text, BYTES("\xFE\xFF")))
        return BYTES("UTF-16");
    while (content_type.len) {
        bytes parameter = take_last(&content_type, ';');
        if (starts_with_word(parameter, "charset="))
            return take_last(&parameter, '=');
    }
    return NO_BYTES;
}

// A sender names the set, so it may not choose among all of the system's converters.
static iconv_t open_converter(bytes charset) {
    static const char *const families[] = {"iso-8859-", "latin", "windows-125", "utf-16"};
    char name[16];
    snprintf(name, sizeof name, "%.*s", BYTES_QUOTE(charset));
    for (size_t i = 0; i < COUNT_OF(families); i++)
        if (starts_with_word(charset, families[i]) && !strchr(name, '/'))
            return iconv_open("UTF-8", name);
    return (iconv_t)-1;
}

static bool convert(bytes text, bytes charset, buffer *out, fault *f) {
    iconv_t converter = open_converter(charset);
    if (converter == (iconv_t)-1)
        return fault_set(f, FAULT_INVALID, "its charset is '%.*s', which cannot be read",
                         BYTES_QUOTE(charset));
    bool sound = true;
    while (sound && text.len && out->len <= limits.body_bytes) {
        size_t spare = STEP_BYTES;
        char *to = buffer_extend(out, spare);
        sound = iconv(converter, (char **)&text.ptr, &text.len, &to, &spare) != (size_t)-1 ||
                errno == E2BIG;
        out->len -= spare;
    }
    iconv_close(converter);
    if (!sound)
        return fault_set(f, FAULT_INVALID, "it is not valid %.*s", BYTES_QUOTE(charset));
    return out->len <= limits.body_bytes || refuse_size(f);
}

bool body_text(labelled_body body, buffer *room, bytes *text, fault *f) {
    if (!body_decompress(body, room, text, f))
        return false;
    // Many senders name a charset out of habit, and send UTF-8.
    bytes charset = charset_of(body.content_type, *text);
    buffer out = {0};
    if (charset.len && !is_word(charset, "utf-8") && !is_word(charset, "utf8") &&
        !is_utf8_text(*text) && !replace(convert(*text, charset, &out, f), &out, room, text))
        return false;
    *text = position_skip_bom(*text);
    return true;
}
