// Which subscriptions want a published message.
#pragma once

#include "broker/state.h"

// Adds them to `broker.targets`, and returns the topic that counts the message.
queue *topic_match(broker *b, bytes name, const message *m);
