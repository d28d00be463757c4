#include "base/text_lines.h"

#include "base/memory.h"

#define SIGNATURE(text)                                                                            \
    { text, sizeof(text) - 1 }
#define COMPRESSED(format, command) "is compressed with " format "; pipe it through " command
#define NOT_LINES(format) "is " format ", not lines of text"
#define WIDE(encoding) "is saved as " encoding "; save it as UTF-8"

// The first match counts. None of these can start an ordinary text.
static const struct {
    size_t offset;
    bytes signature;
    const char *problem;
} formats[] = {
    {0, SIGNATURE("\x1F\x8B"), COMPRESSED("gzip", "zcat")},
    {0, SIGNATURE("\x1F\x9D"), COMPRESSED("compress", "zcat")},
    {0, SIGNATURE("\x28\xB5\x2F\xFD"), COMPRESSED("zstd", "zstdcat")},
    {0,
     SIGNATURE("\xFD"
               "7zXZ"),
     COMPRESSED("xz", "xzcat")},
    {0, SIGNATURE("\x04\x22\x4D\x18"), COMPRESSED("lz4", "lz4cat")},
    {4, SIGNATURE("1AY&SY"), COMPRESSED("bzip2", "bzcat")},
    {0, SIGNATURE("\x78\x9C"), COMPRESSED("zlib", "pigz -dz")},
    {0, SIGNATURE("PK\x03\x04"), NOT_LINES("a zip archive or a spreadsheet")},
    {0, SIGNATURE("7z\xBC\xAF\x27\x1C"), NOT_LINES("a 7z archive")},
    {0, SIGNATURE("Rar!\x1A\x07"), NOT_LINES("a RAR archive")},
    {257, SIGNATURE("ustar\0"), NOT_LINES("a tar archive")},
    {257, SIGNATURE("ustar  \0"), NOT_LINES("a tar archive")},
    {0, SIGNATURE("\xD0\xCF\x11\xE0"), NOT_LINES("an Excel or Word document")},
    {0, SIGNATURE("%PDF-"), NOT_LINES("a PDF document")},
    {0, SIGNATURE("{\\rtf1"), NOT_LINES("an RTF document")},
    {0, SIGNATURE("PAR1\x15"), NOT_LINES("a Parquet file")},
    {0, SIGNATURE("Obj\x01"), NOT_LINES("an Avro file")},
    {0, SIGNATURE("SQLite format 3\0"), NOT_LINES("an SQLite database")},
    {0, SIGNATURE("\xFF\xFE\0\0"), WIDE("UTF-32")},
    {0, SIGNATURE("\0\0\xFE\xFF"), WIDE("UTF-32")},
    {0, SIGNATURE("\xFF\xFE"), WIDE("UTF-16")},
    {0, SIGNATURE("\xFE\xFF"), WIDE("UTF-16")},
};

// With no byte order mark, every other byte of its first characters is zero.
static bool is_bare_utf16(bytes start) {
    const char *p = start.ptr;
    return start.len >= 4 && !p[0] == !p[2] && !p[1] == !p[3] && !p[0] != !p[1];
}

// Text may hold a stray control character, and the few that separate its fields or colour it. One
// byte in fifteen of compressed or encrypted data is some other one.
static bool is_binary(bytes start) {
    size_t count = 0,
           length = start.len < TEXT_LINES_SIGNATURE_BYTES ? start.len : TEXT_LINES_SIGNATURE_BYTES;
    for (size_t i = 0; i < length; i++) {
        unsigned char byte = (unsigned char)start.ptr[i];
        count += byte == 0 || (byte > 3 && byte < '\a') || (byte > '\r' && byte < '\x1A');
    }
    return count > 1 && count * 50 > length;
}

const char *text_lines_file_problem(bytes start) {
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        if (start.len >= formats[i].offset &&
            bytes_start_with(bytes_after(start, formats[i].offset), formats[i].signature))
            return formats[i].problem;
    if (is_bare_utf16(start))
        return WIDE("UTF-16");
    return is_binary(start) ? NOT_LINES("binary data") : NULL;
}

const char *text_lines_first_problem(bytes line) {
    while (line.len && line.ptr[line.len - 1] == '\r')
        line.len--;
    if (memchr(line.ptr, '\r', line.len))
        return "ends its lines with CR alone; save it with LF or CRLF";
    for (size_t i = 0; i < line.len; i++)
        if (!memchr("[{ \t", line.ptr[i], 4))
            return NULL;
    return "holds JSON that is spread over lines; jq -c writes each value on one line";
}
