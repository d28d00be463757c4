#include "pool/call/script.h"

#include "pool/call/shared_text.h"

#include <xxhash.h>

bytes script_keep(script *s, bytes text) {
    char *copy = shared_text_take(text);
    ARRAY_PUSH(s->kept, copy);
    return (bytes){copy, text.len};
}

static uint64_t digest_file(const source_file *file) {
    return XXH3_64bits_withSeed(file->text.ptr, file->text.len,
                                XXH3_64bits(file->path, strlen(file->path)));
}

uint64_t script_digest(const script *s) {
    uint64_t sum = digest_file(&s->main);
    for (size_t i = 0; i < s->libs.count; i++)
        sum += digest_file(&s->libs.items[i]);
    return sum | 1;
}

void script_free(script *s) {
    for (size_t i = 0; i < s->kept.count; i++)
        shared_text_drop(s->kept.items[i]);
    free(s->kept.items);
    free(s->libs.items);
    free(s->migrations.items);
    free(s->connections.items);
    free(s);
}
