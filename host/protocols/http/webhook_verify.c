#include "protocols/http/webhook_verify.h"

#include "base/clock.h"
#include "base/decimal.h"
#include "base/json_scan.h"
#include "base/limit.h"

#include <inttypes.h>
#include <openssl/core_names.h>
#include <openssl/evp.h>
#include <openssl/sha.h>

// What Stripe's, Slack's and Standard Webhooks' own libraries allow.
#define TOLERANCE_S 300
#define DIGEST_BYTES SHA256_DIGEST_LENGTH

// What a request says of itself. Each signature is of `prefix` followed by the body.
typedef struct {
    bytes signatures; // a list
    bytes timestamp;  // in epoch seconds
    bytes id;
    buffer prefix;
} claim;

struct webhook_scheme {
    const char *name, *challenge;
    // A password follows this word in Authorization, or else is in this parameter.
    const char *authorization, *parameter;
    // A signature is an HMAC-SHA256, and follows this label in a list with this separator.
    const char *label;
    char separator;
    bool base64, timed;
    const char *headers; // for the error
    void (*read)(const http_request *r, claim *c);
};

// Takes the next item that has this label off the list, and returns what follows the label.
static bytes next_labelled(bytes *list, char separator, bytes label) {
    while (list->len) {
        bytes item = http_take_until(list, separator);
        if (bytes_start_with(item, label))
            return bytes_after(item, label.len);
    }
    return NO_BYTES;
}

static void sign_too(claim *c, bytes part, char separator) {
    buffer_append(&c->prefix, part);
    buffer_put(&c->prefix, separator);
}

// Stripe writes an event afresh for each attempt, so only its id stays the same.
static void append_event_id(bytes body, buffer *out) {
    if (body.len > JSON_SCAN_MAX_BYTES)
        return;
    void *room = memory_alloc(json_scan_room(body.len, limits.nesting));
    json_scan scan = json_scan_in(room, body.len, limits.nesting);
    const json_token *at = scan.tokens;
    size_t members = json_scan_text(&scan, body) && at->kind == JSON_OBJECT ? at->length : 0;
    for (at++; members && !out->len; members--) {
        bytes name = {scan.text + at->offset, at->length};
        at++;
        if (bytes_equal(name, BYTES("id")) && at->kind == JSON_STRING)
            buffer_append(out, (bytes){scan.text + at->offset, at->length});
        for (size_t left = 1; left; left--, at++)
            left += at->kind == JSON_OBJECT  ? 2U * at->length
                    : at->kind == JSON_ARRAY ? at->length
                                             : 0;
    }
    free(room);
}

static void read_github(const http_request *r, claim *c) {
    c->signatures = http_header(r, BYTES("x-hub-signature-256"));
}

static void read_stripe(const http_request *r, claim *c) {
    bytes list = c->signatures = http_header(r, BYTES("stripe-signature"));
    c->timestamp = next_labelled(&list, ',', BYTES("t="));
    sign_too(c, c->timestamp, '.');
}

static void read_slack(const http_request *r, claim *c) {
    c->signatures = http_header(r, BYTES("x-slack-signature"));
    c->timestamp = http_header(r, BYTES("x-slack-request-timestamp"));
    sign_too(c, BYTES("v0"), ':');
    sign_too(c, c->timestamp, ':');
}

// Svix, where the standard came from, names the same headers after itself.
static void read_standard(const http_request *r, claim *c) {
    bool svix = !http_header(r, BYTES("webhook-signature")).ptr;
    c->id = http_header(r, bytes_of(svix ? "svix-id" : "webhook-id"));
    c->timestamp = http_header(r, bytes_of(svix ? "svix-timestamp" : "webhook-timestamp"));
    if (c->id.len)
        c->signatures = http_header(r, bytes_of(svix ? "svix-signature" : "webhook-signature"));
    sign_too(c, c->id, '.');
    sign_too(c, c->timestamp, '.');
}

static const webhook_scheme schemes[] = {
    {"github", .label = "sha256=", .separator = ',', .headers = "X-Hub-Signature-256",
     .read = read_github},
    {"stripe", .label = "v1=", .separator = ',', .timed = true, .headers = "Stripe-Signature",
     .read = read_stripe},
    {"slack", .label = "v0=", .separator = ',', .timed = true,
     .headers = "X-Slack-Signature and X-Slack-Request-Timestamp", .read = read_slack},
    {"standard", .label = "v1,", .separator = ' ', .base64 = true, .timed = true,
     .headers = "webhook-id, webhook-timestamp and webhook-signature", .read = read_standard},
    {"basic", "WWW-Authenticate: Basic realm=\"moonbean\"\r\n", .authorization = "Basic"},
    {"token", "WWW-Authenticate: Bearer realm=\"moonbean\"\r\n", .authorization = "Bearer",
     .parameter = "token"},
};

const webhook_scheme *webhook_scheme_named(const char *name) {
    for (size_t i = 0; i < COUNT_OF(schemes); i++)
        if (strcmp(schemes[i].name, name) == 0)
            return &schemes[i];
    return NULL;
}

bool webhook_scheme_is_password(const webhook_scheme *scheme) {
    return scheme->authorization != NULL;
}

bytes webhook_scheme_challenge(const webhook_scheme *scheme) {
    return bytes_of(scheme->challenge);
}

bytes webhook_scheme_parameter(const webhook_scheme *scheme) {
    return bytes_of(scheme->parameter);
}

// Digests are compared, so the time taken says nothing of a key's length.
static bool is_a_key(bytes password, const buffer *keys, size_t key_count) {
    unsigned char given[DIGEST_BYTES], expected[DIGEST_BYTES];
    if (!password.len || !SHA256((const unsigned char *)password.ptr, password.len, given))
        return false;
    bool found = false;
    for (size_t i = 0; i < key_count; i++)
        found |= SHA256((const unsigned char *)keys[i].ptr, keys[i].len, expected) &&
                 CRYPTO_memcmp(given, expected, sizeof given) == 0;
    return found;
}

