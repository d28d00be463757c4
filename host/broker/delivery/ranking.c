#include "broker/delivery/ranking.h"

#define KEPT_CAPACITY 1024

void ranking_add(ranking *r, int64_t rank, int64_t key) {
    ranked_key added = {rank, key};
    size_t at = r->count;
    ARRAY_PUSH(*r, added);
    for (; at && r->items[(at - 1) / 2].rank > rank; at = (at - 1) / 2)
        r->items[at] = r->items[(at - 1) / 2];
    r->items[at] = added;
}

int64_t ranking_take(ranking *r) {
    int64_t key = r->items[0].key;
    ranked_key last = r->items[--r->count];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < r->count; at = child) {
        child += child + 1 < r->count && r->items[child + 1].rank < r->items[child].rank;
        if (r->items[child].rank >= last.rank)
            break;
        r->items[at] = r->items[child];
    }
    r->items[at] = last;
    if (!r->count && r->capacity > KEPT_CAPACITY)
        ranking_clear(r);
    return key;
}

void ranking_clear(ranking *r) {
    free(r->items);
    *r = (ranking){0};
}
