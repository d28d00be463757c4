local Host = require("spec.support.host")
local curl = require("spec.support.curl")
local recorder = require("spec.support.recorder")
local stomp = require("spec.support.stomp")

describe("a listener that is pasted from Java", function()
  it("shares a virtual topic's queue with a STOMP consumer, beside another application's", function()
    local host = Host.start({ listeners = recorder.listeners({
      a = { destination = "Consumer.A.VirtualTopic.t", destinationType = "javax.jms.Queue", autoStart = "false" },
      b = { destination = "Consumer.B.VirtualTopic.t", maxSessions = "1", connectionFactoryLookup = "java:/JmsXA" },
    }) })
    host:send("/topic/VirtualTopic.t", "order")
    recorder.await(host, "b", { "order" })
    assert.equal("order", stomp.connect(host):subscribe("/queue/Consumer.A.VirtualTopic.t"):message().body)
  end)
end)

describe("a queue whose name no longer reaches it", function()
  -- Gives the queue "old" a name that only an earlier release would have stored.
  local function host_with(name, fill)
    local host = Host.start()
    for body = 1, 3 do
      host:send("old", tostring(body))
    end
    if fill then fill(host) end
    host:stop()
    host:query(("UPDATE moonbean_queues SET name = '/queue/%s' WHERE name = '/queue/old'"):format(name))
    return host
  end

  for lookup, name in pairs({
    ["java:comp/jms/x"] = "comp/jms/x",
    ["java:jboss/exported/jms/queue/x"] = "jboss/exported/jms/queue/x",
    ["java:jboss/exported/jms/topic/x"] = "jboss/exported/jms/topic/x",
    ["java:module/x"] = "module/x",
    ["jms.queue.x"] = "jms.queue.x",
  }) do
    it("gives its messages, in order, to the listener on " .. lookup, function()
      local host = host_with(name)
      host:write_listener("bean", recorder.source("bean", { destinationLookup = lookup, maxSession = 1 }))
      host:restart():send(lookup, "4")
      recorder.await(host, "bean", { "1", "2", "3", "4" })
      assert.matches("moved 3 messages", host:log())
      assert.is_nil(host:destination("/queue/" .. name))
    end)
  end

  it("joins the queue that the name now means, and each message keeps all that it had", function()
    local before
    local host = host_with("comp/jms/x", function(host)
      host:send("old", "late",
        { delay = 3600000, ttl = 7200000, priority = 9, JMSXGroupID = "g", ["dedup-id"] = "d", p = 1 })
      host:send("x", "there already", { ["dedup-id"] = "d", priority = 9 })
      before = curl.browse(host, "old")
    end)
    local after = curl.browse(host:restart(), "x")
    assert.equal("there already", table.remove(after, 1).body)
    for _, message in ipairs(before) do
      message.queue, message.destination = "/queue/x", "/queue/x"
    end
    assert.same(before, after)
  end)

  it("keeps them, and says so, until a topic has a subscription to take them", function()
    local host = host_with("jms.topic.x"):restart()
    host:await_log("/queue/jms.topic.x holds messages")
    host:write_listener("bean", recorder.source("bean", { destinationLookup = "/topic/x", maxSession = 1 }))
    host:reload()
    recorder.await(host, "bean", { "1", "2", "3" })
  end)

  it("gets a name that can be used, if its own is now refused", function()
    assert.equal(3, host_with("a,b"):restart():depth("was.a_b"))
  end)

  it("is not one that only looks so", function()
    assert.equal(3, host_with("module/x"):restart():depth("module/x"))
  end)
end)

describe("a stored subscription whose selector would now be refused", function()
  it("keeps its messages, and the host starts", function()
    local host, durable = Host.start(), { ["durable-subscription-name"] = "s", selector = "TRUE" }
    stomp.connect(host):subscribe("/topic/t", durable):disconnect()
    host:send("/topic/t", "kept")
    host:stop()
    host:query("UPDATE moonbean_queues SET selector = 'x-event = ''push'' OR AMQSize > 1' WHERE selector = 'TRUE'")
    assert.equal("kept", stomp.connect(host:restart()):subscribe("/topic/t", durable):message().body)
  end)
end)
