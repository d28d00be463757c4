local Host = require("spec.support.host")
local listeners = require("spec.support.listeners")
local system = require("spec.support.system")

describe("the pool", function()
  it("gives its threads back, and then uses no CPU #resources", function()
    local host = Host.start({ listeners = {
      wide = listeners.script({ destinationLookup = "wide", maxSession = 64 }, "ctx:sleep(200)"),
    } })
    local threads, messages = host.process:figure("Threads"), {}
    for index = 1, 128 do
      messages[index] = { "wide" }
    end
    host:send_all(messages)
    host:eventually(function() return host.process:figure("Threads") > 60 end)
    host:eventually(function() return host.process:figure("Threads") <= threads + 1 end)
    local used = host.process:cpu_seconds()
    system.sleep(2)
    assert.is_true(host.process:cpu_seconds() - used < 0.035)
  end)

  it("keeps 200 listeners that have all been busy in under 100 MB #resources", function()
    local scripts, messages = {}, {}
    for index = 1, 200 do
      scripts["l" .. index] = listeners.script({ destinationLookup = "q" .. index }, "message:json()")
      for _ = 1, 500 do
        table.insert(messages, { "q" .. index, '{"id":' .. #messages .. ',"lines":[{"a":1},{"b":2}]}' })
      end
    end
    local host = Host.start({ listeners = scripts })
    host:send_all(messages)
    host:eventually(function() return host:depth("q200") == 0 end)
    assert.is_true(host.process:figure("VmRSS") < 100 * 1000)
  end)

  it("stays flat over 1,000 reloads #resources", function()
    local host = Host.start()
    local function reload(times)
      for index = 1, times do
        host:write_listener("work", listeners.script({ destinationLookup = "work" }, [[
          ctx.db:peek("SELECT 1"); ctx:sleep(1); ctx.db:value("SELECT 1") -- ]] .. index,
          "onStart = function(ctx) ctx.db:peek('SELECT 1') end"))
        host:send_all({ { "work" }, { "work" }, { "work" }, { "work" } })
        assert.equal(200, (host:request("POST", "/api/reload")))
      end
      return host.process:figure("VmRSS"), host.process:figure("Threads"), host.process:descriptors()
    end
    local memory, threads, descriptors = reload(200)
    local memory_after, threads_after, descriptors_after = reload(1000)
    assert.is_true(memory_after < memory + 8000, memory .. " KiB grew to " .. memory_after)
    assert.is_true(threads_after <= threads + 4 and descriptors_after <= descriptors + 8)
  end)

  it("bounds the loading of a script", function()
    local host = Host.new({ listeners = {
      endless = "while true do pcall(function() while true do end end) end",
      stuck = "local _ = ('a'):rep(60):find(('a*'):rep(30) .. 'b')",
      good = listeners.probe({ destinationLookup = "good" }),
    } }):launch()
    host:await_log("moonbean is not ready", 60)
    assert.matches("loading the script ran past its timeout of 5000 ms$", host:listener("endless").loadError)
    assert.matches("loading the script ran past its timeout of 5000 ms$", host:listener("stuck").loadError)
    assert.equal(1, listeners.run(host, "good", "return 1"))
  end)

  it("stops while another program holds the write lock that a handler waits for", function()
    local host = Host.start({ listeners = { p = listeners.probe({ destinationLookup = "p" }) } })
    host:send("p", "ctx:sleep(500); print('asking'); return ctx.db:value('SELECT 1')")
    local holder = system.spawn({ "sqlite3", "-cmd", ".timeout 5000", host.db },
      { stdin = "BEGIN IMMEDIATE;\n.system sleep 60\n" })
    host:await_log("asking")
    host:stop(30)
    holder:kill()
    listeners.await(host:restart(), "results", 1)
  end)
end)
