local Host = require("spec.support.host")
local recorder = require("spec.support.recorder")

local api, await, await_status = recorder.api, recorder.await, recorder.await_status

local function start(activations, config)
  return Host.start({ listeners = recorder.listeners(activations), config = config })
end

local function numbered(count, destination, headers)
  local messages = {}
  for n = 1, count do
    messages[n] = { destination, tostring(n), type(headers) == "function" and headers(n) or headers }
  end
  return messages
end

describe("a queue #concurrent", function()
  it("delivers by priority and then by arrival, also after a restart", function()
    local host = start({ a = { destinationLookup = "q", maxSession = 1, deliveryActive = false } })
    host:send_all(numbered(500, "q", function(n) return { priority = n * 7 % 10 } end))
    host:send("q", "default")
    host:restart()
    api(host, "resume", { listener = "a" })
    local expected = {}
    for priority = 9, 0, -1 do
      for n = 1, 500 do
        if n * 7 % 10 == priority then expected[#expected + 1] = tostring(n) end
      end
      if priority == 4 then expected[#expected + 1] = "default" end
    end
    await(host, "a", expected)
    await_status(host, "q", { depth = 0 })
    assert.equal(0, host:value("SELECT count(*) FROM moonbean_segments"))
  end)

  it("is one queue under each of its spellings", function()
    local host = start({ a = { destinationLookup = "java:/jms/queue/q", maxSession = 1 } })
    local spellings = { "q", "/queue/q", "java:/jms/queue/q", "jms/queue/q", "queue://q" }
    for _, spelling in ipairs(spellings) do
      host:send(spelling, spelling)
    end
    await(host, "a", spellings)
    assert.same({ "/queue/q" }, host:column("SELECT DISTINCT destination FROM seen"))
  end)

  it("refuses bad names and headers, naming the cause", function()
    local host = start({})
    for cause, send in pairs({
      ["must start with /queue/"] = { "/subscription/a" },
      ["has no name"] = { "/queue/" },
      ["wildcard"] = { "/topic/a.*" },
      ["longer than 255"] = { ("x"):rep(256) },
      ["control character"] = { "a\tb" },
      ["expected 0 to 9"] = { "q", "", { priority = 10 } },
      ["whole number of milliseconds"] = { "q", "", { ttl = "5s" } },
      ["true or false"] = { "q", "", { persistent = "yes" } },
      ["expire before"] = { "q", "", { ttl = 1000, delay = 2000 } },
    }) do
      assert.error_matches(function() host:send_all({ send }) end, cause, 1, true)
    end
    assert.equal(0, host:depth("q"))
  end)

  it("holds a delayed message until it is due, through a restart", function()
    local host = start({ a = { destinationLookup = "q", maxSession = 1 } })
    host:send("q", "much later", { delay = 3600000 })
    host:send("q", "later", { AMQ_SCHEDULED_DELAY = 700, priority = 9 })
    host:restart()
    await(host, "a", { "later" })
    assert.is_true(host:value("SELECT late FROM seen") >= 700)
    host:send("q", "now")
    await(host, "a", { "later", "now" })
    await_status(host, "q", { depth = 1, delayed = 1 })
  end)

  it("gives a delayed message its turn when it falls due", function()
    local host = start({ a = { destinationLookup = "q", maxSession = 1, deliveryActive = false } })
    host:send_all({ { "q", "2", { delay = 100 } }, { "q", "1" } })
    await_status(host, "q", { depth = 2, delayed = 0 })
    host:send("q", "3")
    api(host, "resume", { listener = "a" })
    await(host, "a", { "1", "2", "3" })
  end)

  it("counts expired messages, with no consumer and through a restart", function()
    local host = start({})
    host:send_all(numbered(300, "q", function(n) return { ttl = n % 3 == 0 and 3600000 or n } end))
    host:send("q", "already", { expires = 1 })
    await_status(host, "q", { depth = 100, expired = 201 })
    host:restart()
    await_status(host, "q", { depth = 100, expired = 201 })
  end)

  it("moves expired messages to the expiry queue, and delivers none of them", function()
    local host = start({ a = { destinationLookup = "q" }, late = { destinationLookup = "late" } },
      { destinations = { q = { expiryQueue = "late" } } })
    host:send("q", "on arrival", { expires = 1 })
    await(host, "late", { "on arrival" })
    host:send("q", "in retry", { ttl = 200, gate = "shut", only = "a" })
    await(host, "late", { "on arrival", "in retry" })
    assert.same({}, recorder.seen(host, "a"))
    await_status(host, "q", { depth = 0, expired = 2, retrying = 0 })
  end)

  it("delivers non-persistent messages in order with the others", function()
    local host = start({ a = { destinationLookup = "q", maxSession = 1 } })
    local expected = {}
    for n = 1, 20 do
      expected[n] = tostring(n)
      host:send("q", expected[n], { persistent = tostring(n % 3 == 0) })
    end
    await(host, "a", expected)
  end)

  it("refuses a producer at its maxDepth, and takes dead letters past it", function()
    local host = start({ a = { destinationLookup = "q", deadLetterQueue = "small" } },
      { destinations = { small = { maxDepth = 2 } } })
    host:send_all({ { "small", "1", { ["dedup-id"] = "one" } }, { "small", "2" } })
    assert.error_matches(function() host:send("small", "3") end, "maxDepth of 2")
    host:send("small", "a duplicate still gets its confirm", { ["dedup-id"] = "one" })
    host:send("q", "dead", { reject = "no" })
    await_status(host, "small", { depth = 3 })
  end)

  it("shows its oldest message's age, and the last error of those in retry", function()
    local host = start({ a = { destinationLookup = "q", redeliveryDelay = "10m" } })
    host:send("q", "x", { fail = 1 })
    await_status(host, "q", { depth = 1, retrying = 1, inFlight = 0, failed = 1 })
    host:restart()
    local status = host:destination("q")
    assert.matches("failed on request", status.lastError)
    assert.is_true(status.oldestAgeMs > 0 and status.oldestAgeMs < 120000)
    assert.equal(1, api(host, "purge", { destination = "q" }).count)
    await_status(host, "q", { depth = 0, retrying = 0 })
    assert.equal(0, host:value("SELECT count(*) FROM moonbean_retries"))
  end)

  it("backs off by the multiplier, up to the longest delay", function()
    local host = start({ a = { destinationLookup = "q", redeliveryDelay = 50, redeliveryMultiplier = 4,
      maxRedeliveryDelay = 250 } })
    host:send("q", "x", { fail = 4 })
    await(host, "a", { "x" })
    local row = host:query("SELECT count, late FROM seen")[1]
    assert.equal(5, row.count)
    assert.is_true(row.late >= 50 + 0.8 * (200 + 250 + 250))
  end)

  describe("with selectors", function()
    it("gives each listener its own, and reports what nobody wants", function()
      local host = start({
        eu = { destinationLookup = "q", messageSelector = "region = 'EU'", maxSession = 1 },
        big = { destinationLookup = "q", messageSelector = "amount > 100", maxSession = 1 },
      })
      host:send_all(numbered(3000, "q", { region = "US", amount = 5 }))
      host:send_all({ { "q", "eu", { region = "EU" } }, { "q", "big", { amount = "250.5" } } })
      await(host, "eu", { "eu" })
      await(host, "big", { "big" })
      await_status(host, "q", { depth = 3000, unmatched = 3000 })
      api(host, "purge", { destination = "q", limit = 1000 })
      await_status(host, "q", { depth = 2000, unmatched = 2000 })
      host:write_listener("us", recorder.source("us", { destinationLookup = "q", messageSelector = "region = 'US'" }))
      host:reload()
      await_status(host, "q", { depth = 0, unmatched = 0 })
      assert.equal(2000, #recorder.seen(host, "us"))
    end)

    it("does not keep a drained backlog on disk for the sake of a few unmatched messages", function()
      local host = start({ a = { destinationLookup = "q", messageSelector = "wanted", deliveryActive = false } })
      host:send_all(numbered(10000, "q", function(n) return { wanted = n % 50 ~= 0, padding = ("x"):rep(500) } end))
      local function stored() return host:value("SELECT sum(length(messages)) FROM moonbean_segments") end
      local before = stored()
      api(host, "resume", { listener = "a" })
      await_status(host, "q", { depth = 200 })
      assert.is_true(stored() < before / 10)
      host:restart()
      local left = api(host, "browse", { destination = "q", limit = 1000 }).messages
      assert.same({ 200, "50", "10000" }, { #left, left[1].body, left[200].body })
    end)

    it("gives a message that two listeners want to exactly one, and to the other when one is paused", function()
      local host = start({
        all = { destinationLookup = "q" },
        eu = { destinationLookup = "q", messageSelector = "region = 'EU'" },
      })
      host:send_all(numbered(2000, "q", function(n) return { region = "EU", fail = n % 50 == 0 and 1 or 0 } end))
      api(host, "pause", { listener = "eu" })
      host:send("q", "last", { region = "EU" })
      await_status(host, "q", { depth = 0 })
      assert.same({ { rows = 2001, bodies = 2001 } },
        host:query("SELECT count(*) rows, count(DISTINCT body) bodies FROM seen"))
    end)
  end)

  describe("with a dead letter", function()
    it("keeps its headers, says why it died, and retries it as the same message", function()
      local host = start({ a = { destinationLookup = "q", maxDeliveries = 3 } })
      host:send("q", "poison", { fail = 99, priority = 7, ["correlation-id"] = "c", colour = "red" })
      host:send("q", "refused", { reject = "fixed", ["dedup-id"] = "once", ttl = 3600000 })
      await_status(host, "DLQ.q", { depth = 2 })
      local poison, refused = unpack(api(host, "browse", { destination = "DLQ.q" }).messages)
      assert.same({ "poison", 7, "c", "red", "a", "/queue/q" },
        { poison.body, poison.priority, poison.correlationId, poison.properties.colour,
          poison.properties.deadLetterListener, poison.properties.originalDestination })
      assert.matches("failed on request", poison.properties.deadLetterReason)
      assert.matches("a.lua", poison.properties.deadLetterTrace)
      assert.is_true(poison.properties.deadLetterTime >= poison.timestamp)
      assert.equal(0, refused.expiration)

      api(host, "pause", { listener = "a" })
      recorder.open_gate(host, "fixed")
      assert.equal(1, api(host, "dlq/retry", { ids = { refused.id } }).count)
      local revived = api(host, "browse", { destination = "q" }).messages[1]
      assert.is_nil(revived.properties.deadLetterReason)
      assert.is_true(revived.expiration > refused.timestamp + 3600000)
      api(host, "resume", { listener = "a" })
      await(host, "a", { "refused" })
      assert.same({ { id = refused.id, count = 1 } }, host:query("SELECT id, count FROM seen"))
    end)
  end)
end)
