local data_sources = require("spec.flow.data_sources")
local listeners = require("spec.support.listeners")
local recorder = require("spec.support.recorder")
local system = require("spec.support.system")
local uv = require("luv")

local run, fail = listeners.run, listeners.fail

-- Each step adds a line to the file `calls`. The second one fails until the file `open` exists.
local function payer(activation)
  activation.maxDeliveries, activation.redeliveryDelay = activation.maxDeliveries or 2, 5
  return listeners.script(activation, ([[
    local function call(what)
      local file = io.open("calls", "a")
      file:write(%q, " ", what, " ", message.body, "\n")
      file:close()
      return what .. " " .. message.body
    end
    local charge = ctx:step("charge", function() return call("charge") end)
    while message.properties.hang and not io.open("open") do ctx:sleep(5) end
    ctx:step("ship", function()
      assert(io.open("open"), "the warehouse is shut")
      call("ship")
    end)
    ctx.db:exec("INSERT INTO paid VALUES (?)", charge)
  ]]):format(activation.subscriptionName or "payer"), [[migrations = { paid = "CREATE TABLE paid (charge TEXT)" }]])
end

describe("steps #concurrent", function()
  data_sources.each(function(source)
    local host

    local function calls()
      local lines = {}
      for line in (uv.fs_stat(host.dir .. "/calls") and system.read(host.dir .. "/calls") or ""):gmatch("[^\n]+") do
        lines[#lines + 1] = line
      end
      table.sort(lines)
      return lines
    end

    local function await_kept(count)
      host:eventually(function() assert.equal(count, host:status().steps.kept) end)
      assert.equal(count, host:value("SELECT count(*) FROM moonbean_steps"))
    end

    local function await_paid(expected)
      host:eventually(function() assert.same(expected, host.data:column("SELECT charge FROM paid ORDER BY 1")) end)
      await_kept(0)
    end

    it("are not repeated by a redelivery, a restart or a retried dead letter", function()
      host = source.start({ payer = payer({ destinationLookup = "pay" }) })
      host:send("pay", "a")
      listeners.await(host, "DLQ.pay", 1)
      recorder.api(host, "dlq/retry", { all = true })
      host:eventually(function() return host:listener("payer").deadLettered == 2 end)
      host:send("pay", "b", { hang = "yes" })
      await_kept(2)
      assert.matches("\nmoonbean_step_results 2\n", select(2, host:request("GET", "/metrics")))
      host:kill()
      host:write("open", "")
      host:restart()
      recorder.api(host, "dlq/retry", { all = true })
      await_paid({ "charge a", "charge b" })
      assert.same({ "payer charge a", "payer charge b", "payer ship a", "payer ship b" }, calls())
    end)

    it("belong to one subscription, and to one dead letter", function()
      local function subscriber(name)
        return payer({ destinationLookup = "/topic/pay", subscriptionName = name, deadLetterQueue = "dead" })
      end
      host = source.start({ left = subscriber("left"), right = subscriber("right") })
      host:send("/topic/pay", "a")
      listeners.await(host, "dead", 2)
      await_kept(2)
      recorder.api(host, "dlq/drop", { queue = "dead", selector = "deadLetterListener = 'left'" })
      await_kept(1)
      host:write("open", "")
      recorder.api(host, "dlq/retry", { queue = "dead", all = true })
      await_paid({ "charge a" })
      assert.same({ "left charge a", "right charge a", "right ship a" }, calls())
    end)

    it("are not shown to a listener on the dead-letter queue", function()
      host = source.start({
        payer = payer({ destinationLookup = "pay" }),
        undertaker = listeners.script({ destinationLookup = "DLQ.pay" },
          [[ctx:send("buried", ctx:step("charge", function() return "its own" end))]]),
      })
      host:send("pay", "a")
      assert.equal("its own", listeners.await(host, "buried", 1)[1].body)
      await_kept(0)
    end)

    it("go when their message or its dead letter is purged, expires or is deleted", function()
      local slow = listeners.script({ destinationLookup = "slow" }, "ctx:step('a', os.time); ctx:snooze('1h')")
      host = source.start({ payer = payer({ destinationLookup = "pay" }), slow = slow })
      host:send_all({ { "pay", "a" }, { "slow", "a" } })
      listeners.await(host, "DLQ.pay", 1)
      await_kept(2)
      host:restart()
      recorder.api(host, "purge", { destination = "slow" })
      await_kept(1)
      recorder.api(host, "delete", { destinations = { "DLQ.pay" }, purge = true })
      await_kept(0)
      host:send("slow", "b", { ttl = 1000 })
      host:eventually(function() return host:destination("slow").expired == 1 end)
      await_kept(0)
    end)

    it("share their commits among sessions", function()
      host = source.start({ many = listeners.script({ destinationLookup = "many", maxSession = 64 }, [[
        for n = 1, 3 do assert(ctx:step(n, function() return message.body .. n end) == message.body .. n) end
      ]]) })
      local sends = {}
      for n = 1, 1000 do
        sends[n] = { "many", tostring(n) }
      end
      host:send_all(sends)
      host:eventually(function() return host:depth("many") == 0 end, 60)
      await_kept(0)
      local status, commits = host:status(), 0
      for _, count in ipairs(status.commitTime.counts) do
        commits = commits + count
      end
      assert.same({ 3000, 0 }, { status.steps.stored, status.listeners[1].failed })
      assert.is_true(commits < 3000, commits)
    end)

    it("are refused in onMessages", function()
      host = source.start({ sink = [[return { activationConfig = { destinationLookup = "sink", maxDeliveries = 1 },
        onMessages = function(_, ctx) ctx:step("a", os.time) end }]] })
      host:send("sink", "")
      local letter = listeners.await(host, "DLQ.sink", 1)[1]
      assert.matches("ctx:step works only in onMessage", letter.properties.deadLetterReason)
    end)

    describe("in a probe", function()
      setup(function()
        host = source.start({
          once = listeners.probe({ destinationLookup = "once" }, [[migrations = { t = "CREATE TABLE t (n INTEGER)" }]]),
          twice = listeners.probe({ destinationLookup = "twice", maxDeliveries = 2, redeliveryDelay = 1 }),
          bean = listeners.probe({ destinationLookup = "bean", transactionManagement = "BEAN" }),
          brief = listeners.probe({ destinationLookup = "brief", timeout = "200ms" }),
        })
      end)

      it("give back every result with its type", function()
        run(host, "twice", [[
          local text = '{"none":null,"list":[],"map":{},"cents":[1.10],"id":9007199254740993}'
          local function pack(...) return { n = select("#", ...), ... } end
          local got = pack(ctx:step("all", function()
            assert(not message.redelivered)
            return nil, false, "a\0\255", 0.1 + 0.2, -0, 0 / 0, math.huge, json.null,
              json.decode("18446744073709551615"), { [1] = "a", [3] = "c", [true] = { x = {} } },
              json.decode(text, { decimals = "text" }), json.decimal("1.50"), nil
          end))
          assert(select("#", ctx:step("nothing", function() assert(not message.redelivered) end)) == 0)
          assert(got.n == 13 and got[1] == nil and got[2] == false and got[3] == "a\0\255" and got[4] == 0.1 + 0.2)
          assert(1 / got[5] < 0 and got[6] ~= got[6] and got[7] == math.huge and got[8] == json.null)
          assert(rawequal(got[9], json.decode("18446744073709551615")) and got[10][3] == "c" and got[10][true].x)
          local style = { pretty = true }
          assert(json.encode(got[11], style) == json.encode(json.decode(text, { decimals = "text" }), style))
          assert(json.encode({ got[12] }) == "[1.50]")
          assert(message.redelivered)]])
      end)

      it("store nothing for a function that raises, and keep where it did", function()
        assert.equal("second", run(host, "once", [[
          assert(not pcall(ctx.step, ctx, "a", function() error("no") end))
          return ctx:step("a", function() return "second" end)]]))
        local reason, trace = fail(host, "once",
          "local function deep() error('no') end; ctx:step('a', function() deep() end)")
        assert.matches("no$", reason)
        assert.matches("deep", trace)
        assert.equal("again", run(host, "twice", [[return ctx:step("a", function()
          if not io.open("snoozed") then
            io.open("snoozed", "w"):close()
            pcall(ctx.snooze, ctx, 1)
            return "cut short"
          end
          return "again" end)]]))
      end)

      it("may block and read, and follow sends and timers", function()
        assert.equal(1, run(host, "once", [[
          ctx:send("before", "x"); ctx:cancel("k")
          return ctx:step("a", function() ctx:sleep(1); return ctx.db:peek("SELECT 1 AS n")[1].n end)]]))
        run(host, "bean", "ctx.db:exec('DELETE FROM t'); ctx:step('a', os.time)")
      end)

      it("refuse what a redelivery would get wrong, by name", function()
        for code, reason in pairs({
          ["ctx:step('a', os.time); ctx:step('a', os.time)"] = "'a' has run already in this call",
          ["ctx:step('a', function() ctx:step('b', os.time) end)"] = "cannot be nested",
          ["ctx:step('a', function() ctx.db:exec('DELETE FROM t') end)"] = "cannot be used inside ctx:step",
          ["ctx:step('a', function() ctx:once('k') end)"] = "cannot be used inside ctx:step",
          ["ctx:step('a', function() ctx:send('q', '') end)"] = "ctx:send cannot be used inside ctx:step",
          ["ctx:step('a', function() ctx:cancel('k') end)"] = "ctx:cancel cannot be used inside ctx:step",
          ["ctx.db:exec('DELETE FROM t'); ctx:step('a', os.time)"] = "ctx:step would block",
          ["ctx:step(os.time)"] = "ctx:step's name: expected a string",
          ["ctx:step('a', 1)"] = "expected a function",
        }) do
          assert.matches(reason, fail(host, "once", code), 1, true)
        end
        assert.matches("ctx:transaction cannot be used inside", (fail(host, "bean",
          "ctx:step('a', function() ctx:transaction(os.time) end)")))
      end)

      it("dead-letter at once a message whose result cannot be stored", function()
        local failed = host:listener("twice").failed
        for result, reason in pairs({
          ["{ print }"] = "it holds a function",
          ["(function(t) t.t = t; return t end)({})"] = "it holds itself",
          ["('x'):rep(2^25)"] = "it is larger than the limit",
        }) do
          local code = ("pcall(ctx.step, ctx, 'a', function() return %s end)"):format(result)
          assert.matches("the result of 'a' cannot be stored: " .. reason, (fail(host, "twice", code)))
        end
        assert.equal(failed, host:listener("twice").failed)
      end)

      it("can be abandoned while their function is stuck #resources", function()
        assert.matches("its thread was left behind",
          (fail(host, "brief", "ctx:step('a', function() os.execute('sleep 1') end)")))
        assert.equal(1, run(host, "once", "return 1"))
      end)

      it("ctx:forget undoes ctx:once, with its transaction and for its own listener", function()
        assert.same({ true, false, true }, run(host, "once", [[
          local first, second = ctx:once(7), ctx:once("7")
          ctx:forget("7"); ctx:forget("never claimed")
          return { first, second, ctx:once(7) }]]))
        fail(host, "once", "ctx:forget(7); error('no')")
        run(host, "bean", "ctx:transaction(function() ctx:once(7) end); ctx:forget(7)")
        assert.is_true(run(host, "bean", "return ctx:transaction(function() return ctx:once(7) end)"))
        assert.is_false(run(host, "once", "return ctx:once(7)"))
        run(host, "once", "ctx:forget(7)")
        assert.is_true(run(host, "once", "return ctx:once(7)"))
        assert.matches("ctx:forget's key", (fail(host, "once", "ctx:forget()")))
      end)
    end)
  end)
end)
