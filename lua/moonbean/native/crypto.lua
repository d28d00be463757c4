---@meta moonbean.native.crypto
-- OpenSSL's part of moonbean.crypto. Digests are raw bytes.

local crypto = {}

---@param data string
---@return string digest 32 bytes
function crypto.sha256(data) end

---@param key string
---@param data string
---@param algorithm "sha256"|"sha1"|"sha384"|"sha512"|nil sha256 by default
---@return string digest
function crypto.hmac(key, data, algorithm) end

--- Takes the same time wherever two strings of one length differ.
---@param a string
---@param b string
---@return boolean
function crypto.equal(a, b) end

--- Bytes that are fit for secrets.
---@param count integer up to 4096
---@return string
function crypto.random(count) end

--- With padding, on one line.
---@param data string
---@return string
function crypto.base64(data) end

--- Three bytes for every four characters of base64.
---@param text string
---@return string?
function crypto.decode_blocks(text) end

return crypto
