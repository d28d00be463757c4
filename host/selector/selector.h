// Jakarta Messaging 3.1 message selectors. A compiled selector is immutable, so threads share it.
#pragma once

#include "base/fault.h"
#include "message/message.h"

typedef struct selector selector;

// NULL on an error, whose text names the column. Blank text selects every message.
selector *selector_compile(bytes text, fault *f);
// For a subscription that is on disk. It takes the slips that the other refuses, such as
// x-event = 'push', as they must not keep the host from starting.
selector *selector_compile_stored(bytes text, fault *f);
// `delivery_count` is what JMSXDeliveryCount reads.
bool selector_matches(const selector *s, const message *m, unsigned delivery_count);
// The same, for a message that may have been delivered before at no cost in attempts.
bool selector_matches_delivery(const selector *s, const message *m, unsigned delivery_count,
                               bool redelivered);
// These let a topic index its subscriptions. The first says whether the selector can match only
// messages whose property `name`, which lives as long as the selector, has this key among its keys.
bool selector_requires(const selector *s, bytes *name, uint64_t *key);
// Returns how many keys the value has: header text may equal both a string and a number.
size_t selector_keys(value v, uint64_t keys[2]);
void selector_free(selector *s);
