// key-table-model SEED: checks the key table against an array, and prints "ok".
#include "broker/delivery/key_table.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#define KEYS 30000
#define STEPS 100000

typedef struct {
    int64_t key, value, spare;
} entry;

static entry model[KEYS];

static bool is_in_use(void *item, void *unused) {
    (void)unused;
    return ((entry *)item)->value;
}

static bool add_value(void *item, void *sum) {
    *(int64_t *)sum += ((entry *)item)->value;
    return true;
}

// They fall into few shards, which so grow large, and some crowd a shard's first or last home.
static int64_t make_key(uint64_t index) {
    uint64_t home = index % 100 == 0 ? UINT32_MAX : index % 100 == 1 ? 0 : (uint32_t)mrand48();
    return (int64_t)(home << 32 | index << 16 | index % 7 << 8 | 2);
}

static void run_phase(key_table *t, long percent_in_use) {
    for (int64_t step = 1; step <= STEPS; step++) {
        entry *expected = &model[lrand48() % KEYS];
        const entry *found = key_table_find(t, expected->key);
        assert((found ? found->value : 0) == expected->value);
        entry *e = key_table_ensure(t, expected->key);
        assert(e->key == expected->key && e->value == expected->value && e->spare == -e->value);
        e->value = expected->value = lrand48() % 100 < percent_in_use ? step : 0;
        e->spare = -e->value;
        if (step % 5000 == 0)
            key_table_tidy(t);
    }
    int64_t sum = 0;
    key_table_each(t, add_value, &sum);
    for (size_t i = 0; i < KEYS; i++)
        sum -= model[i].value;
    assert(sum == 0);
}

int main(int argc, char **argv) {
    assert(argc == 2);
    srand48(strtol(argv[1], NULL, 10));
    for (size_t i = 0; i < KEYS; i++)
        model[i].key = make_key(i);
    key_table *t = key_table_new(sizeof(entry), is_in_use, NULL);
    run_phase(t, 100);
    run_phase(t, 0);
    run_phase(t, 50);
    key_table_free(t);
    puts("ok");
    return 0;
}
