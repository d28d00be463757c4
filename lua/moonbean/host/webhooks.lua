-- The `webhooks` of the configuration.
local crypto = require("moonbean.crypto")
local rules = require("moonbean.common.rules")

local webhooks = {}

---@class moonbean.Webhook
---@field destination string canonical
---@field verify ("github"|"stripe"|"slack"|"standard"|"basic"|"token")?
---@field keys string[] for each secret, what signs, or the password as a request spells it
---@field maxBytes number? nil for no bound
---@field replyTimeout number? nil unless the listener's reply is the answer

local UNVERIFIED_BYTES, REPLY_TIMEOUT_MS = 256 * 2 ^ 20, 10000

-- None of these quotes the secret. The spaces around one are dropped, as a file's last newline must be.
local function secret(value, key)
  if type(value) ~= "string" then rules.refuse(key, "expected text, or a list of texts") end
  return rules.text(rules.string(value, key):match("^%s*(.-)%s*$"), key)
end

local function secrets(value, key)
  return type(value) == "table" and rules.list(secret)(value, key) or { secret(value, key) }
end

---@type table<string, fun(secret: string, key: string): string>
local KEY_OF = {
  token = rules.token,
  basic = function(text, key)
    if not text:find(":") then rules.refuse(key, "expected user:password") end
    return crypto.base64(text)
  end,
  standard = function(text, key)
    local decoded = crypto.fromBase64((text:gsub("^whsec_", ""))) or ""
    if decoded == "" then rules.refuse(key, "expected whsec_ and then base64") end
    return decoded
  end,
}

-- What senders show beside the signing secret, and would match no request.
local MISTAKES = {
  stripe = { "^[prs]k_%l+_", "is an API key; expected the endpoint's signing secret, whsec_..." },
  slack = { "^x%l%l%l%-", "is a token; expected the app's signing secret" },
  standard = { "^wh[ps]k_", "is a key for v1a signatures, and only v1 is checked; expected whsec_..." },
}

local FIELDS = rules.record({
  destination = { rules.destination, required = true },
  verify = { rules.enum({ "github", "stripe", "slack", "standard", "basic", "token" }) },
  secret = { secrets, default = {} },
  maxBytes = { rules.size("1KiB") },
  reply = { rules.boolean },
  replyTimeout = { rules.duration("1ms", "1h") },
})

local function webhook(value, key)
  if type(value) ~= "table" then value = { destination = rules.destination(value, key) } end
  local given, keys = FIELDS(value, key), {}
  if given.verify and not given.secret[1] then
    rules.refuse(key .. ".secret", "is required with verify; is its variable set?")
  elseif value.secret and not given.verify then
    rules.refuse(key .. ".verify", "is required with a secret, which would otherwise protect nothing")
  elseif given.replyTimeout and not given.reply then
    rules.refuse(key .. ".replyTimeout", "needs reply = true")
  end
  for index, text in ipairs(given.secret) do
    local mistake = MISTAKES[given.verify]
    if mistake and text:find(mistake[1]) then rules.refuse(key .. ".secret", "%s", mistake[2]) end
    keys[index] = KEY_OF[given.verify] and KEY_OF[given.verify](text, key .. ".secret") or text
  end
  return {
    destination = given.destination,
    verify = given.verify,
    keys = keys,
    maxBytes = given.maxBytes or not given.verify and UNVERIFIED_BYTES or nil,
    replyTimeout = given.reply and (given.replyTimeout or REPLY_TIMEOUT_MS) or nil,
  }
end

--- Returns each moonbean.Webhook by its path.
---@type moonbean.Rule
function webhooks.rule(value, key)
  for path in pairs(rules.table(value, key)) do
    if not tostring(path):find("^/[^%s?#]*$") then
      rules.refuse(key .. "." .. tostring(path), 'expected a path, such as ["/github"]; the address is webhookUrl')
    end
  end
  return rules.map(webhook)(value, key)
end

return webhooks
