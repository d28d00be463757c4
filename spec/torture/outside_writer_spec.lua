local Host = require("spec.support.host")
local Scenario = require("spec.torture.scenario")
local flood = require("spec.torture.flood")
local scale = require("spec.torture.scale")
local system = require("spec.support.system")

describe("another program that reads and checkpoints the database", function()
  it("costs no commit, though its checkpoints and the host's stall at the worst moments", function()
    local ways = Scenario.ways("stomp", "nng_batch", "outbox")
    local scenario = Scenario.start({ disk = true, ways = ways, padding = 8000, stays_up = true })
    scenario:endure({ checkpoint = scale.pick(25, 400), preempt = 1, reader = 1 })
    scenario:verify("Python writes, reads and checkpoints in every mode, while checkpoints stall")
  end)
end)

describe("another program that writes to the database #concurrent", function()
  it("gets the lock within Python's default timeout from a host that is never idle", function()
    local scenario = Scenario.start({
      ways = Scenario.ways("outbox"),
      prepare = function(host) host:write_listener("flood", flood.LISTENER) end,
    })
    local writer, send, settle = scenario.clients.outbox, flood.connect(scenario.host)
    local deadline = system.now() + scale.pick(0.2, 60)
    repeat
      send()
      scenario:step(0)
    until system.now() > deadline and (#writer.units > 5 or system.now() > deadline + 30)
    assert.is_true(#writer.units > 5)
    assert.same({}, writer.refusals)
    scale.report("| Python writes while a producer floods the host | %s transactions in 60 s | none timed out; "
      .. "the longest wait was %.1f s |", scale.figure(#writer.units), writer.longest_wait)
    settle()
    scenario:verify()
  end)

  it("delays commits while it holds the lock, at no cost in attempts", function()
    local host = Host.start({ listeners = { flood = flood.LISTENER } })
    local holder = system.spawn({ "sqlite3", host.db }, {
      stdin = ".timeout 20000\nBEGIN IMMEDIATE;\n.shell echo held; sleep 0.5\nCOMMIT;\n",
    })
    host:eventually(function() return holder:stdout():find("held") end)
    local send, settle = flood.connect(host)
    send()
    settle()
    assert.equal(0, holder:wait())
    assert.equal(0, host:destination("flood").failed)
  end)
end)
