-- The STOMP brokers that adapter_contract_spec.lua runs on, and their own cases. See common.lua.
local Stomp = require("spec.brokers.stomp")
local assert = require("luassert")
local common = require("spec.brokers.common")
local it = require("busted").it
local system = require("spec.support.system")

local numbers, await_count = common.numbers, common.await_count

local function shared_cases(contract, refusal)
  it("keeps a durable topic subscription's messages while the host is down", function()
    local broker, name = contract.current()
    local host = contract.start({ destinationLookup = "/topic/" .. name })
    common.await_state(host, "inbound", "connected")
    host:stop()
    broker:publish("/topic/" .. name, numbers(1, 5))
    await_count(host:restart(), 5)
  end)

  it("reports a wrong password without showing it", function()
    local broker = contract.current()
    local host = contract.new_host()
    host:configure({ connections = { outside = {
      adapter = "stomp", url = broker.connection.url, user = "shop", password = "wrong-secret" } } })
    common.await_state(host:restart(), "inbound", "disconnected", refusal)
    assert.not_matches("wrong%-secret", host:log() .. select(2, host:request("GET", "/api/status")))
  end)

  it("speaks TLS, and checks the certificate", function()
    local broker, name = contract.current()
    local tls, port, host = common.certificate("localhost"), system.free_port(), contract.new_host()
    common.relay(port, "TCP:127.0.0.1:" .. broker.port, tls)
    local connection = {
      adapter = "stomp", url = "tls+tcp://localhost:" .. port, user = "shop", password = "open-sesame" }
    host:configure({ connections = { outside = connection } })
    common.await_state(host:restart(), "inbound", "disconnected", "certificate")
    connection.tls = { ca = tls.certificate }
    host:configure({ connections = { outside = connection } })
    host:reload()
    broker:publish(name, { { "secure" } })
    await_count(host, 1)
  end)
end

local function rabbitmq_cases(contract)
  shared_cases(contract, "refused")

  it("refuses a selector on a queue, which the broker would ignore", function()
    local broker, name = contract.current()
    broker:publish(name, { { "owed" } })
    common.await_state(contract.start({ messageSelector = "a = 1" }), "inbound", "disconnected", "has no selectors")
    assert.same({ "owed" }, contract.bodies(broker:read(name, 1)))
  end)

  it("handles equal messages that have no id, and warns of them", function()
    local broker, name = contract.current()
    local anonymous = { "same", { ["amqp-message-id"] = false } }
    broker:publish(name, { anonymous, anonymous, anonymous })
    local host = contract.start()
    await_count(host, 3)
    host:await_log("have no id")
  end)
end

return {
  {
    name = "activemq",
    new = Stomp.activemq,
    hopeless_destination = "/remote-temp-queue/ID:gone:1",
    more = function(contract) shared_cases(contract, "password") end,
  },
  { name = "rabbitmq", new = Stomp.rabbitmq, selects_on_topics = true, more = rabbitmq_cases },
}
