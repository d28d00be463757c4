// A body as the text that its sender wrote, before it was compressed or put in a character set.
#pragma once

#include "base/buffer.h"
#include "base/fault.h"

// The property that names a body's compression. Its letter case does not matter.
#define BODY_ENCODING_PROPERTY "content-encoding"

typedef struct {
    bytes content;
    bytes encoding, content_type; // either may be absent
} labelled_body;

// The text is within limits.body_bytes, and points into the body or `room`, which must be empty.
bool body_text(labelled_body body, buffer *room, bytes *text, fault *f);
