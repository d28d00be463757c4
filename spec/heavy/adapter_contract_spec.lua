-- One contract, which every broker adapter must keep.
local Host = require("spec.support.host")
local Kafka = require("spec.brokers.kafka")
local Nats = require("spec.brokers.nats")
local Postgres = require("spec.brokers.postgres")
local Server = require("spec.support.postgres")
local common = require("spec.brokers.common")
local listeners = require("spec.support.listeners")

-- common.lua describes an entry.
local BROKERS = {}
for _, list in ipairs({ Nats.contracts, require("spec.brokers.stomp_contracts"), Kafka.contracts,
  Postgres.contracts }) do
  table.move(list, 1, #list, #BROKERS + 1, BROKERS)
end

local numbers, seen, await_count = common.numbers, common.seen, common.await_count

local function bodies(messages)
  local list = {}
  for index, message in ipairs(messages) do
    list[index] = message.body or message[1]
  end
  return list
end

local FORWARDER = [[return {
  activationConfig = { destinationLookup = "local", maxSession = 1, maxDeliveries = 1 },
  onMessage = function(message, ctx)
    ctx:send(message.properties.to, message.body,
      { connection = "outside", properties = { region = "EU", note = "a\0b" }, correlationId = "c-" .. message.body })
    assert(message.body ~= "fail", "refused")
  end,
}]]

for _, entry in ipairs(BROKERS) do
  local kind = entry.name

  -- ThreadSanitizer crashes in the C11 threads that librdkafka starts.
  describe("the adapter contract on #" .. kind .. (kind == "kafka" and "" or " #concurrent"), function()
    local broker, name

    setup(function()
      broker = entry.new():start()
    end)

    before_each(function()
      name = common.name()
      broker:create(name)
    end)

    local function new_host(activation, more, config)
      activation, config = activation or {}, config or {}
      activation.destinationLookup = activation.destinationLookup or name
      activation.subscriptionName = activation.subscriptionName or name
      config.connections = { outside = broker.connection }
      return Host.new({ listeners = { orders = common.listener(activation, more) }, config = config })
    end

    local function start(...)
      return new_host(...):restart()
    end

    -- A host with an empty database would handle again whatever was not acknowledged.
    local function assert_all_acknowledged(host)
      host:stop()
      local other = start({ maxSession = 1 })
      broker:publish(name, { { "last" } })
      await_count(other, 1)
      assert.same({ "last" }, seen(other))
    end

    local function assert_each_once(host, count)
      host:eventually(function() return host:value("SELECT count(DISTINCT body) FROM seen") == count end, 120)
      host:eventually(function() return common.link(host, "inbound").inFlight == 0 end)
      assert.equal(count, host:value("SELECT count(*) FROM seen"))
    end

    local function forward(host, list)
      local messages = {}
      for index, body in ipairs(list) do
        messages[index] = { "local", body, { to = name } }
      end
      host:send_all(messages)
    end

    local function forwarder()
      local config = { connections = { outside = broker.connection } }
      return Host.start({ listeners = { forwarder = FORWARDER }, config = config })
    end

    it("commits each message, and then acknowledges it", function()
      broker:publish(name, numbers(1, 500))
      local host = start()
      assert_each_once(host, 500)
      assert.equal(500, common.link(host, "inbound").acknowledged)
      assert.equal("connected", common.link(host, "inbound").state)
      assert_all_acknowledged(host)
    end)

    it("gives the handler the headers", function()
      broker:publish(name, { { "x", { region = "EU", ["correlation-id"] = "c-1", ["content-type"] = "text/plain" } } })
      local host = start({}, {
        before = 'body = table.concat({ message.properties.region, message.correlationId, message.contentType }, " ")',
      })
      await_count(host, 1)
      assert.same({ "EU c-1 text/plain" }, seen(host))
      assert.matches(name .. "$", host:value("SELECT destination FROM seen"))
    end)

    if entry.passes_headers then
      it("leaves as a property, with no effect, a header whose whole value does not suit its field", function()
        local messages, expected = { { "expired", { expires = "1000000000000" } } }, {}
        for index, header in ipairs({
          { "expires", "2049-12-31T23:59:59Z" }, { "expires", "2524607999" }, { "expires", "3600" },
          { "expires", "20491231" }, { "expires", "1000000000000.5" }, { "expires", "1000000000000000" },
          { "expires", "-1" }, { "expires", "1e12" }, { "priority", "9 high" }, { "priority", "10" },
          { "ttl", "1" }, { "delay", "3600000" }, { "timestamp", "1" }, { "JMSXDeliveryCount", "99" },
        }) do
          messages[index + 1] = { header[1], { [header[1]] = header[2] } }
          expected[index] = header[2] .. " 4 never 1"
        end
        broker:publish(name, messages)
        local host = start({ maxSession = 1 }, { before = [[
          body = table.concat({ message.properties[body], message.priority,
            (message.expiration or 0) == 0 and "never" or message.expiration, message.deliveryCount }, " ")]] })
        await_count(host, #expected, 30)
        assert.same(expected, seen(host))
      end)
    end

    it("rolls back a failed attempt, and retries it in order", function()
      broker:publish(name, numbers(1, 20))
      local host = start({ maxSession = 1 }, { after = 'assert(body ~= "5" or message.deliveryCount == 3, "not yet")' })
      await_count(host, 20)
      assert.same(bodies(numbers(1, 20)), seen(host))
      assert.equal(3, host:value("SELECT attempt FROM seen WHERE body = '5'"))
      assert_all_acknowledged(host)
    end)

    it("dead-letters a poison message, and can retry it from there", function()
      broker:publish(name, numbers(1, 10))
      local host = start({ maxDeliveries = 3 }, { after = 'assert(body ~= "4" or io.open("cured"), "poisoned")' })
      await_count(host, 9)
      host:eventually(function() return host:depth("DLQ." .. name) == 1 end)
      local letter = host:json({ "dlq", "show" }).messages[1]
      assert.equal("4", letter.body)
      assert.matches("poisoned", letter.properties.deadLetterReason)
      host:write("cured", "")
      host:json({ "dlq", "retry", "--all" })
      await_count(host, 10)
      assert_all_acknowledged(host)
    end)

    it("dead-letters, whole, a message past the body limit", function()
      broker:publish(name, { { ("x"):rep(5000) }, { "small" } })
      local host = start({}, nil, { limits = { body = 1000 } })
      await_count(host, 1)
      host:eventually(function() return host:depth("DLQ." .. name) == 1 end)
      assert.equal(5000, host:json({ "dlq", "show" }).messages[1].bodyBytes)
    end)

    it("keeps dead letters in a PostgreSQL data source, for any host to retry", function()
      local db = Server.start():database()
      local function start_on_postgres(code)
        local activation = { connectionFactoryLookup = "outside", dataSourceLookup = "shop", destinationLookup = name,
          subscriptionName = name, maxDeliveries = 2, redeliveryDelay = 1 }
        return Host.start({ listeners = { orders = listeners.script(activation, code) },
          config = { connections = { outside = broker.connection, shop = db.connection } } })
      end
      broker:publish(name, numbers(1, 20))
      local doomed = start_on_postgres('error("poisoned")')
      doomed:eventually(function() return doomed:json({ "dlq", "list", "--connection", "shop" }).count == 20 end, 90)
      doomed:kill()
      local heir = start_on_postgres('ctx:send("done", message.body, { connection = "shop" })')
      assert.equal(20, heir:json({ "dlq", "retry", "--all" }).count)
      broker:publish(name, { { "last" } })
      heir:eventually(function()
        assert.same({ { queue = "/queue/done", count = 21, bodies = 21 } },
          db:query("SELECT queue, count(*), count(DISTINCT body) AS bodies FROM moonbean.messages GROUP BY queue"))
      end, 90)
    end)

    it("takes effect exactly once through kill -9", function()
      broker:publish(name, numbers(1, 3000))
      local host = new_host({}, { before = "if tonumber(body) % 4 == 0 then ctx:sleep(1) end" })
      for round = 1, 3 do
        host:restart()
        host:eventually(function() return host:value("SELECT count(*) FROM seen") > round * 500 end, 90)
        host:kill()
      end
      common.await_survivors(host:restart(), 3000)
      assert_each_once(host, 3000)
    end)

    it("leaves a dead host's unfinished messages to another", function()
      broker:publish(name, numbers(1, 50))
      local doomed = start({}, { before = 'ctx:sleep("25s")' })
      doomed:eventually(function() return common.link(doomed, "inbound").inFlight > 0 end, 90)
      doomed:kill()
      assert_each_once(start(), 50)
    end)

    it("keeps a slow handler's lease alive", function()
      broker:publish(name, { { "slow" } })
      local host = start({}, { before = 'ctx:sleep("7s")' })
      assert_each_once(host, 1)
      assert.equal(1, common.link(host, "inbound").received)
      assert_all_acknowledged(host)
    end)

    it("hands waiting messages back while paused", function()
      broker:publish(name, numbers(1, 30))
      local first = start({}, { before = 'if not io.open("go") then ctx:snooze("1h") end' })
      first:eventually(function() return common.link(first, "inbound").inFlight > 0 end, 90)
      first:json({ "pause", "orders" })
      assert.equal(0, common.await_state(first, "inbound", "paused").inFlight)
      local second = start()
      assert_each_once(second, 30)
      second:stop()
      first:write("go", "")
      first:json({ "resume", "orders" })
      broker:publish(name, { { "last" } })
      await_count(first, 1)
    end)

    it("keeps the attempts of a message that it hands back and gets again", function()
      broker:publish(name, { { "stubborn" } })
      local host = start({ maxDeliveries = 10000, redeliveryMultiplier = 1 }, { before = 'assert(io.open("go"))' })
      host:eventually(function() return host:listener("orders").failed >= 3 end, 90)
      host:json({ "pause", "orders" })
      common.await_state(host, "inbound", "paused")
      host:write("go", "")
      host:json({ "resume", "orders" })
      await_count(host, 1)
      assert.equal(host:listener("orders").failed + 1, host:value("SELECT attempt FROM seen"))
    end)

    it("is not clogged by messages that wait for a retry", function()
      broker:publish(name, numbers(1, 300))
      broker:publish(name, { { "good" } }, 1)
      await_count(start({ redeliveryDelay = "1h" }, { before = 'assert(body == "good", "bad")' }), 1)
    end)

    it("selects without discarding what another listener is owed", function()
      local source = entry.selects_on_topics and "/topic/" .. name or name
      local function listen(subscription, selector)
        local host = start({
          destinationLookup = source, subscriptionName = name .. subscription, messageSelector = selector })
        common.await_state(host, "inbound", "connected")
        return host
      end
      local large, small = listen("large", "amount > 100"), listen("small", "amount <= 100")
      broker:publish(source, numbers(98, 103, function(number) return { amount = tostring(number) } end))
      await_count(large, 3)
      await_count(small, 3)
      assert.same({ "101", "102", "103" }, large:column("SELECT body FROM seen ORDER BY body"))
    end)

    it("forwards what handlers commit, in order, with dedup ids", function()
      local host, sent = forwarder(), bodies(numbers(1, 300))
      forward(host, { "fail" })
      forward(host, sent)
      local messages = broker:read(name, 300)
      assert.same(sent, bodies(messages))
      assert.equal("EU", messages[1].headers.region)
      assert.equal(entry.keeps_nul and "a\0b" or "a b", messages[1].headers.note)
      assert.equal("c-1", messages[1].headers["correlation-id"])
      assert.matches("^ID:", messages[1].headers["dedup-id"])
      assert.not_equal(messages[1].headers["dedup-id"], messages[2].headers["dedup-id"])
      host:eventually(function() return host:depth("/outbound/outside") == 0 end)
    end)

    it("dead-letters a send that the broker can never take, and goes on", function()
      local host = forwarder()
      host:send("local", "lost", { to = entry.hopeless_destination or "/no such/place" })
      forward(host, { "next" })
      assert.same({ "next" }, bodies(broker:read(name, 1)))
      host:eventually(function() return host:depth("DLQ.outside") == 1 end)
    end)

    it("rides out a broker restart, in both directions", function()
      local source = common.name()
      broker:create(source)
      broker:publish(source, numbers(1, 1000))
      local consumer = start({ destinationLookup = source }, { before = "ctx:sleep(2)" })
      consumer:eventually(function() return consumer:value("SELECT count(*) FROM seen") > 100 end, 90)
      broker:stop()
      common.await_state(consumer, "inbound", "disconnected")

      local producer = forwarder()
      forward(producer, bodies(numbers(1, 50)))
      producer:eventually(function() return producer:depth("/outbound/outside") == 50 end)
      assert.is_string(common.await_state(producer, "outbound", "disconnected").lastError)
      assert.matches("disconnected", producer:command({ "status" }).stdout)
      producer:restart()

      broker:start()
      assert.same(bodies(numbers(1, 50)), bodies(broker:read(name, 50)))
      assert_each_once(consumer, 1000)
      common.await_state(consumer, "inbound", "connected")
    end)

    it("keeps a retrying message's attempts over a reconnection", function()
      broker:publish(name, { { "stubborn" } })
      local host = start({ maxDeliveries = 10000, redeliveryMultiplier = 1, redeliveryDelay = 100 },
        { before = 'assert(io.open("go"), "not yet")' })
      host:eventually(function() return host:listener("orders").failed >= 3 end, 90)
      broker:stop()
      common.await_state(host, "inbound", "disconnected")
      broker:start()
      -- librdkafka reconnects within its session, so there nothing is delivered again.
      host:eventually(function() return common.link(host, "inbound").received >= 2 or kind == "kafka" end, 90)
      common.await_state(host, "inbound", "connected")
      host:write("go", "")
      assert_each_once(host, 1)
      assert.equal(host:listener("orders").failed + 1, host:value("SELECT attempt FROM seen"))
      if kind == "kafka" then
        -- The outage may have cost the host its place in the group, and so its right to commit the
        -- offset. Once it has a place again, it acknowledges the repeat without handling it.
        host:restart()
        broker:publish(name, { { "later" } })
        assert_each_once(host, 2)
      end
      assert_all_acknowledged(host)
    end)

    if entry.more then
      entry.more({ start = start, new_host = new_host, forwarder = forwarder, forward = forward, bodies = bodies,
        current = function() return broker, name end })
    end
  end)
end
