local activation = require("moonbean.host.activation")
local failure = require("moonbean.common.failure")
local tables = require("moonbean.common.tables")

local function complete(given)
  return activation.complete("bean", activation.partial(given, "activationConfig"))
end

local function title(given)
  local parts = {}
  for key, value in tables.sorted(given) do
    parts[#parts + 1] = key .. "=" .. tostring(value)
  end
  return table.concat(parts, " ")
end

-- What a server's bean says, and what we would write. Both have a destination if they name none.
local SAME = {
  -- WildFly and Artemis
  { { destination = "java:jboss/exported/jms/queue/t", useJNDI = "true" }, { destinationLookup = "t" } },
  { { destination = "t", destinationLookup = "queue/t", maxSession = "15" },
    { destinationLookup = "t", maxSession = 15 } },
  { { destination = "jms.topic.t", clientID = "c" }, { destinationLookup = "/topic/t", clientId = "c" } },
  { { destination = "t::t" }, { destinationLookup = "t" } },
  { { destination = "t::audit", destinationType = "jakarta.jms.Topic" },
    { destinationLookup = "/topic/t", subscriptionName = "audit", shareSubscriptions = true } },
  { { connectionFactoryLookup = "java:/JmsXA", transactionTimeout = "60" }, { timeout = "1m" } },
  { { transactionTimeout = "0", consumerMaxRate = "-1", minSession = "1", hA = "true", setupAttempts = "-1" }, {} },
  { { consumerMaxRate = "10" }, { rateLimit = "10/s" } },
  { { DLQMaxResent = "2", DLQJNDIName = "queue/dead", useDLQ = "true" },
    { maxDeliveries = 3, deadLetterQueue = "dead" } },
  -- GlassFish and Payara
  { { destinationLookup = "java:comp/jms/t", resourceAdapter = "jmsra" }, { destinationLookup = "t" } },
  { { EndpointPoolMaxSize = "1", endpointPoolSteadySize = "1", sendUndeliverableMsgsToDMQ = "True" },
    { maxSession = 1 } },
  { { endpointExceptionRedeliveryAttempts = "6", endpointExceptionRedeliveryInterval = "500" },
    { maxDeliveries = 7, redeliveryDelay = 500, redeliveryMultiplier = 1 } },
  { { subscriptionScope = "Cluster" }, { shareSubscriptions = true } },
  -- Liberty
  { { maxConcurrency = "5", maxBatchSize = "1", readAhead = "AlwaysOn", autoStart = "false" },
    { maxSession = 5, deliveryActive = false } },
  { { subscriptionDurability = "NonDurableShared" },
    { subscriptionDurability = "NonDurable", shareSubscriptions = true } },
  { { shareDurableSubscription = "AlwaysShared", retryInterval = "30s" }, { shareSubscriptions = true } },
  -- TomEE and ActiveMQ
  { { Destination = "openejb:Resource/t", DestinationType = "javax.jms.Topic" }, { destinationLookup = "/topic/t" } },
  { { destination = "t.>", destinationType = "javax.jms.Topic", noLocal = "false" },
    { destinationLookup = "/topic/t.#" } },
  { { destination = "Consumer.A.VirtualTopic.t", destinationType = "javax.jms.Queue", clientId = "c" },
    { destinationLookup = "/topic/VirtualTopic.t", subscriptionName = "Consumer.A.VirtualTopic.t",
      shareSubscriptions = true } },
  { { maxSessions = "1", maxMessagesPerSessions = "1", enableBatch = "false", MdbActiveOnStartup = "false" },
    { maxSession = 1, deliveryActive = false } },
  { { maximumRedeliveries = "0", initialRedeliveryDelay = "50", useExponentialBackOff = "false" },
    { maxDeliveries = 1, redeliveryDelay = 50, redeliveryMultiplier = 1 } },
  { { maximumRedeliveries = "-1", maximumRedeliveryDelay = "-1", useExponentialBackOff = "true",
    backOffMultiplier = "5" },
    { maxDeliveries = 2 ^ 31 - 1, maxRedeliveryDelay = "3650d", redeliveryMultiplier = 5 } },
}

local REFUSED = {
  { { noLocal = "true" }, "activationConfig.noLocal: can only be false" },
  { { enableBatch = "true" }, "activationConfig.enableBatch: can only be false: write onMessages" },
  { { useDLQ = "false" }, "activationConfig.useDLQ: can only be true" },
  { { password = "secret" }, "activationConfig.password: is not supported: name an outside broker" },
  { { connectionParameters = "host=a;port=1" }, "activationConfig.connectionParameters: is not supported" },
  { { addressList = "mq://a" }, "activationConfig.addressList: is not supported" },
  { { resourceAdapter = "wmq.jmsra" }, "activationConfig.resourceAdapter: is not supported" },
  { { destinationRef = "queue1" }, "activationConfig.destinationRef: is not supported" },
  { { maxSequentialMessageFailure = "5" }, "use circuitBreaker" },
  { { maxSessions = "0" }, "activationConfig.maxSessions: expected at least 1" },
  { { maximumRedeliveries = "many" }, "activationConfig.maximumRedeliveries: expected a whole number" },
  { { maxSession = 1, maxSessions = 2 }, "activationConfig.maxSessions: contradicts maxSession" },
  { { destination = "a", destinationLookup = "jms/b" }, "activationConfig.destinationLookup: contradicts destination" },
  { { destination = "a,b" }, "composite" },
  { { destination = "a?consumer.exclusive=true" }, "options" },
  { { destination = "a.>" }, "wildcard" },
  { { destination = "/topic/a::b", subscriptionName = "c" }, "contradicts destinationLookup, which names b" },
  { { maxSesion = 1 }, "activationConfig.maxSesion: unknown key" },
}

describe("an activationConfig that is pasted from a Java server", function()
  local function with_destination(given)
    local named = given.destination or given.Destination or given.destinationLookup
    return named and given or tables.merged(given, { destinationLookup = "q" })
  end

  for _, row in ipairs(SAME) do
    it("takes " .. title(row[1]), function()
      assert.same(complete(with_destination(row[2])), complete(with_destination(row[1])))
    end)
  end

  for _, row in ipairs(REFUSED) do
    it("refuses " .. title(row[1]), function()
      local _, problem = failure.catch(complete, with_destination(row[1]))
      assert.matches(row[2], problem, 1, true)
      assert.not_matches("secret", problem)
    end)
  end
end)
