-- The activation properties of Jakarta EE's servers and resource adapters: WildFly and Artemis,
-- GlassFish and Payara, Liberty, TomEE and ActiveMQ. Each is turned into ours, dropped because it
-- only tunes what is not here, or refused by name.
local naming = require("moonbean.native.naming")
local rules = require("moonbean.common.rules")
local tables = require("moonbean.common.tables")

local vendor_keys = {}

--- Returns the settings that a key stands for.
---@alias moonbean.Translation fun(value: any, key: string): table<string, any>

local MOST_DELIVERIES = 2 ^ 31 - 1

---@type table<string, moonbean.Translation> by the key in lower case
local TRANSLATIONS = {}

local function define(names, translation)
  for name in names:gmatch("%S+") do
    TRANSLATIONS[name:lower()] = translation
  end
end

local function same_as(ours)
  return function(value) return { [ours] = value } end
end

local function is_unlimited(value)
  return tonumber(value) == -1
end

local function refused(advice)
  return function(_, key) rules.refuse(key, "is not supported: %s", advice) end
end

local function only(harmless, advice)
  return function(value, key)
    if rules.boolean(value, key) ~= harmless then rules.refuse(key, "can only be %s: %s", harmless, advice) end
    return {}
  end
end

local function choice(meanings)
  local rule = rules.enum(tables.keys(meanings))
  return function(value, key) return meanings[rule(value, key)] end
end

define("destination destinationName destinationJndiName", same_as("destinationLookup"))
define("maxSessions maxConcurrency maxEndpoints maxPoolSize maxPoolDepth endpointPoolMaxSize instanceLimit",
  same_as("maxSession"))
define("initialRedeliveryDelay", same_as("redeliveryDelay"))
define("backOffMultiplier redeliveryBackOffMultiplier", same_as("redeliveryMultiplier"))
define("dlqJndiName", same_as("deadLetterQueue"))
define("autoStart mdbActiveOnStartup", same_as("deliveryActive"))

define("maximumRedeliveries endpointExceptionRedeliveryAttempts redeliveryAttempts dlqMaxResent", function(value, key)
  return { maxDeliveries = is_unlimited(value) and MOST_DELIVERIES or rules.integer(0)(value, key) + 1 }
end)
define("maximumRedeliveryDelay", function(value)
  return { maxRedeliveryDelay = is_unlimited(value) and "3650d" or value }
end)
define("endpointExceptionRedeliveryInterval", function(value)
  return { redeliveryDelay = value, redeliveryMultiplier = 1 }
end)
define("useExponentialBackOff redeliveryUseExponentialBackOff", function(value, key)
  return { redeliveryMultiplier = not rules.boolean(value, key) and 1 or nil }
end)
define("transactionTimeout", function(value, key)
  local seconds = rules.integer(0)(value, key)
  return { timeout = seconds > 0 and seconds * 1000 or nil }
end)
define("consumerMaxRate", function(value, key)
  return { rateLimit = not is_unlimited(value) and rules.integer(1)(value, key) .. "/s" or nil }
end)

local SHARED, UNSHARED = { shareSubscriptions = true }, { shareSubscriptions = false }
define("subscriptionScope", choice({ Cluster = SHARED, Instance = {} }))
define("shareDurableSubscription", choice({ AlwaysShared = SHARED, InCluster = SHARED, NeverShared = UNSHARED }))
define("subscriptionDurability", choice({
  Durable = { subscriptionDurability = "Durable" },
  DurableShared = { subscriptionDurability = "Durable", shareSubscriptions = true },
  NonDurable = { subscriptionDurability = "NonDurable" },
  NonDurableShared = { subscriptionDurability = "NonDurable", shareSubscriptions = true },
}))

local CONNECT = "name an outside broker in the configuration's connections, and choose it with connectionFactoryLookup"

-- Each server's names for its own broker.
local OWN_FACTORIES = { ["java:/JmsXA"] = true, ["java:/ConnectionFactory"] = true,
  ["java:comp/DefaultJMSConnectionFactory"] = true, ["java:jboss/DefaultJMSConnectionFactory"] = true,
  ["jms/__defaultConnectionFactory"] = true }
local OWN_ADAPTERS = { jmsra = true, ["activemq-ra"] = true, ["activemq-ra.rar"] = true,
  ["Default JMS Resource Adapter"] = true }

define("connectionFactoryLookup connectionFactoryJndiName", function(value)
  return { connectionFactoryLookup = not OWN_FACTORIES[value] and value or nil }
end)
define("resourceAdapter", function(value, key) return OWN_ADAPTERS[value] and {} or refused(CONNECT)(value, key) end)

define([[useJndi minSession maxMessages maxMessagesPerSessions maxMessagesPerBatch maxBatchSize keepAlive
  keepAliveMillis consumerWindowSize readAhead endpointPoolSteadySize endpointPoolResizeCount endpointPoolResizeTimeout
  maxWaitTime setupAttempts setupInterval reconnectAttempts reconnectInterval reconnectEnabled retryInterval
  addressListBehavior addressListIterations singleConnection rebalanceConnections ha useLocalTx allowLocalTransactions
  useRAManagedTransaction mdbName mdbJmxControl]], function() return {} end)

define("noLocal", only(false, "a listener gets its own messages too; mark them with a property, and use a selector"))
define("enableBatch", only(false, "write onMessages in place of onMessage, and set batchSize"))
define("useDlq sendUndeliverableMsgsToDMQ", only(true, "after maxDeliveries a message is always a dead letter"))
define("preAcknowledge", only(false, "a message is acknowledged when its handler commits"))
define("maxSequentialMessageFailure", refused("use circuitBreaker"))
define("destinationRef", refused("give the destination's own name as destinationLookup"))
define("queuePrefix topicPrefix", refused("give the destination's whole name as destinationLookup"))
define("dlqHandler", refused("write a listener for the deadLetterQueue"))
define("customAcknowledgeMode", refused("a message is acknowledged when its handler commits"))
define([[user userName password authDataRef connectorClassName connectionParameters discoveryAddress discoveryPort
  jndiParams providerAdapterJndi addressList options serverUrl busName remoteServerAddress targetTransportChain hostName
  port channel queueManager transportType trustStore trustStorePassword keyStore keyStorePassword keyStoreKeyPassword]],
  refused(CONNECT))

local function agree(ours, one, other)
  if ours == "destinationLookup" then return one == other or (naming.read(one) or one) == naming.read(other) end
  return tables.equal(one, other)
end

--- Makes the rule for an activationConfig. Keys are taken in any letter case, as servers differ in that.
---@param fields table<string, moonbean.Field> our own keys
---@return moonbean.Rule
function vendor_keys.record(fields)
  local record, own = rules.record(fields), {}
  for name in pairs(fields) do
    own[name:lower()] = same_as(name)
  end
  return function(given, key)
    local translated, checked, set_by = {}, {}, {}
    for name, value in tables.sorted(rules.table(given, key)) do
      local lower = type(name) == "string" and name:lower()
      local translation, where = TRANSLATIONS[lower] or own[lower], key .. "." .. tostring(name)
      if not translation then translated[name] = value end
      for ours, setting in tables.sorted(translation and translation(value, where) or {}) do
        local normal = fields[ours][1](setting, where)
        if set_by[ours] and not agree(ours, checked[ours], normal) then
          rules.refuse(where, "contradicts %s, as both set %s", set_by[ours], ours)
        end
        if set_by[ours] ~= ours then translated[ours], checked[ours], set_by[ours] = setting, normal, name end
      end
    end
    return record(translated, key)
  end
end

return vendor_keys
