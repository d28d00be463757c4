-- The STOMP brokers that adapter_contract_spec.lua runs on, and their own cases. See common.lua.
local Stomp = require("spec.brokers.stomp")
local assert = require("luassert")
local cases = require("spec.brokers.stomp_cases")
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

local function destination_cases(contract)
  it("matches wildcards as the local store does", function()
    local broker, name = contract.current()
    local expected = {
      [".#"] = { "", ".a", ".a.z", ".z", ".a.b.z" },
      [".>"] = { "", ".a", ".a.z", ".z", ".a.b.z" },
      [".*"] = { ".a", ".z" },
      [".*.#"] = { ".a", ".a.z", ".z", ".a.b.z" },
      [".#.z"] = { ".a.z", ".z", ".a.b.z" },
    }
    local hosts, client = {}, broker:client()
    for pattern in pairs(expected) do
      hosts[pattern] = cases.listen(contract, "/topic/" .. name .. pattern,
        { maxSession = 1, subscriptionName = common.name() })
    end
    for _, suffix in ipairs({ "", "x", ".a", ".a.z", ".z", ".a.b.z" }) do
      client:send((broker.typed and "" or "/topic/") .. name .. suffix, "to" .. suffix, { persistent = "true" })
    end
    for pattern, suffixes in pairs(expected) do
      await_count(hosts[pattern], #suffixes)
      assert.equal("to" .. table.concat(suffixes, " to"), table.concat(common.seen(hosts[pattern]), " "), pattern)
    end
  end)

  it("listens and sends by each spelling that the local store accepts", function()
    local broker = contract.current()
    local _, send = cases.sender(broker)
    for _, case in ipairs({
      { "java:app/jms/%s", "/queue/%s" },
      { "java:global/jms/%s", "/topic/%s", { destinationType = "topic" } },
      { "queue://%s", "java:comp/env/jms/queue/%s" },
      { "topic://%s", "java:/jms/topic/%s", { subscriptionDurability = "NonDurable" } },
      { "/jms/topic/%s.#", "topic://%s.a" },
      { "%s/north", "jms/%s/north" },
    }) do
      local name = common.name()
      local host = cases.listen(contract, case[1]:format(name), case[3])
      send(case[2]:format(name), case[1])
      await_count(host, 1)
      local kind = (case[2]:find("topic") and "/topic/" or "/queue/") .. name
      assert.equal(kind, host:value("SELECT destination FROM seen"):sub(1, #kind))
      host:stop()
    end
  end)

  it("dead-letters, by name, a send to a wildcard or to a temporary queue of its own", function()
    local host, send = cases.sender((contract.current()))
    send("/topic/prices.#", "a")
    send("/temp-queue/mine", "b")
    local letters = cases.letters(host, "DLQ.outside", 2)
    assert.matches("'/topic/prices.#' has a wildcard", letters[1].properties.deadLetterReason, 1, true)
    assert.matches("'/temp-queue/mine' is a temporary queue", letters[2].properties.deadLetterReason, 1, true)
  end)
end

local function more(dialect, refusal, ...)
  local details = { ... }
  return function(contract)
    shared_cases(contract, refusal)
    destination_cases(contract)
    require("spec.brokers.stomp_" .. dialect .. "_cases")(contract, unpack(details))
  end
end

return {
  {
    name = "activemq",
    new = Stomp.activemq,
    hopeless_destination = "/remote-temp-queue/ID:gone:1",
    more = more("activemq", "password"),
  },
  { name = "artemis", new = Stomp.artemis, more = more("artemis", "password") },
  { name = "rabbitmq", new = Stomp.rabbitmq, selects_on_topics = true, more = more("rabbitmq", "refused", 3) },
  { name = "rabbitmq4", new = Stomp.rabbitmq4, selects_on_topics = true, more = more("rabbitmq", "refused", 4) },
}
