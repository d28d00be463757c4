local Host = require("spec.support.host")
local listeners = require("spec.support.listeners")
local runaways = require("spec.support.runaways")
local stomp = require("spec.support.stomp")
local system = require("spec.support.system")

local INSERT = "ctx.db:exec('INSERT INTO done VALUES (1)'); "

local function start(activation, members)
  local config = { destinationLookup = "work", timeout = 100, redeliveryDelay = 1, maxDeliveries = 2 }
  for key, value in pairs(activation or {}) do config[key] = value end
  local host = Host.start({ listeners = {
    work = listeners.script(config, [[assert(load("local message, ctx = ...; " .. message.body))(message, ctx)]],
      members or "migrations = { done = 'CREATE TABLE done (id)' }"),
    other = listeners.probe({ destinationLookup = "other" }),
  } })
  host:write("stuck", "")
  return host, stomp.connect(host):subscribe("/queue/news")
end

local function dead_reason(host)
  return listeners.await(host, "DLQ.work", 1)[1].properties.deadLetterReason
end

local function await_abandoned(host, count)
  host:eventually(function() return host:listener("work").abandoned == count end)
end

local function assert_undisturbed(host, consumer)
  host:send("work", "ctx:send('news', 'still here')")
  assert.same({ "still here" }, consumer:bodies(1))
  assert.not_matches("brought down", host:log())
end

describe("a runaway call", function()
  for kind, code in pairs(runaways.stoppable) do
    it("is stopped in " .. kind .. ", and pays an attempt", function()
      local host, consumer = start()
      host:send("work", code)
      assert.matches("ran past its timeout of 100 ms", dead_reason(host))
      assert.equal(1, host:listener("work").failed)
      await_abandoned(host, 0)
      assert_undisturbed(host, consumer)
      host:stop()
    end)
  end

  it("is left behind in foreign code, loses the writer and its ctx, and is freed when it returns", function()
    local host, consumer = start({ maxDeliveries = 1 })
    host:send("work", INSERT .. [[ctx:send("news", "undone"); pcall(ctx.db.exec, ctx.db, "nonsense")
      kept = newproxy(true)
      getmetatable(kept).__gc = function() io.open("freed", "w"):close() end
      ]] .. runaways.blocked .. INSERT)
    assert.matches("could not be stopped", dead_reason(host))
    await_abandoned(host, 1)
    assert.equal(0, listeners.run(host, "other", "return ctx.db:value('SELECT count(*) FROM done')"))
    host:send("other", "os.remove('stuck')")
    await_abandoned(host, 0)
    assert.is_true(listeners.run(host, "other", "return io.open('freed') ~= nil"))
    assert.equal(0, host:value("SELECT count(*) FROM done"))
    assert_undisturbed(host, consumer)
    host:stop()
  end)

  for _, kind in ipairs({ "spinning", "spinning_in_libc" }) do
    it("stops costing processor time: " .. kind .. " #resources", function()
      local host, consumer = start({ maxDeliveries = 1 })
      host:send("work", runaways[kind])
      assert.matches("could not be stopped", dead_reason(host))
      host:eventually(function()
        local before = host.process:cpu_seconds()
        system.sleep(0.5)
        return host.process:cpu_seconds() - before < 0.025
      end, 30)
      assert_undisturbed(host, consumer)
      host:stop()
    end)
  end

  it("is reached by signals on a worker that the network thread has started", function()
    local host = start({ timeout = "20s", maxSession = 8 })
    local code = [[ctx:sleep(0); print("mask", io.open("/proc/thread-self/status"):read("*a"):match("SigBlk:%s*(%x+)"))
      while io.open("stuck") do ctx:sleep(50) end]]
    for count = 1, 8 do
      host:send("work", code)
      host:eventually(function() return select(2, host:log():gsub("mask", "")) == count end)
    end
    local SIGURG_AND_SIGSEGV = 0x400400
    for low in host:log():gmatch("mask.-%x%x%x%x%x%x%x%x(%x%x%x%x%x%x%x%x)") do
      assert.equal(0, require("bit").band(tonumber(low, 16), SIGURG_AND_SIGSEGV))
    end
  end)

  it("holds a listener that has left many threads behind, until it is restarted", function()
    local host, consumer = start({ maxDeliveries = 1 })
    for _ = 1, 8 do host:send("work", runaways.blocked) end
    host:eventually(function() return host:listener("work").state == "held" end)
    host:send("work", "ctx:send('news', 'waited')")
    assert.matches("work is held.*moonbean restart work", host:command({ "status" }).stdout)
    assert.equal(1, host:depth("work"))
    assert.same({ listener = "work" }, host:json({ "restart", "work" }))
    assert.same({ "waited" }, consumer:bodies(1))
    assert.equal("running", host:listener("work").state)
  end)

  it("fails a deployment that is stuck in onStart, and keeps the old version", function()
    local host, consumer = start()
    host:write_listener("work", listeners.script({ destinationLookup = "work", timeout = 50 }, "",
      "onStart = function(ctx) " .. INSERT .. runaways.blocked .. " end"))
    host:reload()
    assert.matches("onStart ran past .* could not be stopped", host:listener("work").loadError)
    assert.equal(0, host:value("SELECT count(*) FROM done"))
    assert_undisturbed(host, consumer)
  end)

  it("does not keep the host from stopping #resources", function()
    local host = start({ timeout = 400 }, "onStop = function() " .. runaways.blocked .. " end")
    host:send("work", "ctx:sleep(0); print('stuck'); " .. runaways.blocked)
    host:await_log("stuck")
    host:stop()
  end)
end)

describe("moonbean restart", function()
  it("lets running calls finish, and makes fresh instances of the deployed script", function()
    local host, consumer = start({ timeout = "20s", maxSession = 1 })
    host:write_listener("work", "error('not deployed')")
    host:send("work", "seen = true; ctx:sleep(0); print('begun'); ctx:sleep(300); ctx:send('news', 'finished')")
    host:await_log("begun")
    assert.equal("restarted work\n", host:command({ "restart", "work" }).stdout)
    host:send("work", "ctx:send('news', tostring(seen))")
    assert.same({ "finished", "nil" }, consumer:bodies(2))
  end)

  it("keeps a pause, and names a listener that is not there", function()
    local host = start()
    host:json({ "pause", "work" })
    host:json({ "restart", "work" })
    assert.equal("paused", host:listener("work").state)
    assert.matches("no listener named wrok", host:command({ "restart", "wrok" }).stderr)
  end)
end)
