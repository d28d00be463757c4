// Writes the orders to a JSON Lines file.
#include "modes.h"
#include "order.h"
#include "run.h"

#include <stdio.h>

void lines_write(void) {
    FILE *file = fopen(options.path, "w");
    CHECK(file, "cannot create %s", options.path);
    buffer line = {0};
    for (int64_t i = 0; i < options.count; i++) {
        line.len = 0;
        order_body(&line, options.first + i);
        buffer_put(&line, '\n');
        fwrite(line.ptr, 1, line.len, file);
    }
    CHECK(!ferror(file) && fclose(file) == 0, "cannot write %s", options.path);
    buffer_free(&line);
}
