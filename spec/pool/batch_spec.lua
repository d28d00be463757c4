local Host = require("spec.support.host")
local listeners = require("spec.support.listeners")
local pretty = require("pl.pretty")
local recorder = require("spec.support.recorder")
local system = require("spec.support.system")

-- Each call logs its bodies, notes them in `seen`, and runs each message's `code` property.
local SOURCE = [[return {
  activationConfig = %s,
  migrations = { seen = "CREATE TABLE seen (n INTEGER PRIMARY KEY, body, count, grp)" },
  onMessages = function(messages, ctx)
    local bodies = {}
    for index, message in ipairs(messages) do
      bodies[index] = message.body
    end
    print("call <" .. table.concat(bodies, " ") .. ">")
    for _, message in ipairs(messages) do
      local code = load("local message, ctx, messages = ...; " .. (message.properties.code or ""))
      if code(message, ctx, messages) == nil then
        ctx.db:exec("INSERT INTO seen VALUES (NULL, ?, ?, ?)", message.body, message.deliveryCount, message.groupId)
      end
    end
  end,
}]]

local function source(activation)
  activation.destinationLookup, activation.redeliveryDelay = "q", activation.redeliveryDelay or 5
  activation.redeliveryMultiplier = 1
  return SOURCE:format(pretty.write(activation))
end

local function start(activation)
  return Host.start({ listeners = { sink = source(activation) } })
end

local function numbered(count, headers_of)
  local messages = {}
  for n = 1, count do
    messages[n] = { "q", tostring(n), headers_of and headers_of(n) }
  end
  return messages
end

-- A host whose listener finds all the messages waiting.
local function start_with(activation, messages)
  activation.deliveryActive = false
  local host = start(activation)
  host:send_all(messages)
  recorder.api(host, "resume", { listener = "sink" })
  return host
end

