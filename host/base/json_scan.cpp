// C++ only because RapidJSON is templates. Nothing here needs the C++ run-time library.
extern "C" {
#include "base/json_scan.h"

#include "base/utf8.h"
}

#ifdef __SSE2__
#define RAPIDJSON_SSE2
#endif
// Parsing in place allocates nothing.
#define RAPIDJSON_DELETE(pointer) ((void)(pointer))
#include <rapidjson/reader.h>

#include <strings.h>

namespace {

using namespace rapidjson;

struct handler : BaseReaderHandler<UTF8<>, handler> {
    const char *text;
    json_token *first, *next;
    size_t depth_left;
    uint32_t innermost; // the open container, whose `offset` links to the one around it

    bool add(uint32_t kind, size_t offset = 0, uint32_t length = 0) {
        *next++ = {uint32_t(offset), kind, length};
        return true;
    }
    bool open(uint32_t kind) {
        if (depth_left-- == 0)
            return false;
        add(kind, innermost);
        innermost = uint32_t(next - 1 - first);
        return true;
    }
    bool close(SizeType count) {
        depth_left++;
        first[innermost].length = count;
        innermost = first[innermost].offset;
        return true;
    }

    bool Null() {
        return add(JSON_NULL);
    }
    bool Bool(bool truth) {
        return add(truth ? JSON_TRUE : JSON_FALSE);
    }
    bool RawNumber(const char *start, SizeType length, bool) {
        return add(JSON_NUMBER, start - text, length);
    }
    bool String(const char *start, SizeType length, bool) {
        return add(JSON_STRING, start - text, length);
    }
    bool StartObject() {
        return open(JSON_OBJECT);
    }
    bool EndObject(SizeType count) {
        return close(count);
    }
    bool StartArray() {
        return open(JSON_ARRAY);
    }
    bool EndArray(SizeType count) {
        return close(count);
    }
};

const char *describe(ParseErrorCode code, char found) {
    switch (code) {
    case kParseErrorTermination:
        return nullptr;
    case kParseErrorDocumentRootNotSingular:
        return "more text follows the value";
    case kParseErrorObjectMissName:
        return "expected a member's name in double quotes";
    case kParseErrorObjectMissColon:
        return "expected ':'";
    case kParseErrorObjectMissCommaOrCurlyBracket:
        return "expected ',' or '}'";
    case kParseErrorArrayMissCommaOrSquareBracket:
        return "expected ',' or ']'";
    case kParseErrorStringUnicodeEscapeInvalidHex:
        return "\\u needs four hexadecimal digits";
    case kParseErrorStringUnicodeSurrogateInvalid:
        return "half of a surrogate pair";
    case kParseErrorStringEscapeInvalid:
        return found == '\\' ? "unknown escape" : "a control character in a string must be escaped";
    case kParseErrorStringMissQuotationMark:
        return "the string is not closed";
    case kParseErrorNumberTooBig:
        return "the number is too large";
    case kParseErrorNumberMissFraction:
    case kParseErrorNumberMissExponent:
        return "expected a digit";
    default:
        return "expected a value";
    }
}

bool fail(json_scan *scan, const char *error, size_t offset) {
    scan->error = error;
    scan->error_offset = offset;
    return false;
}

// What RapidJSON lets through: it stops at a NUL, and its vector code misses 0x1A to 0x1F.
constexpr bool is_stray_control(unsigned char byte) {
    return (byte == 0) | ((unsigned char)(byte - 0x1A) < 6);
}

constexpr bool needs_check(unsigned char byte) {
    return is_stray_control(byte) | (byte >= 0x80) | (byte == '\\');
}

constexpr size_t BLOCK = 32;

// A fixed length and no branches, so that the compiler vectorises it.
bool block_needs_check(const char *block) {
    unsigned char any = 0;
    for (size_t i = 0; i < BLOCK; i++)
        any |= needs_check(block[i]);
    return any;
}

bool is_surrogate_escape(const char *p, const char *second_digits) {
    return strncasecmp(p, "\\ud", 3) == 0 && p[3] && strchr(second_digits, p[3]);
}

// Refuses what RapidJSON's fast mode would turn into a string that is not UTF-8.
bool check_characters(json_scan *scan, size_t length) {
    const char *text = scan->text;
    for (size_t at = 0, block_end = 0; at < length;) {
        if (at >= block_end) {
            block_end = at + BLOCK;
            if (!block_needs_check(text + at)) {
                at = block_end;
                continue;
            }
        }
        size_t step = utf8_length({text + at, length - at});
        if (step == 0)
            return fail(scan, "the text is not UTF-8", at);
        if (is_stray_control(text[at]))
            return fail(scan, "unexpected control character", at);
        if (text[at] == '\\') {
            if (is_surrogate_escape(text + at, "cdefCDEF"))
                return fail(scan, describe(kParseErrorStringUnicodeSurrogateInvalid, 0), at);
            // The parser itself insists that a second half follows a first one.
            step = is_surrogate_escape(text + at, "89abAB") ? 12 : text[at + 1] == '\\' ? 2 : 1;
        }
        at += step;
    }
    return true;
}

} // namespace

bool json_scan_text(json_scan *scan, bytes source) {
    static_assert(BLOCK <= JSON_SCAN_PADDING, "the last block runs into the padding");
    memcpy(scan->text, source.ptr, source.len);
    memset(scan->text + source.len, ' ', JSON_SCAN_PADDING);
    if (!check_characters(scan, source.len))
        return false;
    scan->text[source.len] = '\0';

    handler tokens{{}, scan->text, scan->tokens, scan->tokens, scan->nesting, 0};
    InsituStringStream stream(scan->text);
    Reader reader;
    ParseResult result =
        reader.Parse<kParseInsituFlag | kParseNumbersAsStringsFlag>(stream, tokens);
    if (result.IsError())
        return fail(scan, describe(result.Code(), scan->text[result.Offset()]), result.Offset());
    return true;
}
