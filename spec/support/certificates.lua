-- Self-signed certificates for localhost and 127.0.0.1.
local system = require("spec.support.system")

local certificates = {}

--- Returns `{ certificate, key }`, the paths of new PEM files. A certificate is its own authority.
function certificates.new(names)
  local directory = system.temporary_directory()
  local pair = { certificate = directory .. "/certificate.pem", key = directory .. "/key.pem" }
  local result = system.run({
    "openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes",
    "-days", "2", "-subj", "/CN=test", "-addext", "subjectAltName=" .. (names or "DNS:localhost,IP:127.0.0.1"),
    "-out", pair.certificate, "-keyout", pair.key,
  })
  assert(result.status == 0, result.stderr)
  return pair
end

return certificates
