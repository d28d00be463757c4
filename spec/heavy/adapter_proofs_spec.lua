-- The proofs of spec/torture, with each outside broker as a way in and as the way out.
local Scenario = require("spec.torture.scenario")
local common = require("spec.brokers.common")
local scale = require("spec.torture.scale")
local ways = require("spec.torture.ways")

local BROKERS = { require("spec.brokers.nats").contracts, require("spec.brokers.stomp_contracts"),
  require("spec.brokers.kafka").contracts }

for _, list in ipairs(BROKERS) do
  for _, entry in ipairs(list) do
    describe("the adapter on #" .. entry.name, function()
      it("takes in and forwards each message once, through a mixture of faults", function()
        local broker, outlet, chosen = entry.new():start(), common.name(), Scenario.ways("stomp")
        for _, sessions in ipairs({ 1, 8 }) do
          local destination = common.name()
          chosen[destination] = ways.broker(broker, destination, sessions)
        end
        broker:create(outlet)
        local scenario = Scenario.start({ disk = true, ways = chosen,
          outlet = { connection = broker.connection, destination = outlet } })
        local count = scale.pick(1, 3)
        scenario:endure({ kill = count, cut = count, sync = count, restart = count, reload = 2 * count,
          write = 2 * count, blink = 2 * count, checkpoint = 1 }, 0.3)
        scenario:verify(("the adapter on %s, in and out"):format(entry.name))
      end)
    end)
  end
end
