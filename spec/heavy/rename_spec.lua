-- A renamed listener on a real outside broker. spec/host/rename_spec.lua has the rest.
local Host = require("spec.support.host")
local Nats = require("spec.brokers.nats")
local common = require("spec.brokers.common")
local program = require("spec.support.program")

describe("a renamed listener on JetStream", function()
  local server, name, source, host

  setup(function() server = Nats.new():start() end)

  before_each(function()
    name = common.name()
    server:create(name)
    source = common.listener({ destinationLookup = name, maxSession = 1 })
    host = Host.start({ listeners = { old = source }, config = { connections = { outside = server.connection } } })
    server:publish(name, { { "1", { ["dedup-id"] = "first" } }, { "2" } })
    common.await_count(host, 2)
    host:write_listener("old", nil)
    host:write_listener("new", source)
  end)

  local function assert_nothing_repeats()
    server:publish(name, { { "1 again", { ["dedup-id"] = "first" } }, { "3" } })
    host:eventually(function() return host:value("SELECT count(*) FROM seen WHERE body = '3'") == 1 end)
    assert.same({ "1", "2", "3" }, common.seen(host))
  end

  it("goes on with its durable consumer and its dedup ids", function()
    program.contains(host:reload(), 'add identity = "old"')
    assert_nothing_repeats()
  end)

  it("is refused if the database has no record of it, until it says who it is", function()
    host:stop()
    host:query("DELETE FROM moonbean_values WHERE key = 'listeners'")
    host:launch():await_start()
    program.contains(host:listener("new").loadError, "old, which has left its place on the connection outside")
    host:write_listener("new", (source:gsub("return {", "return { identity = 'old',", 1)))
    host:reload()
    assert_nothing_repeats()
  end)
end)
