local Host = require("spec.support.host")
local Scenario = require("spec.torture.scenario")
local scale = require("spec.torture.scale")
local system = require("spec.support.system")

describe("every fault at once, on every way in", function()
  it("costs no confirmed message, repeats none and keeps each group's order", function()
    local port = system.free_port()
    local scenario = Scenario.start({
      disk = true,
      -- Another Moonbean, on its STOMP port.
      outlet = { destination = "forwarded", connection = { adapter = "stomp", url = "tcp://127.0.0.1:" .. port } },
      prepare = function()
        local broker = Host.new()
        broker.stomp_url = "tcp://127.0.0.1:" .. port
        broker:restart()
      end,
    })
    local count = scale.pick(2, 100)
    scenario:endure({
      kill = count, cut = count, restart = count / 2, reload = count, read = count, write = count, sync = count,
      blink = count, full = count / 2, reader = 1, checkpoint = 1, preempt = 1,
    }, scale.pick(0.15, 0.3))
    scenario:verify("all of these at once, forwarding to another Moonbean")
  end)
end)

describe("the nng adapter, which has no confirm", function()
  it("invents nothing, keeps order, and loses only what was in transit when the host died", function()
    local url = "tcp://127.0.0.1:" .. system.free_port()
    local scenario = Scenario.start({
      disk = true,
      ways = Scenario.ways("push", "stomp"),
      outlet = { destination = "any", lossy = true, connection = { adapter = "nng", socket = "push", url = url },
        receiver = { adapter = "nng", socket = "pull", listen = url } },
    })
    local count = scale.pick(2, 30)
    scenario:endure({ kill = count, cut = count })
    scenario:endure({ blink = count, write = count }, 0.2)
    scenario:verify("the nng adapter, in and out, less what is in transit when the host dies")
  end)
end)
