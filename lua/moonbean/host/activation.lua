-- A listener's activationConfig.
local limits = require("moonbean.host.limits")
local naming = require("moonbean.native.naming")
local rules = require("moonbean.common.rules")
local selector = require("moonbean.native.selector")
local tables = require("moonbean.common.tables")
local vendor_keys = require("moonbean.host.vendor_keys")

local activation = {}

local function message_selector(value, key)
  rules.checked(key, selector.check(rules.string(value, key)))
  return value
end

local DESTINATION_TYPES = {
  ["jakarta.jms.Queue"] = "queue",
  ["jakarta.jms.Topic"] = "topic",
  ["javax.jms.Queue"] = "queue",
  ["javax.jms.Topic"] = "topic",
}

local OUTGOING = rules.record({ destination = { rules.text, required = true }, connection = { rules.text } })

-- An outside system has its own rules for names.
local function outgoing(value, key)
  if type(value) ~= "table" then return { destination = rules.destination(value, key) } end
  local where = OUTGOING(value, key)
  if not where.connection then where.destination = rules.destination(where.destination, key .. ".destination") end
  return where
end

local FIELDS = {
  destinationLookup = { rules.text },
  destinationType = { rules.enum({ "queue", "topic" }, DESTINATION_TYPES) },
  messageSelector = { message_selector },
  subscriptionDurability = { rules.enum({ "Durable", "NonDurable" }) },
  subscriptionName = { rules.text },
  clientId = { rules.text },
  shareSubscriptions = { rules.boolean },
  connectionFactoryLookup = { rules.text },
  dataSourceLookup = { rules.text },
  isolation = { rules.enum({ "serializable", "repeatable read", "read committed" }) },
  transactionAttribute = { rules.enum({ "REQUIRED", "NOT_SUPPORTED" }) },
  transactionManagement = { rules.enum({ "CONTAINER", "BEAN" }) },
  acknowledgeMode = { rules.enum({ "Auto-acknowledge", "Dups-ok-acknowledge" }) },
  maxSession = { rules.integer(1, 1000) },
  maxDeliveries = { rules.integer(1, 2 ^ 31 - 1) },
  redeliveryDelay = { rules.duration(0, "3650d") },
  redeliveryMultiplier = { rules.number(1, 1000) },
  maxRedeliveryDelay = { rules.duration(0, "3650d") },
  deadLetterQueue = { rules.queue },
  timeout = { rules.duration("1ms", "3650d") },
  writerTimeout = { rules.duration("1ms", "3650d") },
  memoryLimit = { rules.size("1MiB") },
  deliveryActive = { rules.boolean },
  jit = { rules.boolean },
  batchSize = { rules.integer(1, 10000) },
  batchWait = { rules.duration(0, "24h") },
  batchKey = { rules.text },
  outgoing = { outgoing },
}

local DEFAULTS = {
  subscriptionDurability = "Durable",
  shareSubscriptions = false,
  transactionAttribute = "REQUIRED",
  transactionManagement = "CONTAINER",
  acknowledgeMode = "Auto-acknowledge",
  maxSession = 4,
  maxDeliveries = 15,
  redeliveryDelay = 1000,
  redeliveryMultiplier = 2,
  maxRedeliveryDelay = 10 * 60 * 1000,
  timeout = 30 * 1000,
  writerTimeout = 2 * 1000,
  memoryLimit = 128 * 2 ^ 20,
  deliveryActive = true,
  jit = true,
}

local BATCH_DEFAULTS = { batchSize = 100, batchWait = 0 }

--- The rule for the keys that one script or one override gives.
activation.partial = vendor_keys.record(tables.merged(FIELDS, limits.FIELDS))

-- A name with no prefix is a queue, unless destinationType says otherwise. It may spell a subscription too.
local function resolve(lookup, wanted)
  local name, subscription = naming.source(lookup, wanted)
  local kind = rules.checked("activationConfig.destinationLookup", name, subscription):match("^/([^/]+)/")
  if kind == "temp-queue" then
    rules.refuse("activationConfig.destinationLookup", "a listener cannot consume from a temporary queue")
  elseif wanted and wanted ~= kind and not subscription then
    rules.refuse("activationConfig.destinationType", "says %s, but %s is a %s", wanted, lookup, kind)
  end
  return name, kind, subscription
end

-- A virtual topic's queue, or ADDRESS::QUEUE, is a durable subscription that whoever names it shares.
local function subscribe_as(subscription, all, given)
  if (given.subscriptionName or subscription) ~= subscription then
    rules.refuse("activationConfig.subscriptionName", "contradicts destinationLookup, which names %s", subscription)
  end
  given.subscriptionName, all.subscriptionName = subscription, subscription
  all.subscriptionDurability, all.shareSubscriptions, all.clientId = "Durable", true, nil
end

--- Fills in the defaults, and refuses settings that contradict each other.
---@param name string the listener's
---@param given table what `partial` returned; it gains a subscriptionName that its destinationLookup spells
---@param batches boolean? whether its handler is onMessages
---@return moonbean.Activation
function activation.complete(name, given, batches)
  local all = tables.merged(DEFAULTS, batches and BATCH_DEFAULTS or {}, { subscriptionName = name }, given)
  for _, key in ipairs({ "batchSize", "batchWait", "batchKey" }) do
    if given[key] and not batches then
      rules.refuse("activationConfig." .. key, "needs onMessages(messages, ctx) in place of onMessage")
    end
  end
  if not all.destinationLookup then rules.refuse("activationConfig.destinationLookup", "is required") end
  if not (all.messageSelector or ""):find("%S") then all.messageSelector = nil end
  if not given.maxRedeliveryDelay then
    all.maxRedeliveryDelay = math.max(all.maxRedeliveryDelay, all.redeliveryDelay)
  end
  if all.isolation and not all.dataSourceLookup then
    rules.refuse("activationConfig.isolation", "needs dataSourceLookup: on SQLite, handlers always run one at a time")
  end
  if all.connectionFactoryLookup then return all end
  local subscription
  all.destinationLookup, all.destinationType, subscription = resolve(all.destinationLookup, all.destinationType)
  if subscription then subscribe_as(subscription, all, given) end
  if all.deadLetterQueue == all.destinationLookup then
    rules.refuse("activationConfig.deadLetterQueue", "is the listener's own queue, so failures would never end")
  end
  local where = all.outgoing
  if where and not where.connection and where.destination == all.destinationLookup and not all.messageSelector then
    rules.refuse("activationConfig.outgoing", "is the listener's own destination, so each result would come back to it")
  end
  return all
end

return activation
