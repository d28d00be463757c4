-- Keys and tokens for a NATS server that trusts an operator, as the nsc tool would make them.
local bit = require("bit")
local common = require("spec.brokers.common")
local json = require("dkjson")
local mime = require("mime")
local system = require("spec.support.system")

local operator = {}

local ALPHABET = "ABCDEFGHIJKLMNOPQRSTUVWXYZ234567"

local function crc16(bytes)
  local crc = 0
  for index = 1, #bytes do
    crc = bit.bxor(crc, bytes:byte(index) * 256)
    for _ = 1, 8 do
      crc = crc >= 0x8000 and bit.bxor(crc * 2, 0x11021) or crc * 2
    end
  end
  return string.char(crc % 256, bit.rshift(crc, 8))
end

-- Base 32 of some bytes and their checksum. The first letter tells the kind of key.
local function key_text(bytes)
  bytes = bytes .. crc16(bytes)
  local text = ""
  for at = 0, #bytes * 8 - 1, 5 do
    local high, low = (bytes .. "\0"):byte(math.floor(at / 8) + 1, -1)
    local digit = bit.rshift(high * 256 + low, 11 - at % 8) % 32 + 1
    text = text .. ALPHABET:sub(digit, digit)
  end
  return text
end

local function new_key(letter)
  local kind, path = ALPHABET:find(letter) - 1, system.temporary_directory() .. "/key"
  common.run({ "openssl", "genpkey", "-algorithm", "ed25519", "-outform", "DER", "-out", path })
  local public = common.run({ "openssl", "pkey", "-in", path, "-pubout", "-outform", "DER" }):sub(-32)
  local seed_prefix = string.char((ALPHABET:find("S") - 1) * 8 + bit.rshift(kind, 2), kind % 4 * 64)
  return {
    path = path,
    public = key_text(string.char(kind * 8) .. public),
    seed = key_text(seed_prefix .. system.read(path):sub(-32)),
  }
end

local function base64url(bytes)
  return (mime.b64(bytes):gsub("[+/=]", { ["+"] = "-", ["/"] = "_", ["="] = "" }))
end

local function token(issuer, subject, claims)
  claims.version = 2
  local text = base64url('{"typ":"JWT","alg":"ed25519-nkey"}') .. "."
    .. base64url(json.encode({ iss = issuer.public, sub = subject.public, iat = os.time(), nats = claims }))
  local path = system.write(issuer.path .. ".claims", text)
  return text .. "." .. base64url(common.run({ "openssl", "pkeyutl", "-sign", "-rawin", "-inkey", issuer.path,
    "-in", path }))
end

--- Returns the server's settings, and the path of a .creds file that it admits.
function operator.new()
  local root, account, internal, user = new_key("O"), new_key("A"), new_key("A"), new_key("U")
  local function preloaded(key)
    local limits = { conn = -1, subs = -1, data = -1, payload = -1 }
    return ("%s: %q"):format(key.public, token(root, key, { type = "account", limits = limits }))
  end
  local settings = ("operator: %q\nsystem_account: %s\nresolver: MEMORY\nresolver_preload { %s, %s }")
    :format(token(root, root, { type = "operator" }), internal.public, preloaded(account), preloaded(internal))
  local function section(name, text)
    return ("-----BEGIN %s-----\n%s\n------END %s------\n\n"):format(name, text, name)
  end
  local jwt = token(account, user, { type = "user", subs = -1, data = -1, payload = -1 })
  return settings,
    system.write(user.path .. ".creds", section("NATS USER JWT", jwt) .. section("USER NKEY SEED", user.seed))
end

return operator
