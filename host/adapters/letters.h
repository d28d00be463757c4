// Keeps a link's dead letters in PostgreSQL, where any host finds them. A letter commits with the
// record that its message is finished, so a message gets one letter or takes effect, and never
// both. Calls come on the link's thread.
#pragma once

#include "adapters/link.h"

typedef struct letters letters;
// `stored` is false for a letter that was given up. It is true for one that was not needed.
typedef void letter_callback(void *user, void *token, bool stored);

// `connection` names the server.
letters *letters_open(adapter_link *l, const char *connection, letter_callback *done, void *user);
// None may be waiting.
void letters_close(letters *k);
// Takes the letter. `identity` is its message's, or absent, and must last until the callback.
void letters_add(letters *k, message *letter, bytes identity, void *token);
// Stores what waits. After a failure it tries again on a later call or, with `last`, gives up.
void letters_flush(letters *k, bool last);
