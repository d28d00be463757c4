#include "broker/delivery/key_reader.h"

#include "broker/queues/queue.h"
#include "message/header.h"

key_reader key_reader_of(const char *name, uint64_t seed) {
    int header = header_find(bytes_of(name));
    if (header == HEADER_NONE)
        header = header_find_in_selector(bytes_of(name));
    return (key_reader){memory_text(bytes_of(name)), strlen(name),
                        header < FIELD_COUNT ? header : HEADER_NONE,
                        (uint64_t)name_hash(bytes_of(name), seed)};
}

int64_t key_reader_read(const key_reader *r, const message *m) {
    char scratch[VALUE_TEXT_SIZE];
    bytes text = r->field == HEADER_NONE ? NO_BYTES : message_field(m, (field)r->field);
    if (!text.ptr) {
        value v = message_property(m, (bytes){r->name, r->name_length});
        text = v.type == VALUE_NULL ? NO_BYTES : value_text(v, scratch);
    }
    return (name_hash(text, r->seed) | 2) ^ 1;
}
