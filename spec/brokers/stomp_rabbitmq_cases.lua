-- RabbitMQ's own cases.
local assert = require("luassert")
local cases = require("spec.brokers.stomp_cases")
local common = require("spec.brokers.common")
local it = require("busted").it

local numbers, await_count = common.numbers, common.await_count

local QUORUM = { ["x-queue-type"] = "quorum" }

local function await_forwarded(host, count)
  host:eventually(function() return common.link(host, "outbound").forwarded == count end)
end

return function(contract, major_version)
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

  it("keeps a durable subscription to an exchange while the host is down", function()
    local broker, name = contract.current()
    local host = cases.listen(contract, "/exchange/amq.direct/" .. name)
    host:stop()
    broker:publish("/exchange/amq.direct/" .. name, numbers(1, 5))
    await_count(host:restart(), 5)
  end)

  it("holds a send to a missing /amq/queue/ until it is made, and takes nothing from it", function()
    local broker, name = contract.current()
    local host, send = cases.sender(broker)
    send("/amq/queue/" .. name, "waited")
    common.await_state(host, "outbound", "disconnected", "no queue '" .. name .. "'")
    broker:publish(name, { { "first", QUORUM } })
    await_forwarded(host, 1)
    local other, send_later = cases.sender(broker)
    send_later("/amq/queue/" .. name, "later")
    await_forwarded(other, 1)
    local redelivered = {}
    for _, message in ipairs(broker:read("/amq/queue/" .. name, 3)) do
      redelivered[message.body] = message.headers.redelivered
    end
    assert.same({ first = "false", waited = "false", later = "false" }, redelivered)
  end)

  it("lets neither a delivery mode nor a property change how a queue is declared", function()
    local broker, name = contract.current()
    local host, send = cases.sender(broker)
    send(name, "light", { deliveryMode = "NON_PERSISTENT" })
    send(name .. "b", "odd", { properties = { exclusive = true, ["auto-delete"] = true } })
    await_forwarded(host, 2)
    host:stop()
    local light = broker:read(name, 1)[1]
    assert.same({ "light" }, { light.body, light.headers.persistent })
    assert.equal("odd", broker:read(name .. "b", 1)[1].body)
  end)

  it("makes a queue again that was deleted after the first send", function()
    local broker, name = contract.current()
    local subscription = { id = "1", ["x-queue-name"] = name, durable = "true", ["auto-delete"] = "false" }
    local host, send = cases.sender(broker)
    send(name, "deleted")
    await_forwarded(host, 1)
    -- Ending a durable subscription is STOMP's one way to delete a queue.
    local client = broker:client():subscribe("/topic/" .. name, subscription)
    client:message()
    client:call("UNSUBSCRIBE", subscription)
    host:eventually(function()
      require("spec.support.system").sleep(0.5)
      send(name, "again")
      return broker:client():try("SUBSCRIBE", { id = "1", destination = "/amq/queue/" .. name }).command == "RECEIPT"
    end)
  end)

  it("dead-letters a send whose headers RabbitMQ hangs up over, and goes on", function()
    local broker, name = contract.current()
    local host, send = cases.sender(broker)
    send(name, "a", { properties = { expiration = "next week" } })
    send(name, "b", { replyTo = "/no/where" })
    send(name, "c", { replyTo = "java:/jms/queue/answers" })
    local message = broker:read(name, 1)[1]
    assert.same({ "c", "/reply-queue/answers" }, { message.body, message.headers["reply-to"] })
    assert.equal(2, #cases.letters(host, "DLQ.outside", 2))
  end)

  if major_version >= 4 then
    it("dead-letters a send past the frame limit, and goes on", function()
      local broker, name = contract.current()
      local host, send = cases.sender(broker)
      send(name, ("x"):rep(5 * 2 ^ 20))
      send(name, "next")
      assert.matches("max_frame_size", cases.letters(host, "DLQ.outside", 1)[1].properties.deadLetterReason)
      assert.equal("next", broker:read(name, 1)[1].body)
    end)
  end

  it("correlates a reply by the requester's AMQP message id", function()
    local broker, name = contract.current()
    broker:publish(name, { { "ask", { ["amqp-message-id"] = "r-1", ["reply-to"] = "/queue/" .. name .. "r" } } })
    contract.start({}, { before = "ctx:reply('done')" })
    assert.equal("r-1", broker:read(name .. "r", 1)[1].headers["correlation-id"])
  end)

  it("loses nothing to a quorum queue's delivery limit", function()
    local broker, name = contract.current()
    broker:publish(name, { { "stubborn", QUORUM } })
    local host = contract.start({ destinationLookup = "/amq/queue/" .. name, deadLetterQueue = "dead" },
      { before = 'if not io.open("go") then ctx:snooze("1h") end' })
    for round = 1, major_version >= 4 and 19 or 22 do
      host:eventually(function() return common.link(host, "inbound").received == round end)
      host:json({ "pause", "orders" })
      common.await_state(host, "inbound", "paused")
      host:json({ "resume", "orders" })
    end
    if major_version >= 4 then
      assert.matches("delivery limit", cases.letters(host, "dead", 1)[1].properties.deadLetterReason)
      host:write("go", "")
      host:json({ "dlq", "retry", "--all" })
    else
      host:stop()
      host:write("go", "")
      host:restart()
    end
    await_count(host, 1)
  end)
end
