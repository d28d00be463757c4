-- The slower proofs of spec/torture/cluster.lua: on outside brokers, and through failovers.
local Cluster = require("spec.torture.cluster")

describe("a cluster on a PostgreSQL queue #postgres", function()
  it("does everything once and in group order through failovers to a synchronous standby", function()
    Cluster.prove("a PostgreSQL queue", { standby = true })
  end)
end)

for _, source in ipairs({
  { name = "NATS", new = require("spec.brokers.nats").new },
  { name = "ActiveMQ", new = require("spec.brokers.stomp").activemq },
}) do
  describe("a cluster on #" .. source.name:lower(), function()
    it("does everything once, while hosts are destroyed and commits cut", function()
      Cluster.prove(source.name, { broker = source.new():start() })
    end)

    it("does the same through failovers to a synchronous standby", function()
      Cluster.prove(source.name, { broker = source.new():start(), standby = true })
    end)
  end)
end
