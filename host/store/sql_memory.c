#include "store/sql_memory.h"

#include <sqlite3.h>
#include <stdatomic.h>
#include <stddef.h>

// How far past a budget allocations still succeed.
#define GRACE_BYTES (2 << 20)
#define SAVEPOINT_MEMORY_BYTES (1 << 20)

static sqlite3_mem_methods plain;
// Every handler's savepoint takes a block of that size and a header, which malloc is slow to
// supply.
static _Atomic(void *) spare_journal;
static _Thread_local sql_budget *charged;

static bool may_grow(sql_budget *budget, int more_bytes) {
    if (more_bytes <= 0 || more_bytes <= budget->left_bytes)
        return true;
    budget->exceeded = true;
    return more_bytes <= budget->left_bytes + GRACE_BYTES;
}

#define JOURNAL_BYTES (SAVEPOINT_MEMORY_BYTES + (int)sizeof(void *))

static void *allocate(int size) {
    sql_budget *budget = charged;
    if (budget && !may_grow(budget, size))
        return NULL;
    void *block = size == JOURNAL_BYTES ? atomic_exchange(&spare_journal, NULL) : NULL;
    block = block ? block : plain.xMalloc(size);
    if (budget && block)
        budget->left_bytes -= plain.xSize(block);
    return block;
}

static void release(void *block) {
    int size = plain.xSize(block);
    if (charged)
        charged->left_bytes += size;
    if (size >= JOURNAL_BYTES && size < 2 * JOURNAL_BYTES)
        block = atomic_exchange(&spare_journal, block);
    if (block)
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
    // A savepoint's old pages then take one allocation, and go to a file only past this size. With
    // temp_store = MEMORY they would take five for each page, without limit.
    sqlite3_config(SQLITE_CONFIG_STMTJRNL_SPILL, SAVEPOINT_MEMORY_BYTES);
}

void sql_memory_charge(sql_budget *budget) {
    charged = budget;
}
