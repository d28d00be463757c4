#include "modules/pem.h"

#include "base/memory.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

// The bundle of every public authority is a twentieth of this.
#define MOST_BYTES (4 << 20)
#define STEP_BYTES 16384

static bool holds(bytes text, const char *part) {
    return text.len && memmem(text.ptr, text.len, part, strlen(part));
}

// Returns an errno, or 0. A pipe must not keep it waiting.
static int read_file(bytes path, buffer *out) {
    char *name = memory_text(path);
    int fd = open(name, O_RDONLY | O_NONBLOCK | O_CLOEXEC), error = fd < 0 ? errno : 0;
    free(name);
    for (ssize_t count = 1; !error && count;) {
        count = read(fd, buffer_extend(out, STEP_BYTES), STEP_BYTES);
        out->len -= STEP_BYTES - (count > 0 ? (size_t)count : 0);
        error = count < 0 ? errno : out->len > MOST_BYTES ? EFBIG : 0;
    }
    if (fd >= 0)
        close(fd);
    return error;
}

bool pem_has_key(bytes pem) {
    return holds(pem, "PRIVATE KEY-----");
}

static const char *find_problem(bytes pem) {
    if (!holds(pem, "-----BEGIN "))
        return "is not PEM; openssl x509, pkey or pkcs12 converts other formats";
    if (!holds(pem, "\n"))
        return "has lost its line breaks";
    // OpenSSL would ask for the password on the host's terminal.
    if (holds(pem, "BEGIN ENCRYPTED") || holds(pem, "4,ENCRYPTED"))
        return "is encrypted; openssl pkey removes its password";
    return NULL;
}

bool pem_load(bytes given, const char *what, bool secret, buffer *out, fault *f) {
    int error = 0;
    if (holds(given, "-----BEGIN "))
        buffer_append(out, given);
    else
        error = read_file(given, out);
    bytes path = secret ? BYTES("its file") : given;
    if (error)
        return fault_set(f, error == EMFILE || error == ENFILE ? FAULT_FULL : FAULT_INVALID,
                         "%s: cannot read %.*s: %s", what, BYTES_QUOTE(path), strerror(error));
    const char *problem = find_problem(buffer_bytes(out));
    return !problem || fault_set(f, FAULT_INVALID, "%s %s", what, problem);
}
