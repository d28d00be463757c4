-- What the clients of ActiveMQ, Artemis and RabbitMQ send, and what Java programs call things. Each
-- spelling works as it does there, or is refused by name. In a row, % stands for a fresh name.
local Host = require("spec.support.host")
local cases = require("spec.brokers.stomp_cases")
local curl = require("spec.support.curl")
local nng = require("spec.support.nng")
local socket = require("socket")
local stomp = require("spec.support.stomp")

-- A spelling, and the destination that it means.
local DESTINATIONS = {
  { "%", "/queue/%" },
  { "/QUEUE/%", "/queue/%" },
  { "queue/%", "/queue/%" },
  { "topic://%", "/topic/%" },
  { "/amq/queue/%", "/queue/%" },
  { "/exchange/amq.topic/%.a", "/topic/%.a" },
  { "%::%", "/queue/%" },
  { "jms.queue.%", "/queue/%" },
  { "jms.topic.%", "/topic/%" },
  { "dynamicQueues/%", "/queue/%" },
  { "dynamicTopics/%", "/topic/%" },
  { "jms/%", "/queue/%" },
  { "java:/topic/%", "/topic/%" },
  { "java:comp/jms/%", "/queue/%" },
  { "java:comp/env/jms/%", "/queue/%" },
  { "java:module/%", "/queue/%" },
  { "java:module/env/jms/topic/%", "/topic/%" },
  { "java:global/jms/%", "/queue/%" },
  { "java:jboss/jms/queue/%", "/queue/%" },
  { "java:jboss/exported/jms/queue/%", "/queue/%" },
  { "java:/jboss/exported/jms/topic/%", "/topic/%" },
  { "openejb:Resource/%", "/queue/%" },
  { "java:openejb/Resource/jms/%", "/queue/%" },
  { "/queue/comp/jms/%", "/queue/%" },
  { "module/%", "/queue/module/%" },
  { "/queue/% why? a>b 1:2 c*", "/queue/% why? a>b 1:2 c*" },
  { "/topic/Consumer.A.%", "/topic/Consumer.A.%" },
}

-- Refused on every way in, and by SUBSCRIBE unless a row says otherwise.
local REFUSED_DESTINATIONS = {
  { "/queue/a,b", "composite" },
  { "a,/topic/b", "composite" },
  { "/queue/a?consumer.prefetchSize=1", "options" },
  { "address::queue", "fully qualified" },
  { "/topic/a::b", "fully qualified", subscribes = true },
  { "/queue/a.>", "wildcard" },
  { "/queue/a.*", "wildcard" },
  { "/topic/a.>", "wildcard", subscribes = true },
  { "/topic/a.>.b", subscribing = "before its last word", "wildcard" },
  { "/topic/a/*", "split on dots" },
  { "/topic/a/+/c", "split on dots" },
  { "/topic/a/**", "split on dots" },
  { "/queue/Consumer.A.VirtualTopic.a", "virtual topic", subscribes = true },
  { "/topic/ActiveMQ.Advisory.Connection", "services" },
  { "/queue/ActiveMQ.Statistics.Broker", "services" },
  { "activemq.management", "services" },
  { "/exchange/amq.direct/a", "exchanges" },
  { "/exchange/logs", "exchanges" },
  { "/reply-queue/amq.gen-1", "reply queues" },
  { "/temp-topic/a", "temporary topic" },
  { "temp-topic://a", "temporary topic" },
  { "/user/queue/a", "must start with" },
}

local NOW_MS = math.floor(socket.gettime() * 1000)
local LATER_MS = NOW_MS + 3600000

