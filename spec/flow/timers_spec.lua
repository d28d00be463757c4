local Host = require("spec.support.host")
local data_sources = require("spec.flow.data_sources")
local listeners = require("spec.support.listeners")
local recorder = require("spec.support.recorder")
local stomp = require("spec.support.stomp")
local uv = require("luv")

local run, fail = listeners.run, listeners.fail

-- It waits at its gate, if it is given one: until that file exists.
local function ringer(destination, name)
  return listeners.script({ destinationLookup = destination, redeliveryDelay = 20, redeliveryMultiplier = 1,
    maxDeliveries = 10000 }, ([[
    local gate = message.properties.gate
    if gate then io.open(gate .. ".reached", "w"):close() end
    while gate and not io.open(gate) do
      if message.properties.fail then error("the gate is shut") end
      ctx:sleep(5)
    end
    if message.body ~= "quiet" then ctx.db:exec("INSERT INTO rung VALUES ('%s', ?)", message.body) end
    ctx:send("echoes", message.body)
    if message.body == "tick" then ctx:schedule("tick", "1h", message.destination, "tock") end
  ]]):format(name), [[migrations = { rung = "CREATE TABLE rung (listener TEXT, body TEXT)" }]])
end

local function scripts()
  return {
    set = listeners.probe({ destinationLookup = "set" }),
    other = listeners.probe({ destinationLookup = "other" }),
    none = listeners.probe({ destinationLookup = "none", transactionAttribute = "NOT_SUPPORTED" }),
    bean = listeners.probe({ destinationLookup = "bean", transactionManagement = "BEAN" }),
    bell = ringer("bell", "bell"),
    left = ringer("/topic/bells", "left"),
    right = ringer("/topic/bells", "right"),
  }
end

