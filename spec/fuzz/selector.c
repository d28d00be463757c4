// The input is a selector, and after a NUL the text of the property `t`.
#include "fuzz.h"

#include "message/draft.h"
#include "selector/selector.h"

#include <stdlib.h>

static message *make_message(bytes text) {
    static draft d;
    fault f;
    draft_begin(&d);
    draft_destination(&d, BYTES("orders"), &f);
    draft_field(&d, FIELD_TYPE, BYTES("order"));
    draft_property(&d, BYTES("t"), (value){VALUE_TEXT, .text = text});
    draft_property(&d, BYTES("s"), (value){VALUE_STRING, .text = BYTES("caf\u00e9")});
    draft_property(&d, BYTES("i"), (value){VALUE_INTEGER, .integer = INT64_MIN});
    draft_property(&d, BYTES("d"), (value){VALUE_DOUBLE, .real = 2.5});
    draft_property(&d, BYTES("b"), (value){VALUE_BOOLEAN, .boolean = true});
    return draft_finish(&d, BYTES(""), &f);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    bytes input = {(const char *)data, size};
    bytes source = {input.ptr, strnlen(input.ptr, size)};
    fault f;
    selector *s = selector_compile(source, &f);
    if (!s) {
        assert(strstr(f.text, "column"));
        return 0;
    }
    message *m = make_message(bytes_after(input, source.len + (source.len < size)));
    bytes name;
    uint64_t key, keys[2];
    // A topic's index relies on this.
    if (selector_matches(s, m, 1) && selector_requires(s, &name, &key)) {
        size_t count = selector_keys(message_property(m, name), keys);
        assert((count > 0 && keys[0] == key) || (count > 1 && keys[1] == key));
    }
    free(m);
    selector_free(s);
    return 0;
}