static bool check_password(const webhook_scheme *scheme, const buffer *keys, size_t key_count,
                           const http_request *r, fault *f) {
    bool found = is_a_key(http_credentials(r, bytes_of(scheme->authorization)), keys, key_count);
    buffer scratch = {0};
    for (bytes query = r->query; scheme->parameter && query.len && !found;) {
        bytes given = http_take_until(&query, '&');
        // No token holds a space, so a plus sign stands for itself.
        if (bytes_equal(http_take_until(&given, '='), bytes_of(scheme->parameter))) {
            found = is_a_key(http_decode_path(given, &scratch), keys, key_count);
            break;
        }
    }
    buffer_free(&scratch);
    return found || fault_set(f, FAULT_DENIED, "the credentials are missing or wrong");
}

static void append_hex(buffer *out, const unsigned char digest[DIGEST_BYTES]) {
    for (size_t i = 0; i < 2 * (size_t)DIGEST_BYTES; i++)
        buffer_put(out, "0123456789abcdef"[digest[i / 2] >> (i % 2 ? 0 : 4) & 15]);
}

static bool sign(const buffer *key, bytes prefix, bytes body, unsigned char out[DIGEST_BYTES]) {
    OSSL_PARAM parameters[] = {OSSL_PARAM_construct_utf8_string(OSSL_MAC_PARAM_DIGEST, "SHA256", 0),
                               OSSL_PARAM_END};
    EVP_MAC *hmac = EVP_MAC_fetch(NULL, "HMAC", NULL);
    EVP_MAC_CTX *context = hmac ? EVP_MAC_CTX_new(hmac) : NULL;
    bool made = context &&
                EVP_MAC_init(context, (const unsigned char *)key->ptr, key->len, parameters) &&
                EVP_MAC_update(context, (const unsigned char *)prefix.ptr, prefix.len) &&
                EVP_MAC_update(context, (const unsigned char *)body.ptr, body.len) &&
                EVP_MAC_final(context, out, &(size_t){0}, DIGEST_BYTES);
    EVP_MAC_CTX_free(context);
    EVP_MAC_free(hmac);
    return made;
}

static bool is_signed_with(const webhook_scheme *scheme, const buffer *key, const claim *c,
                           bytes body) {
    unsigned char digest[DIGEST_BYTES], encoded[2 * DIGEST_BYTES];
    if (!sign(key, buffer_bytes(&c->prefix), body, digest))
        return false;
    buffer expected = {0};
    if (scheme->base64)
        buffer_append(&expected, (bytes){(const char *)encoded,
                                         (size_t)EVP_EncodeBlock(encoded, digest, sizeof digest)});
    else
        append_hex(&expected, digest);
    bool found = false;
    for (bytes list = c->signatures; list.len;) {
        bytes given = next_labelled(&list, scheme->separator, bytes_of(scheme->label));
        found |=
            given.len == expected.len && CRYPTO_memcmp(given.ptr, expected.ptr, given.len) == 0;
    }
    buffer_free(&expected);
    return found;
}

static bool check_time(bytes timestamp, fault *f) {
    uint64_t then_s, now_s = (uint64_t)clock_wall_ms() / 1000;
    if (!decimal_read_digits(timestamp, &then_s))
        return fault_set(f, FAULT_DENIED, "the timestamp is not a number of seconds");
    uint64_t gap_s = then_s > now_s ? then_s - now_s : now_s - then_s;
    return gap_s <= TOLERANCE_S ||
           fault_set(f, FAULT_DENIED,
                     "the timestamp is %" PRIu64 " s from the host's clock, and %d s are allowed",
                     gap_s, TOLERANCE_S);
}

static bool check_signature(const webhook_scheme *scheme, const buffer *keys, size_t key_count,
                            const claim *c, bytes body, fault *f) {
    if (!c->signatures.len || (scheme->timed && !c->timestamp.len))
        return fault_set(f, FAULT_DENIED, "the request must be signed, with %s", scheme->headers);
    for (size_t i = 0; i < key_count; i++)
        if (is_signed_with(scheme, &keys[i], c, body))
            return !scheme->timed || check_time(c->timestamp, f);
    return fault_set(f, FAULT_DENIED, "the signature does not match");
}

// A delivery with no id of its own is known by its body.
static bool identify(const webhook_scheme *scheme, const claim *c, bytes body, buffer *identity,
                     fault *f) {
    buffer id = {0};
    buffer_append(&id, c->id);
    if (scheme->read == read_stripe)
        append_event_id(body, &id);
    bytes known_by = id.len ? buffer_bytes(&id) : body;
    unsigned char digest[DIGEST_BYTES];
    bool made = SHA256((const unsigned char *)known_by.ptr, known_by.len, digest) != NULL;
    if (made)
        append_hex(identity, digest);
    buffer_free(&id);
    return made || fault_set(f, FAULT_SYSTEM, "OpenSSL made no digest");
}

bool webhook_verify(const webhook_scheme *scheme, const buffer *keys, size_t key_count,
                    const http_request *r, buffer *identity, fault *f) {
    if (webhook_scheme_is_password(scheme))
        return check_password(scheme, keys, key_count, r, f);
    claim c = {0};
    bytes body = buffer_bytes(&r->body);
    scheme->read(r, &c);
    bool genuine = check_signature(scheme, keys, key_count, &c, body, f) &&
                   identify(scheme, &c, body, identity, f);
    buffer_free(&c.prefix);
    return genuine;
}