describe("keyed timers #concurrent", function()
  data_sources.each(function(source)
    local host

    local function rung(listener)
      return host.data:column(("SELECT body FROM rung WHERE listener = '%s' ORDER BY 1"):format(listener or "bell"))
    end

    -- Whatever was due before this has been handled once it has rung.
    local function assert_rung(expected)
      run(host, "set", "ctx:schedule('last', 60, 'bell', '~last')")
      host:eventually(function() return host.data:value("SELECT count(*) FROM rung WHERE body = '~last'") == 1 end)
      host:eventually(function() return host:depth("bell") == 0 end)
      host.data:query("DELETE FROM rung WHERE body = '~last'")
      assert.same(expected, rung())
    end

    local function await_waiting(count)
      host:eventually(function() assert.equal(count, host:status().timers.waiting) end)
    end

    local function await_depth(name, depth)
      host:eventually(function() assert.equal(depth, host:depth(name)) end)
    end

    local function await_file(name)
      host:eventually(function() return uv.fs_stat(host.dir .. "/" .. name) ~= nil end)
    end

    describe("in one host", function()
      setup(function() host = source.start(scripts()) end)

      before_each(function()
        host.data:query("DELETE FROM rung")
        for _, queue in ipairs({ "echoes", "idle" }) do
          host:request("POST", "/api/purge?destination=" .. queue)
        end
      end)

      it("send their message when they are due, as if it were sent then", function()
        local set_at = run(host, "set", [[
          ctx:schedule("k", "200ms", "idle", { id = 7 }, { priority = 8, groupId = "g", timeToLive = "1h",
            properties = { n = 1, on = true } })
          return message.timestamp]])
        local message = listeners.await(host, "idle", 1)[1]
        assert.same({ '{"id":7}', "application/json", 8, "g", { n = 1, on = true } },
          { message.body, message.contentType, message.priority, message.groupId, message.properties })
        assert.is_true(message.timestamp >= set_at + 198)
        assert.equal(message.timestamp + 3600000, message.expiration)
      end)

      it("fire in the order of their times, and then of their setting", function()
        run(host, "set", [[
          ctx:schedule("c", 150, "idle", "c")
          for n = 1, 100 do ctx:schedule(n, 20, "idle", tostring(n)) end]])
        local messages = listeners.await(host, "idle", 101)
        for n, message in ipairs(messages) do
          assert.equal(n <= 100 and tostring(n) or "c", message.body)
        end
      end)

      it("are replaced and cancelled by key, by any listener", function()
        run(host, "set", [[
          for _, key in ipairs({ "sooner", "cancelled", 42, "a\0b", "a\0c" }) do
            ctx:schedule(key, "1h", "bell", "old")
          end
          ctx:schedule("twice", 0, "bell", "first"); ctx:schedule("twice", 0, "bell", "second")
          ctx:schedule("later", 0, "bell", "early"); ctx:schedule("later", "1h", "bell", "late")
          ctx:schedule("undone", 0, "bell", "undone"); ctx:cancel("undone")
          ctx:cancel("again"); ctx:schedule("again", 0, "bell", "again")]])
        await_waiting(6)
        run(host, "other", [[
          ctx:schedule("sooner", 1, "bell", "new")
          ctx:cancel("cancelled"); ctx:cancel("42"); ctx:cancel("a\0b"); ctx:cancel("never set")]])
        assert_rung({ "again", "new", "second" })
        await_waiting(2)
        run(host, "other", [[ctx:cancel("later"); ctx:cancel("a\0c")]])
        await_waiting(0)
      end)

      it("change with the transaction, or not at all", function()
        run(host, "set", "ctx:schedule('kept', '1h', 'bell', 'kept')")
        fail(host, "set", "ctx:schedule('lost', 0, 'bell', 'lost'); ctx:cancel('kept'); error('no')")
        fail(host, "none", "ctx:schedule('at once', 0, 'bell', 'at once'); error('no')")
        run(host, "bean", [[
          pcall(ctx.transaction, ctx, function() ctx:schedule("lost", 0, "bell", "lost"); error("no") end)
          ctx:transaction(function() ctx:schedule("bean", 0, "bell", "bean") end)]])
        assert_rung({ "at once", "bean" })
        await_waiting(1)
        run(host, "set", "ctx:cancel('kept'); ctx:sleep(1)")
        await_waiting(0)
      end)

      it("are withdrawn from behind a backlog after they have fallen due", function()
        recorder.api(host, "pause", { listener = "bell" })
        run(host, "set", [[
          ctx:send("bell", "backlog")
          for _, key in ipairs({ "cancelled", "replaced", "left" }) do ctx:schedule(key, 0, "bell", key) end]])
        await_depth("bell", 4)
        fail(host, "other", "ctx:cancel('left'); error('no')")
        run(host, "other", "ctx:cancel('cancelled'); ctx:schedule('replaced', 0, 'bell', 'replacement')")
        recorder.api(host, "resume", { listener = "bell" })
        assert_rung({ "backlog", "left", "replacement" })
      end)

      if source.postgres then
        it("are withdrawn from a queue in PostgreSQL that nobody reads", function()
          local function bodies()
            return host.data:column("SELECT body FROM moonbean.messages WHERE queue = '/queue/idle' ORDER BY 1")
          end
          run(host, "set",
            "for _, k in ipairs({ 'a', 'b' }) do ctx:schedule(k, 0, 'idle', k, { connection = 'shop' }) end")
          host:eventually(function() return #bodies() == 2 end)
          run(host, "other", "ctx:cancel('a')")
          assert.same({ "b" }, bodies())
        end)
      else
        it("are withdrawn from a queue that a remote consumer reads", function()
          run(host, "set", "ctx:schedule('a', 0, 'idle', 'a'); ctx:schedule('b', 0, 'idle', 'b')")
          await_depth("idle", 2)
          run(host, "other", "ctx:cancel('a')")
          await_depth("idle", 1)
          local client = stomp.connect(host)
          client:subscribe("idle")
          assert.equal("b", client:message().body)
          client:disconnect()
        end)
      end

      for case, body in pairs({ ["that writes"] = "held", ["that only sends"] = "quiet" }) do
        it("undo a running handler " .. case .. ", if they are cancelled first", function()
          run(host, "set", ("ctx:schedule('k', 0, 'bell', '%s', { properties = { gate = '%s' } })"):format(body, body))
          await_file(body .. ".reached")
          run(host, "other", "ctx:cancel('k')")
          host:write(body, "")
          assert_rung({})
          assert.equal("~last", listeners.await(host, "echoes", 1)[1].body)
        end)
      end

      it("can be cancelled while their message is being retried", function()
        run(host, "set", "ctx:schedule('k', 0, 'bell', 'x', { properties = { gate = 'shut', fail = true } })")
        await_file("shut.reached")
        run(host, "other", "ctx:cancel('k')")
        assert_rung({})
      end)

      it("reach all of a topic's subscriptions, or none", function()
        recorder.api(host, "pause", { listener = "right" })
        run(host, "set", "ctx:schedule('tick', 0, '/topic/bells', 'tick')")
        host:eventually(function() return #rung("left") == 1 end) -- which has set the same key again
        recorder.api(host, "pause", { listener = "left" })
        run(host, "set", "ctx:schedule('k', 0, '/topic/bells', 'withdrawn')")
        await_depth("/subscription/right", 2)
        run(host, "other", "ctx:cancel('k')")
        for _, name in ipairs({ "left", "right" }) do
          recorder.api(host, "resume", { listener = name })
          await_depth("/subscription/" .. name, 0)
          assert.same({ "tick" }, rung(name))
        end
        run(host, "other", "ctx:cancel('tick')")
      end)

      it("keep to a dedupId", function()
        run(host, "set", [[
          ctx:schedule("a", 0, "bell", "same", { dedupId = "d" })
          ctx:schedule("b", 5, "bell", "same", { dedupId = "d" })]])
        assert_rung({ "same" })
      end)

      it("refuse what makes no sense, by name", function()
        for code, reason in pairs({
          ["ctx:schedule(nil, 1, 'bell')"] = "ctx:schedule's key: expected a string, got nil",
          ["ctx:schedule('', 1, 'bell')"] = "ctx:schedule's key: expected from 1 to 1024 bytes",
          ["ctx:cancel(('k'):rep(1025))"] = "ctx:cancel's key: expected from 1 to 1024 bytes",
          ["ctx:cancel()"] = "ctx:cancel's key: expected a string",
          ["ctx:schedule('k', -1, 'bell')"] = "ctx:schedule's delay: a duration cannot be negative",
          ["ctx:schedule('k', 'bell', 'body')"] = "ctx:schedule's delay",
          ["ctx:schedule('k', 1)"] = "ctx:schedule's destination",
          ["ctx:schedule('k', 1, '/topic/#')"] = "ctx:schedule: ",
          ["ctx:schedule('k', 1, 'bell', 'x', { deliveryDelay = 5 })"] = "takes no deliveryDelay",
          ["ctx:schedule('k', 1, 'bell', 'x', { colour = 5 })"] = "unknown option 'colour'",
          ["for n = 1, 1000 do ctx:schedule(n, 1, 'bell', ('x'):rep(2^19)) end"] = "timers are larger than the limit",
        }) do
          assert.matches(reason, fail(host, "set", code), 1, true)
        end
        run(host, "set", "ctx:schedule('never', math.huge, 'bell', 'never')")
        assert_rung({})
        run(host, "set", "ctx:cancel('never')")
      end)
    end)

    it("last through a reload and a kill, and so does a withdrawal", function()
      host = source.start(scripts())
      recorder.api(host, "pause", { listener = "bell" })
      run(host, "set", [[
        for _, key in ipairs({ "before", "after", "left" }) do ctx:schedule(key, 0, "bell", key) end
        ctx:schedule("soon", "700ms", "bell", "soon"); ctx:schedule("distant", "1h", "bell", "distant")]])
      host:eventually(function() return host:depth("bell") >= 3 end)
      run(host, "other", "ctx:cancel('before')")
      host:write_listener("set", listeners.probe({ destinationLookup = "set", maxSession = 2 }))
      host:reload()
      host:kill()
      host:restart()
      run(host, "other", "ctx:cancel('after')")
      recorder.api(host, "resume", { listener = "bell" })
      await_waiting(1)
      assert_rung({ "left", "soon" })
      assert.matches("\nmoonbean_timers 1\n", select(2, host:request("GET", "/metrics")))
      assert.matches("1 timer waiting", host:command({ "status" }).stdout)
    end)

    it("go to an outside broker, and leave no row", function()
      local far = Host.start()
      host = source.start({ set = listeners.probe({ destinationLookup = "set" }) },
        { config = { connections = { far = { adapter = "stomp", url = far.stomp_url } } } })
      run(host, "set", [[
        for _, body in ipairs({ "old", "new" }) do
          ctx:schedule("k", 5, "/queue/bell", body, { connection = "far" })
        end]])
      assert.equal("new", listeners.await(far, "bell", 1)[1].body)
      local count = "SELECT count(*) FROM " .. (source.postgres and "moonbean.timers" or "moonbean_timers")
      host:eventually(function() return host.data:value(count) == 0 end)
    end)

    it("are withdrawn by the reading just ahead of them in a backlog", function()
      host = source.start({ device = listeners.script({ destinationLookup = "device", deliveryActive = false,
        maxSession = 1 }, [[
        if message.type == "alarm" then return ctx:send("alarms", message.body) end
        ctx:schedule(message.body, "1h", "device", message.body, { type = "alarm" })]]),
        set = listeners.probe({ destinationLookup = "set" }) })
      for first = 1, 200, 20 do
        run(host, "set", ([[for n = %d, %d do
          if n %% 50 ~= 0 then ctx:send("device", tostring(n)) end
          ctx:schedule(n, 0, "device", tostring(n), { type = "alarm" })
        end]]):format(first, first + 19))
      end
      await_depth("device", 396)
      recorder.api(host, "resume", { listener = "device" })
      await_depth("device", 0)
      await_waiting(196)
      for _, alarm in ipairs(listeners.await(host, "alarms", 4)) do
        assert.equal(0, alarm.body % 50)
      end
    end)

    it("can be set by onStart", function()
      host = source.start({ starter = listeners.script({ destinationLookup = "unused" }, "",
        "onStart = function(ctx) ctx:schedule('start', 1, 'idle', 'started') end") })
      assert.equal("started", listeners.await(host, "idle", 1)[1].body)
    end)

    if source.postgres then return end

    it("leave no row behind, whatever becomes of their messages", function()
      host = source.start(scripts())
      run(host, "set", [[
        for _, to in ipairs({ "bell", "purged", "deleted", "/topic/bells", "/topic/nobody", "set" }) do
          ctx:schedule(to, 0, to, "not Lua")
        end
        ctx:schedule("expires", 0, "expires", "", { timeToLive = 1 })]])
      await_depth("deleted", 1)
      recorder.api(host, "purge", { destination = "purged" })
      recorder.api(host, "delete", { destinations = { "deleted" }, purge = true })
      host:eventually(function() return host:value("SELECT count(*) FROM moonbean_timers") == 0 end)
      assert.same({ waiting = 0, fired = 7, withdrawn = 0 }, host:status().timers)
    end)

    it("set aside one that is damaged on disk", function()
      host = source.start(scripts())
      run(host, "set", "ctx:schedule('k', '1h', 'bell', 'amount=1000')")
      host:stop()
      host:query("UPDATE moonbean_timers SET id = 1")
      host:restart()
      local letter = listeners.await(host, "DLQ.moonbean_damaged", 1)[1]
      assert.matches("while it was a timer", letter.properties.deadLetterReason)
      assert_rung({})
    end)
  end)
end)
