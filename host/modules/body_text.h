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

// Whether body_decompress can undo this list of content encodings, and has something to undo.
bool body_is_compressed(bytes encoding);
// The first half of body_text, which leaves the bytes in their character set.
bool body_decompress(labelled_body body, buffer *room, bytes *content, fault *f);
// The text is within limits.body_bytes, and points into the body or `room`, which must be empty.
bool body_text(labelled_body body, buffer *room, bytes *text, fault *f);
