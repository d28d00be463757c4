#include "transaction/postgres/data_source.h"

#include "postgres/inbox.h"
#include "transaction/postgres/upkeep.h"

data_source *data_source_open(broker *b, const data_source_options *options) {
    data_source *source = NEW(data_source);
    source->options = *options;
    source->broker = b;
    source->listener = pg_inbox_listener(bytes_of(options->identity));
    source->ledger = ledger_of(options->server);
    source->turns = turns_open(source->listener);
    source->handover = handover_open();
    source->steps = pg_steps_open(options->server, source->listener);
    source->bundle_size = 1;
    return source;
}

void data_source_close(data_source *source) {
    if (!source)
        return;
    upkeep_finish(source);
    turns_close(source->turns);
    handover_close(source->handover);
    pg_steps_close(source->steps);
    free(source);
}
