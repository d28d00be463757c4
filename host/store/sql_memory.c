#include "store/sql_memory.h"

#include <sqlite3.h>
#include <stddef.h>

// How far past a budget allocations still succeed.
#define GRACE_BYTES (2 << 20)

static sqlite3_mem_methods plain;
static _Thread_local sql_budget *charged;

static bool may_grow(sql_budget *budget, int more_bytes) {
    if (more_bytes <= 0 || more_bytes <= budget->left_bytes)
        return true;
    budget->exceeded = true;
    return more_bytes <= budget->left_bytes + GRACE_BYTES;
}

static void *allocate(int size) {
    sql_budget *budget = charged;
    if (budget && !may_grow(budget, size))
        return NULL;
    void *block = plain.xMalloc(size);
    if (budget && block)
        budget->left_bytes -= plain.xSize(block);
    return block;
}

static void release(void *block) {
    if (charged)
        charged->left_bytes += plain.xSize(block);
    plain.xFree(block);
}

static void *resize(void *block, int size) {
    sql_budget *budget = charged;
    int old_size = plain.xSize(block);
    if (budget && !may_grow(budget, size - old_size))
        return NULL;
    block = plain.xRealloc(block, size);
    if (budget && block)
        budget->left_bytes -= plain.xSize(block) - old_size;
    return block;
}

__attribute__((constructor(200))) static void count_allocations(void) {
    sqlite3_config(SQLITE_CONFIG_GETMALLOC, &plain);
    sqlite3_mem_methods counting = plain;
    counting.xMalloc = allocate;
    counting.xFree = release;
    counting.xRealloc = resize;
    sqlite3_config(SQLITE_CONFIG_MALLOC, &counting);
}

void sql_memory_charge(sql_budget *budget) {
    charged = budget;
}