-- Headers of SEND, and what the stored message then has. `lives` and `waits` are in milliseconds.
local SENDS = {
  { { persistent = "False" }, { deliveryMode = "NON_PERSISTENT" } },
  { { expires = 0 }, { expiration = 0 } },
  { { AMQ_SCHEDULED_DELAY = 60000 }, { waits = 60000 } },
  { { AMQ_SCHEDULED_DELAY = 60000, AMQ_SCHEDULED_REPEAT = 0, AMQ_SCHEDULED_CRON = "" }, { waits = 60000 } },
  { { AMQ_SCHEDULED_TIME = LATER_MS }, { deliveryTime = LATER_MS } },
  { { _AMQ_SCHED_DELIVERY = LATER_MS }, { deliveryTime = LATER_MS } },
  { { AMQ_SCHEDULED_TIME = 1 }, { waits = 0 } },
  { { _AMQ_GROUP_ID = "g" }, { groupId = "g" }, kept = true },
  { { _AMQ_CONTENT_TYPE = "a/b" }, { contentType = "a/b" }, kept = true },
  { { JMSCorrelationID = "c", JMSType = "t", JMSReplyTo = "r" }, { correlationId = "c", type = "t", replyTo = "r" },
    kept = true },
  { { JMSPriority = 7, JMSExpiration = LATER_MS }, { priority = 7, expiration = LATER_MS }, kept = true },
  { { JMSDeliveryMode = "non_persistent" }, { deliveryMode = "NON_PERSISTENT" }, kept = true },
  { { JMSDeliveryMode = 2 }, { deliveryMode = "PERSISTENT" } },
  { { ["destination-type"] = "anycast" }, {} },
  { { ["destination-type"] = "warehouse" }, {}, kept = true },
  { { JMSXGroupSeq = -1, ["amq-msg-type"] = "text", transformation = "jms-map-json" }, {}, kept = true },
  { { ["amqp-message-id"] = "m", ["app-id"] = "a", ["user-id"] = "u", ["content-encoding"] = "e" }, {}, kept = true },
  { { durable = "true", ["auto-delete"] = "false", ["x-queue-type"] = "Quorum", ["x-max-priority"] = 9 }, {},
    kept = true },
  { { expiration = "2031-12" }, { lives = false }, kept = true },
  { { expiration = 1231, ttl = 0 }, { lives = false } },
  { { AMQ_SCHEDULED_CRON = "0 * * * *" }, refused = "AMQ_SCHEDULED_CRON: a message is sent once" },
  { { AMQ_SCHEDULED_PERIOD = 1000 }, refused = "AMQ_SCHEDULED_PERIOD" },
  { { AMQ_SCHEDULED_REPEAT = 3 }, refused = "AMQ_SCHEDULED_REPEAT" },
  { { AMQ_SCHEDULER_ACTION = "BROWSE" }, refused = "AMQ_SCHEDULER_ACTION" },
  { { AMQ_SCHEDULED_TIME = "noon" }, refused = "AMQ_SCHEDULED_TIME: expected" },
  { { _AMQ_LVQ_NAME = "price" }, refused = "last-value" },
  { { JMSPriority = 10 }, refused = "JMSPriority: expected 0 to 9" },
  { { priority = 255 }, refused = "priority: expected 0 to 9" },
  { { ["destination-type"] = "MULTICAST" }, refused = "destination-type: says MULTICAST" },
}

-- RabbitMQ's, which on any other way in are only properties.
local STOMP_SENDS = {
  { { expiration = 60000 }, { lives = 60000 }, kept = true },
  { { expiration = 60000, ["x-message-ttl"] = 50000 }, { lives = 50000 }, kept = true },
  { { ["x-delay"] = 60000 }, { waits = 60000 }, kept = true },
  { { expiration = 0 }, refused = "expiration:0" },
  { { ["x-dead-letter-exchange"] = "" }, refused = "x-dead-letter-exchange" },
  { { ["x-dead-letter-routing-key"] = "k" }, refused = "x-dead-letter-routing-key" },
  { { ["x-expires"] = 1000 }, refused = "x-expires" },
  { { ["x-max-length"] = 10 }, refused = "x-max-length:10 is not supported: a queue's limit is its `maxDepth`" },
  { { ["x-max-length-bytes"] = 10 }, refused = "x-max-length-bytes" },
  { { ["x-overflow"] = "drop-head" }, refused = "x-overflow" },
  { { ["x-queue-type"] = "stream" }, refused = "x-queue-type" },
  { { ["reply-to"] = "/temp-topic/r" }, refused = "temporary topics" },
}

