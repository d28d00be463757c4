local Host = require("spec.support.host")
local listeners = require("spec.support.listeners")
local stomp = require("spec.support.stomp")

local function fill(host, count, prefix)
  local messages = {}
  for index = 1, count do
    messages[index] = { prefix .. index }
  end
  host:send_all(messages)
end

local function names(host)
  local list = {}
  for index, destination in ipairs(host:status().destinations) do
    list[index] = destination.name
  end
  return list
end

describe("moonbean delete", function()
  local host

  before_each(function()
    host = Host.start({ listeners = { idle = listeners.script({ destinationLookup = "used" }, "") } })
    host:send_all({ { "full", "a" }, { "full", "b" }, { "empty" }, { "/topic/news" } })
    host:json({ "purge", "empty" })
  end)

  it("removes queues and topics for good, and a name can be used again", function()
    assert.equal("/queue/empty\n/topic/news\ndeleted 2 destinations and 0 messages\n",
      host:command({ "delete", "empty", "/topic/news", "/queue/empty" }).stdout)
    assert.same({ deleted = { "/queue/full" }, count = 2, kept = {}, dryRun = false },
      host:json({ "delete", "full", "--purge" }))
    host:kill()
    host:restart()
    assert.same({ "/queue/used" }, names(host))
    host:send("full", "c")
    assert.equal("c", listeners.await(host, "full", 1)[1].body)
  end)

  it("changes nothing if one of them holds messages, is in use or is misspelt", function()
    local before = names(host)
    for name, reason in pairs({
      full = "/queue/full holds 2 messages",
      used = "/queue/used is in use by idle",
      emtpy = "there is no /queue/emtpy",
      ["/subscription/s"] = "use unsubscribe",
    }) do
      local result = host:command({ "delete", "empty", name })
      assert.equal(1, result.status)
      assert.matches(reason, result.stderr)
    end
    assert.equal(2, host:json({ "delete", "full", "--purge", "--dry-run" }).count)
    for _, words in ipairs({ { "delete" }, { "delete", "empty", "--unused" }, { "delete", "--unused", "--purge" } }) do
      assert.equal(2, host:command(words).status)
    end
    assert.same(before, names(host))
  end)

  it("takes all that are empty and have no consumer", function()
    fill(host, 600, "/topic/once.")
    assert.equal(602, #host:json({ "delete", "--unused", "--dry-run" }).deleted)
    assert.matches("and 582 more.*deleted 602 destinations", host:command({ "delete", "--unused" }).stdout)
    assert.same({ "/queue/full", "/queue/used" }, names(host))
  end)

  it("leaves a topic that has a subscription, and the settings of what it deletes", function()
    host:write_listener("reader", listeners.script({ destinationLookup = "/topic/news" }, ""))
    host:configure({ destinations = { empty = { maxDepth = 1 } } })
    host:reload()
    assert.matches("/topic/news is in use by /subscription/", host:command({ "delete", "/topic/news" }).stderr)
    assert.same({ "/queue/empty" }, host:json({ "delete", "--unused" }).deleted)
    host:send("empty", "x")
    assert.equal(1, host:destination("empty").maxDepth)
  end)

  it("works on a disk that is below its reserve", function()
    host:configure({ diskReserve = "100000GiB" })
    host:stop()
    host:launch():await_start()
    assert.equal(2, host:json({ "delete", "full", "--purge" }).count)
  end)

  it("discards no message that arrives meanwhile #concurrent", function()
    fill(host, 3000, "/topic/once.")
    fill(host, 200, "late")
    for index = 1, 200 do
      assert.equal(200, (host:request("POST", "/api/purge?destination=late" .. index)))
    end
    local producer, deleting, sent = stomp.connect(host), host:spawn({ "delete", "--unused" }), 0
    while sent < 200 and deleting:running() do
      sent = sent + 1
      producer:send("late" .. sent, "x")
    end
    assert.equal(0, deleting:wait())
    local held = 0
    for _, destination in ipairs(host:status().destinations) do
      held = held + (destination.name:find("late") and destination.depth or 0)
    end
    assert.equal(sent, held)
  end)
end)

describe("dlq list", function()
  it("finds the letters in an expiryQueue, and those of a listener that has been removed", function()
    local host = Host.start({
      config = { destinations = { brief = { expiryQueue = "late" } } },
      listeners = {
        picky = listeners.script({ destinationLookup = "in", deadLetterQueue = "bad" }, 'ctx:reject("no")'),
      },
    })
    host:send_all({ { "in" }, { "brief", "", { ttl = 1 } } })
    host:eventually(function() return host:json({ "dlq", "list" }).count == 2 end)
    host:write_listener("picky", nil)
    host:configure({})
    host:reload()
    assert.equal(2, host:json({ "dlq", "list" }).count)
    host:restart()
    assert.equal(2, host:json({ "dlq", "drop", "--all" }).count)
    host:reload()
    assert.is_false(host:destination("bad").deadLetterQueue)
  end)
end)

describe("status", function()
  it("names the full queue that a listener waits for", function()
    local host = Host.start({
      config = { destinations = { out = { maxDepth = 1 } } },
      listeners = { relay = listeners.script({ destinationLookup = "in" }, 'ctx:send("out", "x")') },
    })
    host:send_all({ { "in" }, { "in" }, { "in" }, { "in" } })
    host:eventually(function()
      assert.matches("/queue/in waits for room in /queue/out", host:command({ "status" }).stdout)
    end)
  end)

  it("names a listener that holds the writer for long, with the way out", function()
    local host = Host.start({
      listeners = {
        hog = listeners.script({ destinationLookup = "in", writerTimeout = "20s" },
          'ctx.db:value("SELECT 1"); os.execute("sleep 0.4")'),
      },
    })
    host:send("in", "x")
    host:eventually(function() return host:listener("hog").longHolds == 1 end)
    assert.matches("! listener hog held the database's writer for %d+ ms.*peek", host:command({ "status" }).stdout)
    assert.matches('moonbean_listener_long_holds_total{listener="hog"} 1', select(2, host:request("GET", "/metrics")))
    host:await_log("listener hog held the database's writer")
  end)

  it("and metrics cover 10,000 queues in little more memory than their text #resources", function()
    local host = Host.start()
    fill(host, 10000, "q")
    local before = host.process:figure("VmHWM")
    local _, text = host:request("GET", "/metrics")
    assert.equal(10000, select(2, text:gsub('\nmoonbean_destination_depth{destination="/queue/q%d+"} 1%f[\n]', "")))
    local listed = host:json({ "status" }).destinations
    assert.same({ 10000, "/queue/q1", "/queue/q9999" }, { #listed, listed[1].name, listed[10000].name })
    assert.equal(0, host:json({ "dlq", "list" }).count)
    local grown = host.process:figure("VmHWM") - before
    assert.is_true(grown * 1024 < 3 * #text, ("%d KiB for %d bytes"):format(grown, #text))
  end)
end)