local function calls(host)
  local all = {}
  for bodies in host:log():gmatch("call <(.-)>") do
    all[#all + 1] = bodies
  end
  return all
end

local function await_calls(host, expected)
  host:eventually(function() assert.same(expected, calls(host)) end)
end

local function seen(host)
  recorder.await_status(host, "q", { depth = 0 })
  return host:column("SELECT body + 0 FROM seen ORDER BY n")
end

local function dead(host, count)
  local letters = {}
  for _, letter in ipairs(listeners.await(host, "DLQ.q", count)) do
    letters[letter.body] = letter.properties.deadLetterReason:gsub("^.*: ", "")
  end
  return letters
end

local function code_at(codes)
  return function(n) return { code = codes[n] } end
end

describe("onMessages #concurrent", function()
  it("takes up to batchSize at once, and the rest without waiting", function()
    local host = start_with({ batchSize = 3, maxSession = 1 }, numbered(7))
    await_calls(host, { "1 2 3", "4 5 6", "7" })
    assert.same({ 1, 2, 3, 4, 5, 6, 7 }, seen(host))
    assert.equal(7, host:listener("sink").acknowledged)
  end)

  it("waits for a batch to fill, through a reload and a kill, at no cost in attempts", function()
    local activation = { batchSize = 4, batchWait = "1h" }
    local host = start(activation)
    host:send_all(numbered(2))
    recorder.await_status(host, "q", { depth = 2, inFlight = 0, retrying = 0 })
    activation.timeout = "20s"
    host:write_listener("sink", source(activation))
    host:reload()
    host:send("q", "3")
    host:kill()
    host:restart()
    host:send_all({ { "q", "4" }, { "q", "5" } })
    await_calls(host, { "1 2 3 4" })
    recorder.await_status(host, "q", { depth = 1 })
    assert.equal(1, host:value("SELECT max(count) FROM seen"))
  end)

  it("runs what it has once the oldest has waited", function()
    local host = start({ batchWait = 200 })
    local code = [[assert(ctx.db:value("SELECT unixepoch('now') - strftime('%S') + strftime('%f')") * 1000
      >= message.timestamp + 198)]]
    host:send_all(numbered(2, code_at({ code })))
    assert.same({ 1, 2 }, seen(host))
    assert.same({ "1 2" }, calls(host))
  end)

  it("leaves waiting messages to a purge, to expiry, and to others when it is paused", function()
    local host = start({ batchSize = 3, batchWait = "1h" })
    host:send_all(numbered(2))
    assert.equal(2, recorder.api(host, "purge", { destination = "q" }).count)
    host:send("q", "3", { ttl = 20 })
    system.sleep(0.03)
    host:send_all({ { "q", "4" }, { "q", "5" } })
    recorder.api(host, "pause", { listener = "sink" })
    local received = host:command({ "receive", "q", "--limit", "2" })
    assert.equal("4\n5\n", received.stdout .. received.stderr)
    assert.same({}, calls(host))
  end)

  it("gives each batch one value of batchKey", function()
    local tenants = { "a", "b", "a", false, "b", "a", false, "a" }
    local host = start_with({ batchSize = 3, batchKey = "tenant", maxSession = 1 },
      numbered(#tenants, function(n) return { tenant = tenants[n] or nil } end))
    await_calls(host, { "1 3 6", "2 5", "4 7", "8" })
  end)

  it("keeps each message's own fields, and refuses one that outlives its call", function()
    local host = start_with({ batchSize = 2, maxSession = 1, maxDeliveries = 1 }, numbered(3, code_at({
      "message.properties.mine = 1; assert(messages[1].properties.mine and not messages[2].properties.mine)",
      "assert(message:json() == 2 and message.id ~= messages[1].id); kept = message",
      "return kept.body",
    })))
    assert.same({ 1, 2 }, seen(host))
    assert.same({ ["3"] = "message is valid only during the call that it was passed to" }, dead(host, 1))
  end)

  it("retries a failed batch whole", function()
    local host = start_with({ batchSize = 4, redeliveryDelay = 50 },
      numbered(4, code_at({ [3] = "assert(message.deliveryCount > 1)" })))
    assert.same({ 1, 2, 3, 4 }, seen(host))
    assert.same({ "1 2 3 4", "1 2 3 4" }, calls(host))
  end)

  for name, code in pairs({
    raises = "error('bad', 0)", rejects = "ctx:reject('bad')",
    ["loses the whole transaction"] = "pcall(ctx.db.exec, ctx.db, 'INSERT OR ROLLBACK INTO seen (n) VALUES (0), (0)')",
  }) do
    for _, most in ipairs({ 1, 3 }) do
      it(("dead-letters only the message that %s, with maxDeliveries %d"):format(name, most), function()
        local host = start_with({ maxDeliveries = most }, numbered(100, code_at({ [37] = code, [80] = code })))
        local letters = dead(host, 2)
        assert.truthy(letters["37"] and letters["80"])
        assert.equal(98, #seen(host))
        assert.equal(98, host:value("SELECT count(DISTINCT body) FROM seen"))
        assert.is_true(host:value("SELECT max(count) FROM seen") <= 2)
        assert.is_true(#calls(host) < 80)
      end)
    end
  end

  it("does not try every message alone while nothing succeeds", function()
    local host = start_with({}, numbered(100, function() return { code = "assert(message.deliveryCount > 3)" } end))
    assert.equal(100, #seen(host))
    assert.is_true(#calls(host) < 40)
  end)

  it("sets a rejected message aside, and goes on with the rest", function()
    local host = start_with({ batchSize = 3, maxSession = 1 }, numbered(6, code_at({
      [2] = "message:reject('no such customer'); return true",
      [4] = "message:reject('too old'); return true", [5] = "assert(message.deliveryCount > 1)",
    })))
    assert.same({ 1, 3, 5, 6 }, seen(host))
    assert.same({ ["2"] = "no such customer", ["4"] = "too old" }, dead(host, 2))
    assert.same({ "1 2 3", "4 5 6", "5 6" }, calls(host))
    assert.equal(2, host:listener("sink").deadLettered)
  end)

  it("snoozes all of them, and cannot reply", function()
    local host = start_with({ maxDeliveries = 1, maxSession = 1 }, numbered(2, code_at({
      "if not woken then woken = true; ctx:snooze(10) end", "ctx:reply('x')",
    })))
    assert.same({ 1 }, seen(host))
    assert.matches("send to each message's replyTo", dead(host, 1)["2"])
  end)

  it("leaves out a timer that is cancelled while it waits for its batch", function()
    local host = start({ batchSize = 3, batchWait = "1h" })
    host:write_listener("clock", listeners.probe({ destinationLookup = "clock" }))
    host:reload()
    host:send("q", "1")
    listeners.run(host, "clock", "ctx:schedule('a', 0, 'q', '2')")
    recorder.await_status(host, "q", { depth = 2 })
    listeners.run(host, "clock", "ctx:cancel('a'); ctx:schedule('b', 0, 'q', '3')")
    host:eventually(function() return host:destination("q").enqueued == 3 end)
    host:send("q", "4")
    await_calls(host, { "1 3 4" })
  end)

  it("counts as one call for a rate, and a key that backs off holds no other", function()
    local host = start_with({ batchSize = 3, rateLimit = "1/h", limitKey = "tenant" }, numbered(12, function(n)
      return { tenant = n % 3, code = n == 1 and "ctx:backOff('1h')" or nil }
    end))
    recorder.await_status(host, "q", { depth = 6, retrying = 3 })
    assert.same({ 2, 3, 5, 6, 8, 9 }, host:column("SELECT body + 0 FROM seen ORDER BY 1"))
    assert.equal(3, #calls(host))
  end)

  it("counts as one failure for a breaker, which then probes with one message", function()
    local host = start_with({ batchSize = 10, maxSession = 2, maxDeliveries = 3,
      circuitBreaker = { failures = 2, pause = 20 } },
      numbered(100, function() return { code = "assert(#ctx.db:peek('SELECT 1 FROM seen WHERE n = 0') == 1)" } end))
    host:eventually(function()
      local all = calls(host)
      return #all >= 6 and not all[6]:find(" ")
    end)
    host:query("INSERT INTO seen (n) VALUES (0)")
    recorder.await_status(host, "q", { depth = 0 })
    assert.equal(100, host:value("SELECT count(body) FROM seen"))
  end)

  it("finds the one message that crashes the host", function()
    local host = start({ maxDeliveries = 1, deliveryActive = false })
    host:send_all(numbered(20, code_at({ [12] = "require('ffi').cast('int *', 8)[0] = 1" })))
    host:write_listener("sink", source({ maxDeliveries = 1 }))
    host:signal("HUP")
    host:await_log("dead-lettered")
    assert.matches("SIGSEGV", dead(host, 1)["12"])
    assert.equal(19, #seen(host))
  end)

  for seed = 1, 3 do
    it("keeps order and handles each once through failures and kills, with seed " .. seed, function()
      math.randomseed(seed)
      local strict, doomed = seed == 1, 0
      local messages = numbered(1500, function()
        local roll = math.random(100)
        doomed = doomed + (roll <= 2 and 1 or 0)
        return {
          JMSXGroupID = math.random(4) > 1 and "g" .. math.random(5) or nil,
          tenant = math.random(2),
          code = ({ "error('never')", "message:reject('no'); return true", "assert(message.deliveryCount > 2)",
            "if math.random(2) == 1 then ctx:snooze(2) end" })[roll],
        }
      end)
      local host = start({ batchSize = 16, batchWait = 2, batchKey = seed == 3 and "tenant" or nil,
        maxSession = strict and 1 or 4, maxDeliveries = 5, redeliveryDelay = 1 })
      for first = 1, #messages, 500 do
        host:send_all({ unpack(messages, first, first + 499) })
        host:kill()
        host:restart()
      end
      assert.equal(#messages - doomed, #seen(host))
      assert.equal(#messages - doomed, host:value("SELECT count(DISTINCT body) FROM seen"))
      dead(host, doomed)
      assert.equal(0, host:value(([[SELECT count(*) FROM (SELECT body + 0 AS this,
        lag(body + 0) OVER (PARTITION BY %s ORDER BY n) AS before FROM seen WHERE %s) WHERE this <= before]])
        :format(strict and "1" or "grp", strict and "1" or "grp NOT NULL")))
    end)
  end
end)