-- A subscription to a topic, and the name under which it collects while its client is away.
local TOPIC_SUBSCRIPTIONS = {
  { { ["durable-subscription-name"] = "%" }, lasts_as = "app.%" },
  { { ["durable-subscriber-name"] = "%" }, lasts_as = "app.%" },
  { { ["activemq.subscriptionName"] = "%" }, lasts_as = "app.%" },
  { { durable = "True", ["auto-delete"] = "False" }, lasts_as = "s@%", shared = true },
  { { durable = "true" }, lasts_as = "s@%", shared = true },
  { { persistent = "true" }, lasts_as = "s@%", shared = true },
  { { durable = "true", ["auto-delete"] = "false", ["x-queue-name"] = "%" }, lasts_as = "%", shared = true },
  { { ["auto-delete"] = "false", ["x-queue-name"] = "%" }, lasts_as = "%", shared = true },
  { { destination = "/exchange/amq.topic/%", durable = "true" }, lasts_as = "s@%", shared = true },
  { { destination = "/topic/%::%-q" }, lasts_as = "%-q", shared = true },
  { { destination = "%::%-q", ["subscription-type"] = "MULTICAST" }, lasts_as = "%-q", shared = true },
  { { destination = "/queue/Consumer.A.VirtualTopic.%" }, topic = "/topic/VirtualTopic.%",
    lasts_as = "Consumer.A.VirtualTopic.%", shared = true },
  { { ["x-queue-name"] = "%" }, shared = true },
  { { durable = "true", ["auto-delete"] = "true" }, shared = true },
  { { durable = "false", exclusive = "true", ["activemq.exclusive"] = "true" } },
  { { destination = "%", ["subscription-type"] = "multicast" } },
  { { destination = "/topic/%.>" }, topic = "/topic/%.a.b" },
  { { destination = "/topic/%.>" } },
  { { destination = "/topic/%.**" }, topic = "/topic/%.a.b" },
  { { destination = "/topic/%.*.>" }, topic = "/topic/%.a.b" },
  { { destination = "/exchange/amq.topic/%.#.b" }, topic = "/topic/%.a.b" },
}

-- A subscription to a queue that holds 1, 2 and 3, and what it gets before it acknowledges any.
local QUEUE_SUBSCRIPTIONS = {
  { { ack = "CLIENT", ["prefetch-count"] = 2 }, "12" },
  { { ack = "Client-Individual", ["activemq.prefetchSize"] = 1 }, "1" },
  { { ack = "client", ["consumer-window-size"] = 0 }, "1" },
  { { ack = "client", ["consumer-window-size"] = 200 }, "12" },
  { { ack = "client", ["consumer-window-size"] = -1 }, "123" },
  { { ["activemq.selector"] = "n > 1" }, "23" },
  { { selector = [["x-n" = 2]] }, "2" },
  { { selector = "" }, "123" },
  { { destination = "%", ["subscription-type"] = "ANYCAST" }, "123" },
  { { durable = "true", exclusive = "False", ["auto-delete"] = "false", ["x-queue-type"] = "classic",
    ["x-max-priority"] = 9, ["x-priority"] = 0 }, "123" },
  { { ["activemq.dispatchAsync"] = "true", ["activemq.noLocal"] = "false", ["activemq.retroactive"] = "true",
    ["activemq.priority"] = 0, transformation = "JMS-MAP-JSON", browser = "false" }, "123" },
}

-- Each is refused by the name of its header, unless the row gives other words.
local REFUSED_SUBSCRIPTIONS = {
  { "/queue/a", "exclusive", "true" },
  { "/queue/a", "activemq.exclusive", "TRUE" },
  { "/topic/a::b", "activemq.exclusive", "true" },
  { "/queue/a", "activemq.priority", 5 },
  { "/queue/a", "activemq.subcriptionName", "a" },
  { "/queue/a", "x-priority", 5 },
  { "/queue/a", "x-single-active-consumer", "true" },
  { "/queue/a", "x-message-ttl", 1000 },
  { "/queue/a", "x-expires", 1000 },
  { "/queue/a", "x-max-length", 10 },
  { "/queue/a", "x-dead-letter-exchange", "dlx" },
  { "/queue/a", "x-queue-type", "stream" },
  { "/queue/a", "x-max-age", "1h" },
  { "/queue/a", "x-stream-offset", "first" },
  { "/queue/a", "x-stream-filter", "eu" },
  { "/queue/a", "transformation", "jms-map-xml" },
  { "/queue/a", "consumer-window-size", "big" },
  { "/queue/a", "subscription-type", "MULTICAST" },
  { "/queue/a", "auto-delete", "yes" },
  { "/queue/a", "selector", "XPATH '//a'", "XPATH is not supported" },
  { "/topic/a", "subscription-type", "BROADCAST" },
  { "/topic/a", "no-local", "true" },
  { "/topic/a", "activemq.noLocal", "True" },
  { "/topic/a", "activemq.retroactive", "true" },
  { "/topic/a", "activemq.maximumPendingMessageLimit", 10 },
  { "/topic/a", "browser", "true" },
  { "/topic/a", "durable", "1" },
  { "/queue/a,/queue/b", "ack", "auto", "composite" },
  { "/Remote-Temp-Queue/a", "ack", "auto", "only its owner" },
}

