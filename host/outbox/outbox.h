// The SQL outbox: a thread that sends the rows of moonbean_outbox, and deletes each in the commit
// that stores its message.
#pragma once

#include "broker/broker.h"

typedef struct outbox outbox;

outbox *outbox_start(broker *b, fault *f);
// Comes before broker_close. Rows that are left are sent after the next start.
void outbox_stop(outbox *o);
