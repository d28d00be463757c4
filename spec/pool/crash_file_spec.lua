local Host = require("spec.support.host")
local listeners = require("spec.support.listeners")
local system = require("spec.support.system")

local RAISE = "local ffi = require('ffi'); ffi.cdef('int raise(int);'); ffi.C.raise(%d)"
local SEGFAULT = "require('ffi').cast('int *', 8)[0] = 1"

local function start(activation)
  activation.destinationLookup, activation.redeliveryDelay = "work", 1
  return Host.start({ listeners = { work = listeners.script(activation, [[
    assert(load("local message, ctx = ...; " .. message.body))(message, ctx)
    ctx.db:exec("INSERT INTO done VALUES (?, ?)", message.id, message.deliveryCount)
  ]], "migrations = { done = 'CREATE TABLE done (id, attempt)' }") } })
end

-- They are confirmed before any is handled, so that no restart cuts the producer off.
local function send_among_neighbours(host, code)
  local messages = {}
  for index = 1, 21 do
    messages[index] = { "work", index == 11 and code or "" }
  end
  host:write_listener("work", nil)
  host:reload()
  host:send_all(messages)
  host:write_listener("work", host.options.listeners.work)
  host:signal("HUP")
end

local function assert_neighbours_unharmed(host)
  host:eventually(function() return host:depth("work") == 0 end)
  assert.same({ { rows = 20, ids = 20, attempt = 1 } },
    host:query("SELECT count(*) AS rows, count(DISTINCT id) AS ids, max(attempt) AS attempt FROM done"))
end

local function restarts(host)
  return select(2, host:log():gsub("brought down by listener", ""))
end

local function dead_reason(host)
  return listeners.await(host, "DLQ.work", 1)[1].properties.deadLetterReason
end

describe("the crash file", function()
  for signal, code in pairs({
    SIGSEGV = SEGFAULT, SIGABRT = RAISE:format(6), SIGFPE = RAISE:format(8), SIGILL = RAISE:format(4),
    SIGBUS = "ctx.db:exec('INSERT INTO done VALUES (0, 0)'); " .. RAISE:format(7),
  }) do
    it("charges an attempt for each " .. signal, function()
      local host = start({ maxDeliveries = 3 })
      send_among_neighbours(host, code)
      assert.equal("onMessage crashed the host with " .. signal, dead_reason(host))
      assert_neighbours_unharmed(host)
      assert.equal(3, restarts(host))
    end)
  end

  it("recognises a killer that was never confirmed, when its producer sends it again", function()
    local host = start({ maxDeliveries = 1 })
    host:eventually(function() host:send("work", SEGFAULT, { ["dedup-id"] = "killer" }) end)
    assert.matches("SIGSEGV", dead_reason(host))
    assert.is_true(restarts(host) <= 2)
  end)

  it("charges a message that the host dies under twice", function()
    local host = start({ maxDeliveries = 1 })
    send_among_neighbours(host, RAISE:format(9))
    assert.equal(137, host.process:wait())
    assert.equal(137, host:launch().process:wait())
    host:restart()
    assert.matches("the host died twice", dead_reason(host))
    assert_neighbours_unharmed(host)
  end)

  it("charges nothing for one unexplained death, and tries the suspects one at a time", function()
    local host = start({ maxDeliveries = 1 })
    local code = [[
      if not io.open("killed") then ctx:sleep("20s") end
      assert(not io.open("running"))
      io.open("running", "w"):close()
      ctx:sleep(30)
      os.remove("running")]]
    host:send_all({ { "work", code }, { "work", code }, { "work", code } })
    host:eventually(function() return host:listener("work").instances == 3 end)
    system.sleep(0.1)
    host:kill()
    host:write("killed", "")
    host:restart()
    host:eventually(function() return host:depth("work") == 0 end)
    assert.same({ 1, 1, 1 }, host:column("SELECT attempt FROM done"))
  end)

  it("starts on a damaged record of messages in flight", function()
    local host = start({})
    host:stop()
    math.randomseed(3)
    local noise = { "1RBM\200\0\0\0" }
    for index = 2, 20000 do
      noise[index] = string.char(math.random(0, 9), 0, 0, 0)
    end
    host:write("moonbean.db-flight", table.concat(noise))
    host:restart():send("work", "")
    host:eventually(function() return host:value("SELECT count(*) FROM done") == 1 end)
  end)

  for _, case in ipairs({
    { "crashes as it loads", SEGFAULT .. "\n" .. listeners.script({ destinationLookup = "bad" }, ""),
      "loading the script crashed the host with SIGSEGV" },
    { "crashes in onStart", listeners.script({ destinationLookup = "bad" }, "",
      "onStart = function() " .. SEGFAULT .. " end"), "onStart crashed the host with SIGSEGV" },
  }) do
    it("leaves out a script that " .. case[1] .. ", until it changes", function()
      local host = Host.new({ listeners = { bad = case[2], good = listeners.probe({ destinationLookup = "good" }) } })
      host:launch():await_start()
      assert.equal(1, listeners.run(host, "good", "return 1"))
      assert.matches(case[3], host:listener("bad").loadError)
      host:reload()
      assert.equal(1, restarts(host))
      host:write_listener("bad", listeners.probe({ destinationLookup = "bad" }))
      host:reload()
      assert.equal(2, listeners.run(host, "bad", "return 2"))
    end)
  end

  it("lets `moonbean check` report a script that crashes", function()
    local result = Host.new({ listeners = { bad = SEGFAULT } }):command({ "check" })
    assert.equal(70, result.status)
    assert.matches("bad.lua: loading the script crashed", result.stderr)
  end)
end)
