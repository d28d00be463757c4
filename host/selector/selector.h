// Jakarta Messaging 3.1 message selectors. A compiled selector is immutable, so threads share it.
#pragma once

#include "base/fault.h"
#include "message/message.h"

typedef struct selector selector;

// NULL on an error, whose text names the column. Blank text selects every message.
selector *selector_compile(bytes text, fault *f);
// `delivery_count` is what JMSXDeliveryCount reads.
bool selector_matches(const selector *s, const message *m, unsigned delivery_count);
// Whether the selector can match only messages whose property `name` is the string `text`, which
// lets a topic index its subscriptions. Both results live as long as the selector.
bool selector_requires(const selector *s, bytes *name, bytes *text);
void selector_free(selector *s);
