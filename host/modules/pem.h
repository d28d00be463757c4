// Certificates and keys, as a script gives them: PEM text, or the path of a file that holds it.
#pragma once

#include "base/buffer.h"
#include "base/fault.h"

// Appends the text. `what` names it in a fault, which never quotes a secret. FAULT_FULL is a lack
// of descriptors.
bool pem_load(bytes given, const char *what, bool secret, buffer *out, fault *f);
bool pem_has_key(bytes pem);
