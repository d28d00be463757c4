-- Artemis's own cases, on the stand-in.
local assert = require("luassert")
local cases = require("spec.brokers.stomp_cases")
local common = require("spec.brokers.common")
local it = require("busted").it

local numbers, await_count = common.numbers, common.await_count

local function await_held(host, count)
  host:eventually(function() return common.link(host, "inbound").inFlight >= count end)
end

return function(contract)
  it("holds as many messages as its prefetch, though the window is in bytes", function()
    local broker, name = contract.current()
    broker:publish(name, numbers(1, 100))
    await_held(contract.start({ maxSession = 1 }, { before = 'ctx:snooze("1h")' }), 16)
  end)

  it("is not clogged by large messages that wait for a retry", function()
    local broker, name = contract.current()
    local large = { ("x"):rep(40000) }
    broker:publish(name, { large, large, large, large, { "good" } })
    await_count(contract.start({ maxSession = 2, redeliveryDelay = "1h" }, { before = 'assert(body == "good")' }), 1)
  end)

  it("gives a message the same id on each delivery", function()
    local broker, name = contract.current()
    broker:publish(name, { { "x" } })
    local function id_seen()
      local host = contract.start({}, { before = 'ctx.log:warn("saw " .. message.id .. "!"); ctx:snooze("1h")' })
      local id = host:eventually(function() return host:log():match("saw (ID:.-)!") end)
      host:stop()
      return id
    end
    assert.equal(id_seen(), id_seen())
  end)

  it("reads a group, and selects by JMS's names for headers", function()
    local broker, name = contract.current()
    broker:publish(name, { { "low", { JMSXGroupID = "acme" } }, { "high", { JMSXGroupID = "acme", priority = "8" } } })
    local host = contract.start(
      { messageSelector = "JMSPriority > 5 AND JMSXGroupID = 'acme' AND JMSDeliveryMode = 'PERSISTENT'" },
      { before = "body = body .. ' ' .. message.groupId" })
    await_count(host, 1)
    assert.same({ "high acme" }, common.seen(host))
  end)

  it("follows an edit of a durable subscription's selector", function()
    local broker, name = contract.current()
    cases.listen(contract, "/topic/" .. name, { messageSelector = "region = 'EU'" }):stop()
    local host = cases.listen(contract, "/topic/" .. name, { messageSelector = "region = 'US'" })
    broker:publish("/topic/" .. name, { { "old", { region = "EU" } }, { "new", { region = "US" } } })
    await_count(host, 1)
    assert.same({ "new" }, common.seen(host))
  end)

  it("replies to a Java requester's temporary queue", function()
    local broker, name = contract.current()
    broker:publish(name, { { "ask", { ["correlation-id"] = "c-1", ["reply-to"] = "temp-queue://t-" .. name } } })
    contract.start({}, { before = "ctx:reply('done')" })
    assert.equal("c-1", broker:read("t-" .. name, 1)[1].headers["correlation-id"])
  end)

  it("dead-letters a Java producer's maps and missing bodies, and reads text with a NUL whole", function()
    local broker, name = contract.current()
    local text, map = { ["stand-in-type"] = "text" }, { ["stand-in-type"] = "map" }
    broker:publish(name, {
      { "", text }, { '{"a": "1", "b": "2", "c": "3", "d": "4"}', map }, { "a\0z", text }, { "" } })
    local host = contract.start({ maxSession = 1 })
    local letters = cases.letters(host, "DLQ." .. name, 2)
    assert.matches("ObjectMessage", letters[1].properties.deadLetterReason)
    assert.matches("is a MapMessage", letters[2].properties.deadLetterReason)
    await_count(host, 2)
    assert.same({ "61007A", "" }, host:column("SELECT hex(body) FROM seen ORDER BY rowid"))
    assert.equal(0, common.link(host, "inbound").failures)
  end)
end
