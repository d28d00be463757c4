// The Java encodings that ActiveMQ lets through to a STOMP client.
#pragma once

#include "base/buffer.h"

// Replaces `json` with the object that XStream's XML for a MapMessage stands for. Bytes become
// base64 text, and NaN and the infinities their names. False if a value is of any other class.
bool xstream_map_to_json(bytes xml, buffer *json);
// Java writes a NUL in two bytes, and a character past U+FFFF in six. If the text has either, this
// replaces `utf8` with its standard form and returns true.
bool java_text_to_utf8(bytes text, buffer *utf8);
