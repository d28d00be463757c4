-- Hashes, signatures, encodings and random ids for listeners.
local native = require("moonbean.native.crypto")

local crypto = {}

--- Returns 32 raw bytes.
---@type fun(data: string): string
crypto.sha256 = native.sha256

--- Returns raw bytes. The algorithm is sha256 by default.
---@type fun(key: string, data: string, algorithm: "sha256"|"sha1"|"sha384"|"sha512"|nil): string
crypto.hmac = native.hmac

--- Takes the same time wherever two strings of one length differ.
---@type fun(a: string, b: string): boolean
crypto.equal = native.equal

--- Up to 4096 bytes that are fit for secrets.
---@type fun(count: integer): string
crypto.random = native.random

--- With padding, on one line.
---@type fun(data: string): string
crypto.base64 = native.base64

local digits_of, byte_of = {}, {}
for code = 0, 255 do
  local byte, digits = string.char(code), ("%02x"):format(code)
  digits_of[byte], byte_of[digits] = digits, byte
end

---@param value any
---@param name string
local function check_string(value, name)
  if type(value) ~= "string" then
    error(("bad argument #1 to '%s' (string expected, got %s)"):format(name, type(value)), 3)
  end
end

--- In lower case.
---@param data string
---@return string
function crypto.hex(data)
  check_string(data, "hex")
  return (data:gsub(".", digits_of))
end

--- Takes either letter case.
---@param text string
---@return string? data
---@return string? error
function crypto.fromHex(text)
  check_string(text, "fromHex")
  local stray = text:find("%X")
  if stray then return nil, ("invalid hex: byte %d is not a hexadecimal digit"):format(stray) end
  if #text % 2 == 1 then return nil, "invalid hex: an odd number of digits" end
  return (text:lower():gsub("..", byte_of))
end

--- Takes the standard and the URL-safe alphabet, with or without padding and line breaks.
---@param text string
---@return string? data
---@return string? error
function crypto.fromBase64(text)
  check_string(text, "fromBase64")
  local stray = text:find("[^%w+/_=%s-]")
  if stray then return nil, ("invalid base64: byte %d is not in its alphabet"):format(stray) end
  local plain = text:gsub("[_-]", { ["-"] = "+", ["_"] = "/" }):gsub("%s+", "")
  local length = (plain:find("=", 1, true) or #plain + 1) - 1
  local missing = -length % 4
  if missing == 3 or (length < #plain and plain:sub(length + 1) ~= ("="):rep(missing)) then
    return nil, "invalid base64: wrong length or padding"
  end
  return assert(native.decode_blocks(plain:sub(1, length) .. ("A"):rep(missing))):sub(1, -1 - missing)
end

--- A random UUID, version 4.
---@return string
function crypto.uuid()
  local hex = crypto.hex(native.random(16))
  local variant = 8 + tonumber(hex:sub(17, 17), 16) % 4
  return ("%s-%s-4%s-%x%s-%s"):format(
    hex:sub(1, 8), hex:sub(9, 12), hex:sub(14, 16), variant, hex:sub(18, 20), hex:sub(21))
end

return crypto
