// The part of transaction.h that is about the host's own writer.
#include "store/store.h"
#include "transaction/transaction.h"

void transaction_charge_to(transaction *t, const char *listener) {
    t->account = writer_account_of(store_writer(broker_store(t->broker)), listener);
}

void transaction_end_turn(const transaction *t) {
    writer_end_turn(store_writer(broker_store(t->broker)));
}

void transactions_flush(broker *b) {
    broker_write_alone(b);
    store_release(broker_store(b));
}

void transactions_stop_waiting(broker *b) {
    store_stop_waiting(broker_store(b));
}
