-- Limits on a running host. spec/inside/limits_spec.lua has what needs a clock that can be moved.
local Host = require("spec.support.host")
local caller = require("spec.support.caller")
local recorder = require("spec.support.recorder")

local await_calls, await_holds = caller.await_calls, caller.await_holds
local messages, switch = caller.messages, caller.switch

local function start(activation, files, config)
  return Host.start({ listeners = { caller = caller.source(activation) }, files = files, config = config })
end

local function redeploy(host, activation)
  host:write_listener("caller", caller.source(activation))
  host:reload()
end

local function await_seen(host, count)
  host:eventually(function() return host:value("SELECT count(*) FROM seen") == count end)
end

local function metric(host, name, reason)
  local pattern = ('\nmoonbean_listener_%s{listener="caller",reason="%s"} (%%S+)'):format(name, reason)
  return tonumber(select(2, host:request("GET", "/metrics")):match(pattern))
end

-- Through a reload that replaces the listener, a stop, and a kill.
local function assert_lasts(host, activation, holds)
  local until_time, calls = await_holds(host, holds).holds[1].untilTime, caller.calls(host)
  activation.timeout = "1m"
  for _, disturb in ipairs({
    function() redeploy(host, activation) end,
    function() host:restart() end,
    function()
      host:kill()
      host:restart()
    end,
  }) do
    disturb()
    assert.near(until_time, await_holds(host, holds).holds[1].untilTime, 100)
    assert.same(calls, caller.calls(host))
  end
end

