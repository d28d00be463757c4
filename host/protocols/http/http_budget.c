#include "protocols/http/http_budget.h"

#include "base/limit.h"

#include <utlist.h>

bool http_budget_charge(http_budget *b, http_charge *c, size_t body_bytes) {
    if (body_bytes - c->size < HTTP_BUDGET_STEP_BYTES)
        return false;
    if (!c->size)
        DL_APPEND(b->charges, c);
    b->size += body_bytes - c->size;
    c->size = body_bytes;
    return true;
}

bool http_budget_release(http_budget *b, http_charge *c) {
    if (!c->size)
        return false;
    DL_DELETE(b->charges, c);
    b->size -= c->size;
    c->size = 0;
    return true;
}

bool http_budget_holds_back(const http_budget *b, const http_charge *c) {
    return c->size && c != b->charges && b->size > limits.batch_bytes;
}
