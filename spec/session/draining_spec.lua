local Host = require("spec.support.host")
local listeners = require("spec.support.listeners")
local stomp = require("spec.support.stomp")

describe("a STOMP consumer that leaves #concurrent", function()
  local host, client, queue
  local queues = 0

  setup(function() host = Host.start() end)

  before_each(function()
    queues = queues + 1
    queue, client = "/queue/q" .. queues, stomp.connect(host)
  end)

  -- Returns a client that has taken 1, 2 and 3 and has unsubscribed, and the messages.
  local function leaver(on, destination, headers, version)
    local peer = stomp.connect(on, { ["accept-version"] = version })
    headers.id, headers.ack = "s", headers.ack or "client-individual"
    peer:subscribe(destination, headers)
    for body = 1, 3 do
      on:send(destination, tostring(body))
    end
    local _, messages = peer:bodies(3)
    peer:call("UNSUBSCRIBE", { id = "s" })
    return peer, messages
  end

  for _, version in ipairs({ "1.0", "1.1", "1.2" }) do
    it("can still ACK and NACK after UNSUBSCRIBE, and gets nothing new, in version " .. version, function()
      local peer, messages = leaver(host, queue, {}, version)
      client:subscribe(queue):send(queue, "4")
      assert.equal("4", client:message().body)
      peer:ack(messages[3])
      peer:nack(messages[1], { requeue = "False" })
      assert.same({ nil, "timeout" }, { peer:read(0) })
      peer:disconnect()
      local again = client:message()
      assert.same({ "2", "true", "1" }, { again.body, again.headers.redelivered, again.headers.JMSXDeliveryCount })
      assert.equal(1, host:depth("DLQ.q" .. queues))
    end)
  end

  it("can do so cumulatively and in a transaction, and is then no consumer", function()
    local peer, messages = leaver(host, queue, { ack = "client" })
    for _, ending in ipairs({ "ABORT", "COMMIT" }) do
      peer:call("BEGIN", { transaction = "t" })
      peer:ack(messages[3], { transaction = "t" })
      peer:call(ending, { transaction = "t" })
    end
    assert.same({ 0, {} }, { host:depth(queue), host:destination(queue).consumers })
  end)

  it("gets the rest again, in order, when it subscribes again", function()
    local peer, messages = leaver(host, queue, {})
    peer:ack(messages[1])
    client:send(queue, "4")
    assert.same({ "2", "3", "4" }, (peer:subscribe(queue, { id = "other" }):bodies(3)))
  end)

  it("lets another client have its durable subscription meanwhile", function()
    local peer, messages = leaver(host, "/topic/handover", { ["durable-subscription-name"] = "handover" })
    client:subscribe("/topic/handover", { ["durable-subscription-name"] = "handover" }):send("/topic/handover", "4")
    assert.equal("4", client:message().body)
    peer:ack(messages[1])
    peer:close()
    assert.same({ "2", "3" }, (client:bodies(2)))
  end)

  it("collects nothing more from a topic", function()
    local peer, messages = leaver(host, "/topic/passing", { ["subscription-name"] = "passing" })
    client:send("/topic/passing", "4")
    peer:ack(messages[1])
    assert.equal(2, host:depth("/subscription/~passing"))
    client:subscribe("/topic/passing", { ["subscription-name"] = "passing" }):send("/topic/passing", "5")
    assert.equal("5", client:message().body)
  end)

  it("keeps its messages for as long as nobody else wants them, and otherwise for stallTimeout", function()
    local own = Host.start({ config = { limits = { stallTimeout = "1s" } } })
    local alone, kept = leaver(own, "alone", {})
    local rivalled, lost = leaver(own, "rivalled", {})
    assert.same({ "1", "2", "3" }, (stomp.connect(own):subscribe("rivalled"):bodies(3)))
    alone:ack(kept[1])
    assert.equal(2, own:depth("alone"))
    assert.matches("was given back", rivalled:try("ACK", { id = lost[1].headers.ack }).body)
  end)

  it("leaves the rest untouched, if it is `moonbean receive --limit`", function()
    for body = 1, 3 do
      client:send(queue, tostring(body))
    end
    assert.equal("1\n", host:command({ "receive", queue, "--limit", "1" }).stdout)
    assert.equal("false", client:subscribe(queue):message().headers.redelivered)
  end)

  it("leaves messages that selectors and listeners see as redelivered, through a restart", function()
    local own = Host.start()
    own:send("jobs", "return { message.redelivered, message.deliveryCount }")
    for _ = 1, 20 do
      local peer = stomp.connect(own):subscribe("jobs", { ack = "client" })
      peer:message()
      peer:disconnect()
    end
    own:write_listener("probe", listeners.probe({ destinationLookup = "jobs", messageSelector = "JMSRedelivered" }))
    assert.equal('{"value":[true,1]}', listeners.await(own:restart(), "results", 1)[1].body)
  end)
end)
