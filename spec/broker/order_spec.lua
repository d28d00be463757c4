local Host = require("spec.support.host")
local recorder = require("spec.support.recorder")

local await, await_status = recorder.await, recorder.await_status

local function start(activation)
  return Host.start({ listeners = recorder.listeners({ a = activation }) })
end

-- Bodies are numbers that rise within each group.
local function out_of_order(host)
  return host:value([[SELECT count(*) FROM (SELECT body + 0 AS this,
    lag(body + 0) OVER (PARTITION BY grp ORDER BY n) AS before FROM seen) WHERE this <= before]])
end

describe("order #concurrent", function()
  it("with maxSession = 1 holds everything behind a retry, through a reload and a kill", function()
    local activation = { destinationLookup = "q", maxSession = 1 }
    local host = start(activation)
    host:send_all({ { "q", "1" }, { "q", "2", { gate = "g" } }, { "q", "3", { fail = 2 } }, { "q", "4" } })
    await_status(host, "q", { depth = 3, retrying = 1 })
    activation.maxDeliveries = 20
    host:write_listener("a", recorder.source("a", activation))
    host:reload()
    host:kill()
    host:restart()
    assert.same({ "1" }, recorder.seen(host, "a"))
    recorder.open_gate(host, "g")
    await(host, "a", { "1", "2", "3", "4" })
  end)

  it("holds a retry's own group only, through a reload and a kill", function()
    local activation = { destinationLookup = "q", redeliveryDelay = "10m" }
    local host = start(activation)
    local messages = { { "q", "0", { JMSXGroupID = "held", fail = 1 } } }
    for n = 1, 5000 do
      messages[#messages + 1] = { "q", tostring(n), { JMSXGroupID = "held" } }
    end
    host:send_all(messages)
    host:send("q", "1", { JMSXGroupID = "free" })
    await(host, "a", { "1" })
    activation.maxDeliveries = 20
    host:write_listener("a", recorder.source("a", activation))
    host:reload()
    host:send("q", "2", { JMSXGroupID = "free" })
    await(host, "a", { "1", "2" })
    host:kill()
    host:restart()
    host:send("q", "3", { JMSXGroupID = "free" })
    await(host, "a", { "1", "2", "3" })

    recorder.api(host, "purge", { destination = "q", selector = "fail = 1" })
    await_status(host, "q", { depth = 0 })
    assert.equal(5003, #recorder.seen(host, "a"))
    assert.equal(0, out_of_order(host))
  end)

  it("frees a group whose waiting retry expires", function()
    local host = start({ destinationLookup = "q", redeliveryDelay = "10m" })
    host:send_all({ { "q", "1", { JMSXGroupID = "g", fail = 1, ttl = 300 } }, { "q", "2", { JMSXGroupID = "g" } } })
    await(host, "a", { "2" })
  end)

  it("runs groups side by side, and each one message at a time", function()
    local host = start({ destinationLookup = "q", maxSession = 8 })
    host:send("q", "1", { JMSXGroupID = "slow", sleep = 20000 })
    local messages = { { "q", "2", { JMSXGroupID = "slow" } } }
    for n = 1, 400 do
      messages[#messages + 1] = { "q", tostring(n),
        { JMSXGroupID = "g" .. n % 5, sleep = n * 7 % 4, fail = n % 37 == 0 and 1 or 0 } }
    end
    host:send_all(messages)
    await_status(host, "q", { depth = 2, inFlight = 1 })
    assert.equal(0, host:value("SELECT count(*) FROM seen WHERE grp = 'slow'"))
    assert.equal(0, out_of_order(host))
    host:kill()
  end)

  for label, activation in pairs({
    ["in groups"] = { destinationLookup = "q" },
    ["with maxSession = 1"] = { destinationLookup = "q", maxSession = 1 },
  }) do
    it("survives handlers that roll back their neighbours' work " .. label, function()
      local host = start(activation)
      local messages = {}
      for n = 1, 2000 do
        messages[n] = { "q", tostring(n), { JMSXGroupID = not activation.maxSession and "g" .. n % 7 or nil,
          undo = n % 100 == 0 and 1 or 0, forward = "next" } }
      end
      host:send_all(messages)
      await_status(host, "q", { depth = 0 })
      assert.equal(2000, #recorder.seen(host, "a"))
      assert.equal(2000, host:depth("next"))
      assert.equal(0, out_of_order(host))
      assert.equal(0, host:value("SELECT count(*) FROM seen WHERE count <> 1 + (body % 100 = 0)"))
    end)
  end
end)
