local Host = require("spec.support.host")
local recorder = require("spec.support.recorder")

local api, await, await_status = recorder.api, recorder.await, recorder.await_status

local function on(topic, more)
  local activation = { destinationLookup = "/topic/" .. topic, maxSession = 1 }
  for key, value in pairs(more or {}) do
    activation[key] = value
  end
  return activation
end

local function start(activations, config)
  return Host.start({ listeners = recorder.listeners(activations), config = config })
end

local function deploy(host, name, activation)
  host:write_listener(name, activation and recorder.source(name, activation))
  return host:reload()
end

describe("a topic #concurrent", function()
  it("reaches every subscription whose wildcards match, in the order of publishing", function()
    local host = start({ exact = on("a.b"), one = on("a.*"), any = on("a.#"), inner = on("#.b.#"), all = on("#") })
    local names, messages = { "a", "a.b", "a.c", "a.b.c", "b", "x.a.b", "ab" }, {}
    for index, name in ipairs(names) do
      messages[index] = { "/topic/" .. name, name }
    end
    host:send_all(messages)
    await(host, "all", names)
    await(host, "exact", { "a.b" })
    await(host, "one", { "a.b", "a.c" })
    await(host, "any", { "a", "a.b", "a.c", "a.b.c" })
    await(host, "inner", { "a.b", "a.b.c", "b", "x.a.b" })
  end)

  it("stores a body once, until the last subscription is done with it", function()
    local paused = { deliveryActive = false }
    local host = start({ a = on("t", paused), b = on("t", paused), c = on("t", paused) })
    host:send("/topic/t", ("x"):rep(100000))
    for _, name in ipairs({ "a", "b", "c" }) do
      local stored = host:value("SELECT sum(length(messages)) FROM moonbean_segments")
      assert.is_true(stored > 100000 and stored < 101000)
      api(host, "resume", { listener = name })
      await_status(host, "/subscription/" .. name, { depth = 0 })
    end
    assert.equal(3, host:value("SELECT count(*) FROM seen WHERE length(body) = 100000"))
    assert.equal(0, host:value("SELECT count(*) FROM moonbean_segments"))
  end)

  it("applies selectors as it publishes, and counts what no subscription wants", function()
    local host = start({
      eu = on("t", { messageSelector = "region = 'EU'" }),
      big_eu = on("t", { messageSelector = "region = 'EU' AND amount > 100" }),
      us = on("t", { messageSelector = "region = 'US'" }),
      gold = on("t", { messageSelector = "tier = 'gold'" }),
    })
    host:send_all({
      { "/topic/t", "1", { region = "EU", amount = 5 } },
      { "/topic/t", "2", { region = "EU", amount = 500, tier = "gold" } },
      { "/topic/t", "3", { region = "Mars" } },
      { "/topic/t", "4", { region = "US" } },
    })
    await(host, "eu", { "1", "2" })
    await(host, "big_eu", { "2" })
    await(host, "gold", { "2" })
    await(host, "us", { "4" })
    host:restart()
    await_status(host, "/topic/t", { unwanted = 1 })
  end)

  it("finds the subscriptions that want a number, however it is written", function()
    local host = start({
      whole = on("t", { messageSelector = "n = 7" }),
      real = on("t", { messageSelector = "7.0 = n" }),
      zero = on("t", { messageSelector = "n = 0" }),
      text = on("t", { messageSelector = "n = '7'" }),
    })
    local messages = {}
    for index, n in ipairs({ "7", "07", "7.00", "-0.0", "seven", "+7" }) do
      messages[index] = { "/topic/t", n, { n = n } }
    end
    host:send_all(messages)
    await(host, "whole", { "7", "07", "7.00", "+7" })
    await(host, "real", { "7", "07", "7.00", "+7" })
    await(host, "zero", { "-0.0" })
    await(host, "text", { "7" })
  end)

  it("keeps a durable subscription, as an orphan, until it is unsubscribed", function()
    local host = start({ a = on("t"), b = on("t") })
    assert.error_matches(function() api(host, "unsubscribe", { name = "a" }) end, "in use by a")
    deploy(host, "a", nil)
    deploy(host, "b", nil)
    host:restart()
    local messages = {}
    for n = 1, 20000 do
      messages[n] = { "/topic/t", "while away" }
    end
    host:send_all(messages)
    await_status(host, "/subscription/a", { orphan = true, depth = 20000 })
    assert.equal(20000, api(host, "unsubscribe", { name = "b" }).count)
    deploy(host, "a", on("t"))
    await_status(host, "/subscription/a", { orphan = false, depth = 0 })
    assert.equal(20000, #recorder.seen(host, "a"))
    host:eventually(function() return host:value("SELECT count(*) FROM moonbean_segments") == 0 end)
    host:restart()
    assert.is_nil(host:destination("/subscription/b"))
  end)

  it("keeps the backlog when the subscription's topic and selector are edited", function()
    local host = start({ a = on("old", { deliveryActive = false }) })
    host:send("/topic/old", "backlog")
    deploy(host, "a", on("new", { messageSelector = "wanted" }))
    host:send_all({ { "/topic/old", "old" }, { "/topic/new", "unwanted" }, { "/topic/new", "new", { wanted = true } } })
    await(host, "a", { "backlog", "new" })
  end)

  it("keeps a non-durable subscription through a reload, and not through a restart", function()
    local paused = { subscriptionDurability = "NonDurable", deliveryActive = false }
    local host = start({ a = on("t", paused) })
    host:send("/topic/t", "lost")
    host:kill()
    host:restart()
    host:send("/topic/t", "kept")
    deploy(host, "a", on("t", { subscriptionDurability = "NonDurable" }))
    await(host, "a", { "kept" })
    deploy(host, "a", nil)
    host:send("/topic/t", "unheard")
    await_status(host, "/topic/t", { unwanted = 1 })
    host:eventually(function() return host:value("SELECT count(*) FROM moonbean_segments") == 0 end)
  end)

  it("shares a subscription only between listeners that all ask to", function()
    local shared = { subscriptionName = "work", shareSubscriptions = true }
    local host = start({ a = on("t", shared), b = on("t", shared) })
    assert.matches("shareSubscriptions", deploy(host, "c", on("t", { subscriptionName = "work" })))
    local messages = {}
    for n = 1, 40 do
      messages[n] = { "/topic/t", tostring(n), { sleep = 5 } }
    end
    host:send_all(messages)
    await_status(host, "/subscription/work", { depth = 0 })
    assert.same({ { rows = 40, bodies = 40, listeners = 2 } },
      host:query("SELECT count(*) rows, count(DISTINCT body) bodies, count(DISTINCT listener) listeners FROM seen"))
  end)

  it("retries a dead letter for the subscription that failed, and no other", function()
    local host = start({ a = on("t"), b = on("t") })
    host:send("/topic/t", "x", { reject = "fixed", only = "b" })
    await_status(host, "DLQ.t", { depth = 1 })
    recorder.open_gate(host, "fixed")
    api(host, "dlq/retry", { all = true })
    await(host, "b", { "x" })
    assert.same({ "x" }, recorder.seen(host, "a"))
    assert.same({ "/topic/t" }, host:column("SELECT DISTINCT destination FROM seen"))
  end)

  it("refuses a publisher for all subscriptions when one is full", function()
    local host = start({ a = on("t"), b = on("t", { deliveryActive = false }) },
      { destinations = { ["/topic/t"] = { maxDepth = 1 } } })
    host:send("/topic/t", "1")
    await(host, "a", { "1" })
    assert.error_matches(function() host:send("/topic/t", "2") end, "/subscription/b has reached")
    api(host, "resume", { listener = "b" })
    await_status(host, "/subscription/b", { depth = 0 })
    host:send("/topic/t", "3")
    await(host, "a", { "1", "3" })
    await(host, "b", { "1", "3" })
  end)
end)