local function title(headers)
  local parts = {}
  for name, value in pairs(headers) do
    parts[#parts + 1] = name .. ":" .. (value == LATER_MS and "LATER" or value)
  end
  table.sort(parts)
  return table.concat(parts, " ")
end

describe("other brokers' spellings", function()
  local host, client, fresh
  local rows = 0

  setup(function() host = Host.start({ config = { destinations = { small = { maxDepth = 1 } } } }) end)

  before_each(function()
    rows = rows + 1
    client, fresh = stomp.connect(host), "n" .. rows
  end)

  local function named(text)
    return (tostring(text):gsub("%%", fresh))
  end

  local function all_named(headers, all)
    for name, value in pairs(headers) do
      all[name] = named(value)
    end
    return all
  end

  local function refusal(command, headers)
    local reply = stomp.connect(host):try(command, headers)
    assert.equal("ERROR", reply.command)
    return reply.body
  end

  -- Whatever was going to be delivered comes before the receipt of a later send.
  local function received(peer)
    for _ = 1, 2 do
      peer:send("/topic/nobody")
    end
    local bodies = {}
    while peer.early[1] do
      bodies[#bodies + 1] = peer:message().body
    end
    return table.concat(bodies)
  end

  local function encoded(text)
    return (tostring(text):gsub("%W", function(byte) return ("%%%02X"):format(byte:byte()) end))
  end

  -- Each returns nothing, or the words of a refusal.
  local WAYS_IN = {
    STOMP = function(headers)
      local reply = stomp.connect(host):try("SEND", headers, "")
      return reply.command == "ERROR" and reply.body or nil
    end,
    NNG = function(headers)
      local reply = nng.connect(host):request(stomp.frame("SEND", headers, ""))
      return reply.command == "ERROR" and reply.body or nil
    end,
    HTTP = function(headers)
      local query = {}
      for name, value in pairs(headers) do
        query[#query + 1] = name ~= "destination" and name .. "=" .. encoded(value) or nil
      end
      local name = headers.destination:match("^/queue/(.*)")
      local status, body = host:request("POST", "/queue/" .. encoded(name) .. "?" .. table.concat(query, "&"), "")
      return status >= 300 and body or nil
    end,
  }

  describe("of a destination:", function()
    for _, row in ipairs(DESTINATIONS) do
      it(row[1] .. " is " .. row[2], function()
        local spelling, meaning = named(row[1]), named(row[2])
        client:subscribe(spelling)
        assert.is_nil(WAYS_IN.STOMP({ destination = spelling }))
        assert.is_nil(WAYS_IN.NNG({ destination = spelling }))
        client:send(meaning)
        for _ = 1, 3 do
          assert.equal(meaning, client:message().headers.destination)
        end
      end)
    end

    for _, row in ipairs(REFUSED_DESTINATIONS) do
      it(row[1] .. " is refused", function()
        for way, send in pairs(WAYS_IN) do
          if way ~= "HTTP" or row[1]:find("^/queue/") then
            assert.matches(row[2], send({ destination = row[1] }), 1, true)
          end
        end
        if not row.subscribes then
          assert.matches(row.subscribing or row[2], refusal("SUBSCRIBE", { destination = row[1] }), 1, true)
        end
      end)
    end

    it("destination-type makes a bare name a topic, before or after it", function()
      client:subscribe("/topic/" .. fresh)
      client:raw(named("SEND\ndestination:%\ndestination-type:MULTICAST\n\n1\0"))
      client:raw(named("SEND\ndestination-type:Multicast\ndestination:%\n\n2\0"))
      assert.same({ "1", "2" }, (client:bodies(2)))
      assert.matches("says ANYCAST", refusal("SEND", { destination = "/topic/a", ["destination-type"] = "ANYCAST" }))
    end)

    it("a composite sends to all of its destinations, or to none", function()
      client:subscribe(named("/topic/%"))
      client:send(named("/queue/%, topic://%,/queue/small"), "all")
      assert.equal("all", client:message().body)
      assert.matches("is full", refusal("SEND", { destination = named("/queue/%,/queue/small") }))
      for _, ending in ipairs({ "ABORT", "COMMIT" }) do
        client:call("BEGIN", { transaction = "t" })
        client:send(named("/queue/%,/queue/%b"), "", { transaction = "t" })
        client:call(ending, { transaction = "t" })
      end
      assert.same({ 2, 1, 1 }, { host:depth(fresh), host:depth(fresh .. "b"), host:depth("small") })
    end)

    for header, spelling in pairs({ ["reply-to"] = "/Temp-Queue/r", JMSReplyTo = "temp-queue/r" }) do
      it(header .. ":" .. spelling .. " is the client's temporary queue", function()
        client:send(fresh, "", { [header] = spelling })
        local responder = stomp.connect(host):subscribe(fresh)
        responder:send(responder:message().headers["reply-to"], "answer")
        assert.equal("answer", client:message().body)
      end)
    end
  end)

  describe("on SEND:", function()
    local function check(row, way)
      local queue = "/queue/" .. fresh .. way
      local problem = WAYS_IN[way](all_named(row[1], { destination = queue }))
      if row.refused then return assert.matches(row.refused, problem, 1, true) end
      assert.is_nil(problem)
      local message = curl.browse(host, queue)[1]
      message.lives = message.expiration > 0 and message.expiration - message.timestamp
      message.waits = message.deliveryTime - message.timestamp
      for key, value in pairs(row[2]) do
        assert.equal(value, message[key], key)
      end
      for name, value in pairs(row.kept and row[1] or {}) do
        assert.equal(tostring(value), message.properties[name])
      end
    end

    for _, row in ipairs(SENDS) do
      it(title(row[1]) .. (row.refused and " is refused" or " works"), function()
        for way in pairs(WAYS_IN) do
          check(row, way)
        end
      end)
    end

    for _, row in ipairs(STOMP_SENDS) do
      it(title(row[1]) .. (row.refused and " is refused" or " works") .. " over STOMP alone", function()
        check(row, "STOMP")
        check({ row[1], { lives = false, waits = 0 }, kept = not row[1]["reply-to"] }, "NNG")
      end)
    end

    it("a property that another host forwards stays only a property", function()
      local _, send = cases.sender({ connection = { adapter = "stomp", url = host.stomp_url } })
      send(fresh, "", { properties = { expiration = 1, ["x-delay"] = 60000 } })
      local headers = client:subscribe(fresh):message().headers
      assert.same({ "1", "60000" }, { headers.expiration, headers["x-delay"], headers.expires })
    end)
  end)

  describe("on SUBSCRIBE:", function()
    for _, row in ipairs(TOPIC_SUBSCRIPTIONS) do
      it(title(row[1]) .. (row.lasts_as and " lasts" or " ends with its client"), function()
        local headers = all_named(row[1], { destination = "/topic/" .. fresh, id = "s" })
        local topic = named(row.topic or "/topic/%")
        local function subscriber(id)
          return stomp.connect(host, { ["client-id"] = id }):subscribe(headers.destination, headers)
        end
        local first, second = subscriber("app"), not row.lasts_as or row.shared
        second = second and subscriber("other")
        client:send(topic, "1")
        assert.equal(second and not row.shared and "11" or "1", received(first) .. (second and received(second) or ""))
        first:disconnect()
        if second then second:disconnect() end
        client:send(topic, "2")
        assert.equal(row.lasts_as and "2" or "", received(subscriber("app")))
        if row.lasts_as then assert.is_true(host:destination("/subscription/" .. named(row.lasts_as)).durable) end
      end)
    end

    for _, row in ipairs(QUEUE_SUBSCRIPTIONS) do
      it(title(row[1]) .. " works", function()
        for n = 1, 3 do
          client:send(fresh, tostring(n), { n = n, ["x-n"] = n })
        end
        assert.equal(row[2], received(client:subscribe("/queue/" .. fresh, all_named(row[1], {}))))
      end)
    end

    for _, row in ipairs(REFUSED_SUBSCRIPTIONS) do
      it(("%s:%s is refused for %s"):format(row[2], row[3], row[1]), function()
        assert.matches(row[4] or row[2], refusal("SUBSCRIBE", { destination = row[1], [row[2]] = row[3] }), 1, true)
      end)
    end

    it("durable:true is refused with nothing to name it by", function()
      assert.matches("needs an id", refusal("SUBSCRIBE", { destination = "/topic/a", durable = "true" }))
    end)

    it("auto-delete:true deletes a queue with its last consumer", function()
      local headers = { ["auto-delete"] = "true", selector = "FALSE" }
      local other = stomp.connect(host):subscribe(fresh, headers)
      client:subscribe(fresh, headers):send(fresh)
      other:disconnect()
      assert.equal(1, host:depth(fresh))
      client:disconnect()
      host:eventually(function() assert.is_nil(host:destination(fresh)) end)
    end)

    for _, version in ipairs({ "1.1", "1.2" }) do
      it("browser:true shows a queue and takes nothing, in version " .. version, function()
        local messages, wanted = { { fresh, "delayed", { n = 0, delay = 60000 } } }, {}
        for n = 1, 3000 do
          messages[n + 1] = { fresh, n .. (" "):rep(n % 500 == 0 and 300000 or 0), { n = n } }
          wanted[#wanted + 1] = (n < 200 or n > 2400) and messages[n + 1][2] or nil
        end
        host:send_all(messages)
        local peer = stomp.connect(host, { ["accept-version"] = version })
        peer:subscribe(fresh, { browser = "True", ack = "client", selector = "n < 200 OR n > 2400" })
        local bodies, shown = peer:bodies(#wanted)
        assert.same(wanted, bodies)
        assert.equal("end", peer:message().headers.browser)
        peer:ack(shown[#shown])
        peer:call("UNSUBSCRIBE", { id = fresh })
        assert.equal(3001, host:depth(fresh))
        assert.equal("end", peer:subscribe(fresh .. "-missing", { browser = "true" }):message().headers.browser)
      end)
    end
  end)

  describe("on UNSUBSCRIBE:", function()
    for _, row in ipairs({
      { { ["durable-subscriber-name"] = "%" }, "%" },
      { { ["activemq.subscriptionName"] = "%" }, "%" },
      { { durable = "True" }, "s@%" },
      { { persistent = "true", ["x-queue-name"] = "%" }, "%" },
    }) do
      it(title(row[1]) .. " deletes the subscription, which otherwise stays", function()
        local headers, queue = all_named(row[1], { id = "s", ack = "client" }), "/subscription/" .. named(row[2])
        client:subscribe("/topic/" .. fresh, headers):call("UNSUBSCRIBE", { id = "s" })
        client:send("/topic/" .. fresh)
        assert.equal(1, host:depth(queue))
        client:subscribe("/topic/" .. fresh, headers):message()
        client:call("UNSUBSCRIBE", headers)
        assert.is_nil(host:destination(queue))
      end)
    end

    it("a destination in any spelling names the subscription", function()
      client:subscribe(named("/topic/%.>"), { id = "s" })
      client:call("UNSUBSCRIBE", { destination = named("/exchange/amq.topic/%.#") })
      client:send(named("/topic/%.a"), "late")
      assert.equal("", received(client))
    end)
  end)

  describe("on CONNECT:", function()
    it("request-id comes back as response-id", function()
      assert.equal("7", stomp.connect(host, { ["request-id"] = 7 }).connected.headers["response-id"])
    end)

    it("heart-beats are not expected of a client that ends up with version 1.0", function()
      local peer = stomp.connect(host, { ["accept-version"] = "1.0", ["heart-beat"] = "100,0" })
      assert.equal("0,0", peer.connected.headers["heart-beat"])
    end)

    it("a STOMP frame's backslashes may be escapes or plain", function()
      for _, id in ipairs({ [[corp\app]], [[corp\\app]] }) do
        local peer = stomp.open(host)
        peer:raw("STOMP\r\naccept-version:1.2\r\nrequest-id:" .. id .. "\r\n\r\n\0\r\n")
        assert.equal([[corp\app]], peer:expect("CONNECTED").headers["response-id"])
      end
    end)

    it("a WebSocket handshake is refused by name", function()
      local peer = stomp.open(host)
      peer:raw("GET /ws HTTP/1.1\r\nUpgrade: websocket\r\n\r\n")
      assert.matches("WebSocket", peer:expect("ERROR").body)
    end)
  end)
end)
