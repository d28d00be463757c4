-- How the nats adapter gets on with JetStream's consumers and streams, on each release of the server.
local Host = require("spec.support.host")
local Nats = require("spec.brokers.nats")
local common = require("spec.brokers.common")

local numbers, await_count, await_state = common.numbers, common.await_count, common.await_state

for _, release in ipairs(Nats.contracts) do
  describe("JetStream on #" .. release.name .. " #concurrent", function()
    local current = release.name ~= "nats"
    local server, name

    setup(function()
      server = release.new():start()
      server.connection.lease = nil -- no case waits for one, and a redelivery would hide a loss
    end)

    before_each(function()
      name = common.name()
    end)

    local function listen(activation, more)
      activation = activation or {}
      activation.destinationLookup = name
      return common.start_host(server.connection, activation, more)
    end

    local function make_consumer(config)
      config.durable_name, config.ack_policy = "orders", config.ack_policy or "explicit"
      server:api(("CONSUMER.DURABLE.CREATE.%s.orders"):format(name), { stream_name = name, config = config })
    end

    local function consumer()
      return server:api(("CONSUMER.INFO.%s.orders"):format(name))
    end

    local function connected(...)
      local host = listen(...)
      await_state(host, "inbound", "connected")
      return host
    end

    local function pause(host)
      host:json({ "pause", "orders" })
      await_state(host, "inbound", "paused")
    end

    it("drains a backlog in one session", function()
      server:create(name)
      server:publish(name, numbers(1, 5000))
      local host = listen()
      await_count(host, 5000, 30)
      assert.same({ 0, 5000 }, { common.link(host, "inbound").failures, common.link(host, "inbound").received })
    end)

    it("stays within a consumer's limits on pulls, and still gets a message that is past max_bytes", function()
      server:create(name)
      make_consumer({ max_waiting = 1, max_batch = 3, max_bytes = 1000, max_expires = 2e8 })
      server:publish(name, { { ("x"):rep(5000) } })
      local hosts = { listen(), listen() }
      server:publish(name, numbers(1, 100))
      hosts[1]:eventually(function() return #common.seen(hosts[1]) + #common.seen(hosts[2]) == 101 end)
      assert.equal(0, common.link(hosts[1], "inbound").failures + common.link(hosts[2], "inbound").failures)
    end)

    for setting, value in pairs({
      max_deliver = 3, inactive_threshold = 600e9, mem_storage = true, headers_only = true, ack_policy = "all",
      deliver_subject = "pushed", filter_subjects = current or nil,
    }) do
      it("refuses by name a consumer with " .. setting, function()
        server:create(name)
        server:publish(name, numbers(1, 3))
        make_consumer({ [setting] = setting == "filter_subjects" and { name .. ".a", name .. ".b" } or value })
        assert.matches("consumer orders", await_state(listen(), "inbound", "disconnected", setting).lastError)
        assert.equal(0, consumer().delivered.consumer_seq)
      end)
    end

    it("lifts a max_deliver from a consumer of its own, and so loses nothing over restarts", function()
      server:create(name)
      local host = connected({ redeliveryDelay = "1h" }, { before = 'assert(io.open("go"), "not yet")' })
      host:stop()
      local config = consumer().config
      config.max_deliver = 3
      make_consumer(config)
      server:publish(name, numbers(1, 20))
      for _ = 1, 4 do
        host:restart():eventually(function() return host:listener("orders").failed == 20 end)
      end
      host:stop()
      host:write("go", "")
      await_count(host:restart(), 20)
    end)

    if current then
      it("refuses the inactive_threshold that a stream would give its consumer", function()
        server:create(name, { consumer_limits = { inactive_threshold = 600e9 } })
        await_state(listen(), "inbound", "disconnected", "consumer_limits")
      end)
    end

    it("reports what a stream's limit takes from a paused listener, and from a host that is down", function()
      server:create(name, { max_msgs = 100, subjects = { name } })
      server:publish(name, numbers(1, 10))
      local host = listen()
      await_count(host, 10)
      pause(host)
      server:publish(name, numbers(11, 1010))
      host:json({ "resume", "orders" })
      await_count(host, 110)
      common.await_loss(host, 900, "stream " .. name)

      host:kill()
      server:publish(name, numbers(1011, 1310))
      await_count(host:restart(), 210)
      common.await_loss(host, 200, "stream " .. name)
      await_state(host:restart(), "inbound", "connected")
      assert.equal(0, common.link(host, "inbound").lost)
    end)

    it("reports a purge, with the messages that it had handed back", function()
      server:create(name)
      local host = connected({}, { before = 'ctx:snooze("1h")' })
      server:publish(name, numbers(1, 5))
      host:eventually(function() return host:listener("orders").snoozed == 5 end)
      pause(host)
      server:publish(name, numbers(6, 30))
      server:api("STREAM.PURGE." .. name)
      host:json({ "resume", "orders" })
      common.await_loss(host, 30, "may include messages on its other subjects")
    end)

    it("reports what is taken from the middle of a stream, as it runs", function()
      server:create(name, { subjects = { name } })
      local host = connected({ maxSession = 1 }, { before = 'if not io.open("go") then ctx:snooze(10) end' })
      server:publish(name, numbers(1, 10))
      for sequence = 4, 6 do
        server:api("STREAM.MSG.DELETE." .. name, { seq = sequence })
      end
      host:write("go", "")
      await_count(host, 7)
      common.await_loss(host, 3, "stream " .. name)
    end)

    for _, retention in ipairs({ "limits", "interest", "workqueue" }) do
      it("reports no loss where there is none, with the retention " .. retention, function()
        server:create(name, { retention = retention, max_msgs = 200 })
        local host = connected({ redeliveryDelay = 1 }, { after = 'assert(message.deliveryCount > 1, "once")' })
        for round = 1, 3 do
          server:publish(name, numbers(1, 50))
          await_count(host, 50 * round)
          server:publish(name .. ".other", numbers(1, 300))
          pause(host)
          host:json({ "resume", "orders" })
          await_state(host, "inbound", "connected")
        end
        await_state(host:restart(), "inbound", "connected")
        assert.not_matches("were lost", host:log())
      end)
    end

    it("keeps apart dedup ids that a header would make one", function()
      server:create(name)
      local host = Host.start({
        config = { connections = { outside = server.connection } },
        listeners = { sender = ([[return { activationConfig = { destinationLookup = "local" },
          onMessage = function(_, ctx)
            for index, id in ipairs({ "a b", "a\nb", "a b ", "a\0b" }) do
              ctx:send(%q, tostring(index), { connection = "outside", dedupId = id })
            end
          end }]]):format(name) },
      })
      host:send("local", "")
      host:eventually(function() return common.link(host, "outbound").forwarded == 4 end)
      assert.equal(4, server:api("STREAM.INFO." .. name).state.messages)
    end)
  end)
end
