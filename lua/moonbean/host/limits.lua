-- The keys of an activationConfig that limit a listener's calls.
local rules = require("moonbean.common.rules")
local units = require("moonbean.common.units")

local limits = {}

--- As the pool takes them.
---@class moonbean.Limits
---@field rateCalls number?
---@field ratePeriodMs number?
---@field rateBurst number?
---@field key string?
---@field callsPerKey number?
---@field breakerFailures number?
---@field breakerPauseMs number?

local PERIODS = { sec = "s", second = "s", min = "m", minute = "m", hour = "h", day = "d" }
local MOST_CALLS = 1e9

local function rate(value, key)
  local calls, count, unit = rules.string(type(value) == "number" and tostring(value) or value, key)
    :lower():match("^%s*(%d+%.?%d*)%s*/%s*([%d.]*)%s*(%a+)%s*$")
  local period = calls and units.duration((count == "" and "1" or count) .. (PERIODS[unit:gsub("s$", "")] or unit))
  if not period then
    rules.refuse(key, 'expected calls in a period, such as "10/s", "600/m" or "100/10s", got "%.60s"', value)
  end
  calls = assert(tonumber(calls))
  if calls == 0 or period == 0 then
    rules.refuse(key, "neither the calls nor the period can be 0; deliveryActive = false stops deliveries")
  elseif calls > MOST_CALLS or period / math.min(calls, 1) > units.duration("366d") then
    rules.refuse(key, "expected at most %d calls, and at least one in 366d", MOST_CALLS)
  end
  return { calls = calls, period = period }
end

local NOT_KEYS = {
  JMSDeliveryMode = true, JMSDeliveryTime = true, JMSExpiration = true, JMSMessageID = true, JMSPriority = true,
  JMSRedelivered = true, JMSTimestamp = true, JMSXDeliveryCount = true,
}

local function property(value, key)
  if NOT_KEYS[rules.text(value, key)] then
    rules.refuse(key, "expected a property, JMSXGroupID, JMSType or JMSCorrelationID, got %s", value)
  end
  return value
end

local BREAKER = rules.record({
  failures = { rules.integer(1, 1e6), default = 10 },
  pause = { rules.duration("1ms", "30d"), default = "30s" },
})

local function breaker(value, key)
  return BREAKER(value == true and {} or value, key)
end

-- So that the configuration can undo what a script sets.
local function or_false(rule)
  return { function(value, key) return value and rule(value, key) end }
end

---@type table<string, moonbean.Field>
limits.FIELDS = {
  rateLimit = or_false(rate),
  rateBurst = { rules.integer(1, 1e6) },
  limitKey = or_false(property),
  maxSessionPerKey = or_false(rules.integer(1, 1000)),
  circuitBreaker = or_false(breaker),
}

--- Refuses keys that need another.
---@param given table a whole activationConfig, after its rules
---@return moonbean.Limits
function limits.of(given)
  if given.rateBurst and given.rateLimit == nil then
    rules.refuse("activationConfig.rateBurst", "needs a rateLimit")
  elseif given.maxSessionPerKey and given.limitKey == nil then
    rules.refuse("activationConfig.maxSessionPerKey", "needs a limitKey, the property whose values it counts by")
  end
  local rate_limit, circuit_breaker = given.rateLimit or {}, given.circuitBreaker or {}
  return {
    rateCalls = rate_limit.calls,
    ratePeriodMs = rate_limit.period,
    rateBurst = given.rateBurst,
    key = given.limitKey or nil,
    callsPerKey = given.maxSessionPerKey or nil,
    breakerFailures = circuit_breaker.failures,
    breakerPauseMs = circuit_breaker.pause,
  }
end

--- Whether a message that awaits a retry holds up all the others.
---@param activation moonbean.Activation
---@return boolean
function limits.strict(activation)
  return activation.maxSession == 1 and not activation.limitKey
end

--- How many messages to fetch ahead from an outside system: `usual`, or as many as the rate lets
--- start within one call's timeout.
---@param activation table
---@param usual number
---@return number
function limits.window(activation, usual)
  local limit = not activation.limitKey and activation.rateLimit
  if not limit then return usual end
  local calls = (activation.rateBurst or 1) + math.ceil(limit.calls * activation.timeout / limit.period)
  return math.min(usual, calls * (activation.batchSize or 1))
end

return limits