describe("holds #concurrent", function()
  it("keeps a back-off through reloads and restarts, shows it everywhere, and ends it on retry-now", function()
    local activation = { maxSession = 1 }
    local host = start(activation, { ["wait."] = "3600" })
    host:send_all(messages("1 2"))
    assert_lasts(host, activation, "backOff")
    local status = host:listener("caller")
    assert.equal("held", status.state)
    assert.near(os.time() + 3600, status.holds[1].untilTime / 1000, 60)
    assert.same({ 1, 0 }, { metric(host, "held", "backOff"), metric(host, "held", "circuitBreaker") })
    assert.near(status.holds[1].untilTime / 1000, metric(host, "held_until_seconds", "backOff"), 0.1)
    local text = host:command({ "status" }).stdout
    assert.matches("caller +held +backOff for 59m", text)
    assert.matches("caller is backing off until %d+%-%d+%-%d+T[%d:]+Z; moonbean retry%-now /queue/q ends that", text)
    switch(host, "wait.")
    assert.equal("brought forward 1 message in q\n", host:command({ "retry-now", "q" }).stdout)
    await_seen(host, 2)
    await_holds(host:restart(), "")
    await_calls(host, "1 1 2")
  end)

  it("keeps a key's back-off and each key's rate, and applies a higher rate at once", function()
    local activation = { limitKey = "tenant", rateLimit = "1/h", maxSession = 1 }
    local host = start(activation, { ["wait.a"] = "7200" })
    host:send_all(messages("a1 a2 b1 b2"))
    await_seen(host, 1)
    assert_lasts(host, activation, "backOff 1, rateLimit 1")
    assert.same({ 0, 1 }, { metric(host, "held", "backOff"), metric(host, "held_keys", "backOff") })
    host:send_all(messages("c1"))
    await_calls(host, "a1 b1 c1")
    redeploy(host, { limitKey = "tenant", rateLimit = "100/s", maxSession = 1 })
    await_calls(host, "a1 b1 c1 b2")
    await_holds(host, "backOff 1")
  end)

  it("keeps an open breaker, and lets go when the listener no longer has one", function()
    local activation = { circuitBreaker = { failures = 2, pause = "1h" }, redeliveryDelay = "1h" }
    local host = start(activation, { down = "" })
    host:send_all(messages("1 2"))
    host:await_log("2 calls in a row have failed")
    recorder.await_status(host, "q", { retrying = 2 })
    host:send_all(messages("3"))
    assert_lasts(host, activation, "circuitBreaker")
    assert.matches("caller is held by its circuit breaker, which tries a message at", host:command({ "status" }).stdout)
    switch(host, "down")
    redeploy(host, { circuitBreaker = false })
    await_seen(host, 3)
  end)

  it("leaves a pause in place when the breaker closes, and a breaker when the pause ends", function()
    local host = start({ circuitBreaker = { failures = 1, pause = "1h" } }, { down = "" })
    host:send_all(messages("1", { sleep = 500 }))
    await_holds(host, "circuitBreaker")
    recorder.api(host, "pause", { listener = "caller" })
    assert.equal("paused", await_holds(host, "paused, circuitBreaker").state)
    recorder.api(host, "resume", { listener = "caller" })
    assert.equal("held", await_holds(host, "circuitBreaker").state)
    switch(host, "down")
    host:json({ "retry-now", "q" })
    host:eventually(function() return #caller.calls(host) >= 3 end)
    recorder.api(host, "pause", { listener = "caller" })
    host:send_all(messages("2"))
    await_holds(host, "paused")
    host:json({ "retry-now", "q" })
    await_seen(host, 1)
    assert.same({ "paused", 1 }, { await_holds(host, "paused").state, host:depth("q") })
  end)

  it("names a full destination beside the other reasons", function()
    local host = start({ rateLimit = "1/h", rateBurst = 2, maxSession = 1 }, {},
      { destinations = { out = { maxDepth = 1 } } })
    host:send_all(messages("1 2 3", { forward = "out" }))
    assert.equal("/queue/out", await_holds(host, "fullDestination, rateLimit").holds[1].cause)
    host:json({ "purge", "out" })
    await_holds(host, "rateLimit")
    await_calls(host, "1 2")
  end)

  it("runs at most maxSessionPerKey calls of a key at once, and other keys beside them", function()
    local host = start({ limitKey = "tenant", maxSessionPerKey = 2, maxSession = 8 })
    host:send_all(messages(("a "):rep(30) .. ("b "):rep(30), { sleep = 20 }))
    await_seen(host, 60)
    local running, most, most_of_all = { a = 0, b = 0 }, { a = 0, b = 0 }, 0
    for _, line in ipairs(caller.calls(host)) do
      local key = line:sub(-1)
      running[key] = running[key] + (line == key and 1 or -1)
      most[key], most_of_all = math.max(most[key], running[key]), math.max(most_of_all, running.a + running.b)
    end
    assert.same({ { a = 2, b = 2 }, 4 }, { most, most_of_all })
  end)

  it("gets past a held key's backlog with no write for it, and then drains it in order", function()
    local host = start({ limitKey = "tenant", maxSession = 1, deliveryActive = false }, { ["wait.a"] = "3600" })
    local backlog = {}
    for n = 1, 5000 do
      backlog[n] = "a" .. n
    end
    host:send_all(messages(table.concat(backlog, " ") .. " b1"))
    recorder.api(host, "resume", { listener = "caller" })
    await_calls(host, "a1 b1")
    recorder.await_status(host, "q", { depth = 5000, retrying = 1, inFlight = 0 })
    assert.equal(1, host:value("SELECT count(*) FROM moonbean_retries"))
    switch(host, "wait.a")
    host:json({ "retry-now", "q" })
    await_seen(host, 5001)
    assert.same(backlog, host:column("SELECT body FROM seen WHERE body <> 'b1' AND attempt = 1 ORDER BY rowid"))
  end)

  it("leaves a held key's messages to another listener, and to a purge", function()
    local host = start({ limitKey = "tenant", maxSession = 1 }, { ["wait.a"] = "3600" })
    host:send_all(messages("a1 a2 a3 b1 a4", { JMSXGroupID = "g" }))
    await_holds(host, "backOff 1")
    host:json({ "purge", "q", "--limit", "2" })
    host:write_listener("other", "return { activationConfig = { destinationLookup = 'q', messageSelector = "
      .. [["tenant = 'a'" }, onMessage = function() end }]])
    host:reload()
    recorder.await_status(host, "q", { depth = 0 })
    await_calls(host, "a1 b1")
  end)

  it("brings forward thousands of retries, of every subscription to a topic", function()
    local activation = { destinationLookup = "/topic/news.*", redeliveryDelay = "1h" }
    local host = Host.start({ listeners = recorder.listeners({ one = activation, two = activation }) })
    local sends = {}
    for n = 1, 1500 do
      sends[n] = { "/topic/news.a", tostring(n), { fail = 1 } }
    end
    host:send_all(sends)
    recorder.await_status(host, "/subscription/one", { retrying = 1500, inFlight = 0 })
    recorder.await_status(host, "/subscription/two", { retrying = 1500, inFlight = 0 })
    assert.equal(3000, host:json({ "retry-now", "/topic/news.*" }).count)
    host:eventually(function() return host:value("SELECT count(*) FROM seen WHERE count = 2") == 3000 end)
    assert.matches("there is no /queue/absent", host:command({ "retry-now", "absent" }).stderr)
  end)

  it("deletes the rows of holds that have ended", function()
    local host = start({ limitKey = "tenant" }, { ["wait.a"] = "0.005" })
    host:send_all(messages("a1"))
    host:eventually(function() return #caller.calls(host) > 20 end)
    assert.is_true(host:value("SELECT count(*) FROM moonbean_values WHERE key GLOB 'holds/*'") <= 2)
  end)
end)
