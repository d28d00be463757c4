-- Limits on messages that an outside system has lent.
local Host = require("spec.support.host")
local Kafka = require("spec.brokers.kafka")
local Nats = require("spec.brokers.nats")
local Postgres = require("spec.brokers.postgres")
local caller = require("spec.support.caller")
local common = require("spec.brokers.common")
local stand_ins = require("spec.brokers.stand_ins")
local system = require("spec.support.system")

local await_count, await_holds, switch = common.await_count, caller.await_holds, caller.switch

local function tenant(key)
  return function() return { tenant = key } end
end

for _, source in ipairs({
  { name = "nats", new = Nats.new, keys = true, paced = true },
  { name = "postgres", new = Postgres.new, keys = true, paced = true },
  { name = "stomp", new = stand_ins.stomp, keys = true },
  { name = "files", new = stand_ins.files, paced = true },
  { name = "kafka", new = Kafka.new },
}) do
  describe("limits on #" .. source.name .. (source.name == "kafka" and "" or " #concurrent"), function()
    local broker, name

    setup(function()
      broker = source.new()
      broker:start()
      if source.paced and source.keys then broker.connection.lease = "1s" end
    end)

    before_each(function()
      name = common.name()
      broker:create(name)
    end)

    local function publish(messages)
      broker:publish(name, messages)
    end

    local function start(activation, switches)
      activation.destinationLookup, activation.connectionFactoryLookup = name, "outside"
      return Host.start({
        listeners = { caller = caller.source(activation) },
        files = switches,
        config = { connections = { outside = broker.connection } },
      })
    end

    local function link(host)
      return common.link(host, "inbound")
    end

    local function assert_first_attempts(host, count)
      await_count(host, count)
      assert.equal(count, host:value("SELECT count(DISTINCT body) FROM seen WHERE attempt = 1"))
    end

    it("keeps to the rate, and receives each message once however long it waits", function()
      publish(common.numbers(1, 8))
      local began, host = system.now(), start({ rateLimit = "2/s" })
      assert_first_attempts(host, 8)
      assert.is_true(system.now() - began >= 3.5)
      assert.same({ 8, 0 }, { link(host).received, link(host).failures })
    end)

    it("sits out an outage with no dead letter, and then goes on", function()
      publish(common.numbers(1, 100))
      local host = start({ circuitBreaker = { failures = 3, pause = "100ms" }, maxDeliveries = 5 }, { down = "" })
      host:eventually(function() return #caller.calls(host) >= 25 end)
      switch(host, "down")
      await_count(host, 100)
      assert.same({ 0, 0 }, { host:listener("caller").deadLettered, link(host).failures })
    end)

    it("backs off at no cost in attempts", function()
      publish(common.numbers(1, 100))
      local host = start({}, { ["wait."] = "3600" })
      await_holds(host, "backOff")
      host:eventually(function() return host:listener("caller").busy == 0 end)
      switch(host, "wait.")
      host:json({ "retry-now", name })
      assert_first_attempts(host, 100)
    end)

    if source.keys then
      it("fetches past a held key, and keeps its messages in order without receiving them again", function()
        publish(common.numbers(1, 200, tenant("a")))
        publish(common.numbers(201, 210, tenant("b")))
        local host = start({ limitKey = "tenant", maxSession = 1 }, { ["wait.a"] = "3" })
        await_count(host, 10)
        switch(host, "wait.a")
        assert_first_attempts(host, 210)
        local order = host:column("SELECT body + 0 FROM seen WHERE body + 0 <= 200 ORDER BY rowid")
        for index, number in ipairs(order) do
          assert.equal(index, number)
        end
        assert.same({ 210, 0 }, { link(host).received, link(host).failures })
      end)
    end

    if source.paced then
      for hold, case in pairs({
        backOff = { {}, { ["wait."] = "3600" } },
        circuitBreaker = { { circuitBreaker = { failures = 2, pause = "1h" } }, { down = "" } },
      }) do
        it("leaves everything to another host while " .. hold .. " holds it", function()
          publish(common.numbers(1, 100))
          local held = start(unpack(case))
          await_holds(held, hold)
          await_count(start({}), 100)
          assert.same({ 0, 0 }, { link(held).inFlight, link(held).failures })
          assert.is_true(link(held).received <= 20)
        end)
      end

      it("fetches little more than its rate can use", function()
        publish(common.numbers(1, 100))
        local slow = start({ rateLimit = "1/h", maxSession = 64 })
        await_holds(slow, "rateLimit")
        local other = start({})
        other:eventually(function() return other:value("SELECT count(*) FROM seen") >= 96 end)
      end)
    end

    if source.paced and source.keys then
      it("in time hands a held key's backlog to another host", function()
        publish(common.numbers(1, 600, tenant("a")))
        local held = start({ limitKey = "tenant" }, { ["wait.a"] = "3600" })
        held:eventually(function() return link(held).inFlight == 600 end)
        local other = start({})
        other:eventually(function() return other:value("SELECT count(*) FROM seen") > 300 end, 60)
      end)
    end
  end)
end
