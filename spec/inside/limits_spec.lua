local now_ms = require("moonbean.native.process").wall_ms
local system = require("spec.support.system")
local testing = require("moonbean.testing")

-- It posts each body, and does what the reply says.
local CALLER = [[return {
  activationConfig = { destinationLookup = "q" },
  onMessage = function(message, ctx)
    local reply = assert(ctx.http:request({ url = "http://api.test/", method = "POST", body = message.body,
      headers = { attempt = tostring(message.deliveryCount) } }))
    if reply.status == 429 then return ctx:backOff(reply.headers["retry-after"]) end
    if reply.status == 202 then return ctx:snooze("1h") end
    if reply.status == 400 then return ctx:reject("bad") end
    assert(reply.status == 200, "the API is down")
  end,
}]]

--- Returns the host, and the calls that the API has had: `{ body, at, attempt, status }`.
local function start(activation, answer, source)
  local path, calls = system.temporary_directory() .. "/caller", {}
  system.write(path .. ".lua", source or CALLER)
  local host = testing.start(path, {
    activationConfig = activation,
    realTime = false,
    http = function(request)
      local call = { body = request.body, at = now_ms(), attempt = tonumber(request.headers.attempt) }
      calls[#calls + 1] = call
      local reply = answer and answer(call, calls) or {}
      call.status = reply.status or 200
      return reply
    end,
  })
  return host, calls
end

local function bodies(calls, status)
  local list = {}
  for _, call in ipairs(calls) do
    list[#list + 1] = (not status or call.status == status) and call.body or nil
  end
  return table.concat(list, " ")
end

-- A body's first letter is its key.
local function send(host, text, options)
  for body in text:gmatch("%S+") do
    local all = { properties = { tenant = body:match("^%a") } }
    for name, value in pairs(options or {}) do
      all[name] = value
    end
    host:send("q", body, all)
  end
end

local function holds(host)
  local list = {}
  for index, hold in ipairs(host:listener("caller").holds) do
    list[index] = hold.reason .. (hold.keys and " " .. hold.keys or "")
  end
  return table.concat(list, ", ")
end

local function refuse_once(body, retry_after)
  local refused
  return function(call)
    if call.body ~= body or refused then return {} end
    refused = true
    return { status = 429, headers = { ["Retry-After"] = retry_after } }
  end
end

describe("rateLimit", function()
  it("gets 1,000 orders through a sliding window of 10 a second, with no refusal and at 95% of it", function()
    local host, calls = start({ rateLimit = "10/s" }, function(call, all)
      return { status = all[#all - 10] and call.at - all[#all - 10].at < 1000 and 429 or 200 }
    end)
    for order = 1, 1000 do
      host:produce("q", tostring(order))
    end
    local advanced_ms = 0
    while #calls < 1000 and advanced_ms < 999 * 100 / 0.95 do
      host:advance("1s")
      advanced_ms = advanced_ms + 1000
    end
    assert.equal("", bodies(calls, 429))
    assert.equal(1000, host:listener("caller").acknowledged)
  end)

  it("spaces calls evenly, after a burst that builds up again", function()
    local host, calls = start({ rateLimit = "1/h", rateBurst = 3 })
    send(host, "1 2 3 4 5")
    assert.same({ "1 2 3", "rateLimit", "running" }, { bodies(calls), holds(host), host:listener("caller").state })
    assert.near(calls[1].at + 3600e3, host:listener("caller").holds[1].untilTime, 5000)
    host:advance("59m")
    assert.equal(3, #calls)
    host:advance("1m")
    assert.equal(4, #calls)
    host:advance("1d")
    assert.equal("", holds(host))
    send(host, "6 7 8 9")
    assert.equal("1 2 3 4 5 6 7 8", bodies(calls))
  end)

  it("counts retries, but not messages that have expired", function()
    local host, calls = start({ rateLimit = "1/m", maxSession = 1 }, function(call)
      return { status = call.body == "1" and call.attempt < 3 and 500 or 200 }
    end)
    send(host, "1")
    send(host, "2 3", { timeToLive = "2m" })
    send(host, "4")
    host:advance("150s")
    assert.equal("1 1 1", bodies(calls))
    host:advance("1m")
    assert.equal("1 1 1 4", bodies(calls))
  end)

  it("reads periods as people write them, and names what is wrong", function()
    for text, period_s in pairs({ ["2/m"] = 30, [" 120 / HOUR "] = 30, ["3/90s"] = 30, ["0.5/min"] = 120 }) do
      local host, calls = start({ rateLimit = text })
      send(host, "1 2 3")
      host:advance((period_s * 1.5) .. "s")
      assert.equal(2, #calls, text)
    end
    for problem, activation in pairs({
      ['rateLimit: expected calls in a period, such as "10/s"'] = { rateLimit = 10 },
      ['got "10/fortnight"'] = { rateLimit = "10/fortnight" },
      ["can be 0"] = { rateLimit = "0/s" },
      ["at least one in 366d"] = { rateLimit = "1/999d" },
      ["rateBurst: needs a rateLimit"] = { rateBurst = 2 },
      ["maxSessionPerKey: needs a limitKey"] = { maxSessionPerKey = 2 },
      ["limitKey: expected a property"] = { limitKey = "JMSPriority" },
      ["circuitBreaker.failure: unknown key"] = { circuitBreaker = { failure = 2 } },
      ["circuitBreaker.pause: expected at least 1ms"] = { circuitBreaker = { pause = 0 } },
    }) do
      assert.matches(problem, select(2, pcall(start, activation)), 1, true)
    end
  end)
end)

describe("limitKey", function()
  it("gives each value its own rate, and one to the messages that have none", function()
    local host, calls = start({ rateLimit = "1/m", limitKey = "tenant", maxSession = 1 })
    for _, some in ipairs({ "a1 a2 a3", "b1 b2", "1 2", "c1" }) do
      send(host, some)
      host:advance("1s")
    end
    assert.same({ "a1 b1 1 c1", "rateLimit 3" }, { bodies(calls), holds(host) })
    assert.equal("waiting", host:messages("q")[1].state)
    host:advance("150s")
    assert.same({ "a1 b1 1 c1 a2 b2 2 a3", "" }, { bodies(calls), holds(host) })
  end)

  it("takes a number and its text for one value, and a header for a key", function()
    local host, calls = start({ rateLimit = "1/m", limitKey = "n" })
    host:send("q", "typed", { properties = { n = 7 } })
    host:produce("q", "text", { n = "7" })
    assert.equal("typed", bodies(calls))
    host, calls = start({ rateLimit = "1/m", limitKey = "JMSXGroupID" })
    send(host, "1 2", { groupId = "g" })
    send(host, "3", { groupId = "h" })
    assert.equal("1 3", bodies(calls))
  end)

  it("keeps priority within a key, and a group's order across keys", function()
    local host, calls = start({ rateLimit = "1/m", limitKey = "tenant" })
    send(host, "a1 a2")
    send(host, "a3 b1", { groupId = "g" })
    send(host, "a4", { priority = 9 })
    send(host, "c1")
    assert.equal("a1 c1", bodies(calls))
    host:advance("1h")
    assert.equal("a1 c1 a4 a2 a3 b1", bodies(calls))
  end)

  it("gives each of many keys its messages by priority and then by age, one to a beat", function()
    math.randomseed(1)
    local host, calls = start({ rateLimit = "1/m", limitKey = "tenant", maxSession = 1 })
    local lines, longest = {}, 0
    for n = 1, 300 do
      local key, priority = math.random(40), math.random(3, 5)
      host:produce("q", key .. " " .. n, { tenant = key, priority = priority })
      -- A key's first message goes at once.
      local rank = lines[key] and (9 - priority) * 1000 + n or n - 1000
      lines[key] = lines[key] or {}
      table.insert(lines[key], rank)
      longest = math.max(longest, #lines[key])
    end
    host:advance(longest .. "m")
    local seen, last_at = {}, {}
    for _, call in ipairs(calls) do
      local key, n = call.body:match("(%d+) (%d+)")
      key = tonumber(key)
      assert.is_true(call.at - (last_at[key] or 0) >= 60e3)
      seen[key], last_at[key] = seen[key] or {}, call.at
      table.insert(seen[key], tonumber(n))
    end
    for _, line in pairs(lines) do
      table.sort(line)
      for index, rank in ipairs(line) do
        line[index] = rank % 1000
      end
    end
    assert.same(lines, seen)
  end)

  it("goes on past held messages that expire", function()
    local host, calls = start({ rateLimit = "1/m", limitKey = "tenant" })
    send(host, "a1")
    send(host, "a2 a3", { timeToLive = "30s", groupId = "g" })
    send(host, "a4")
    send(host, "b1", { groupId = "g" })
    host:advance("61s")
    assert.equal("a1 b1 a4", bodies(calls))
  end)

  it("with maxSessionPerKey = 1, holds a key behind its retry, and no other", function()
    local host, calls = start({ limitKey = "tenant", maxSessionPerKey = 1, redeliveryDelay = "1m" }, function(call)
      return { status = call.body == "a1" and call.attempt == 1 and 500 or 200 }
    end)
    send(host, "a1 a2 b1 a3 b2")
    assert.equal("a1 b1 b2", bodies(calls))
    host:advance("2m")
    assert.equal("a1 b1 b2 a1 a2 a3", bodies(calls))
  end)
end)

describe("ctx:backOff", function()
  it("holds the listener, costs no attempt, and resumes in order", function()
    local host, calls = start({ maxSession = 1 }, refuse_once("2", "120"))
    send(host, "1 2 3 4")
    local status = host:listener("caller")
    assert.same({ "1 2", "backOff", "held", 1 }, { bodies(calls), holds(host), status.state, status.snoozed })
    assert.near(calls[2].at + 120e3, status.holds[1].untilTime, 5000)
    host:advance("110s")
    assert.equal(2, #calls)
    host:advance("11s")
    assert.same({ "1 2 2 3 4", 1, "" }, { bodies(calls), calls[3].attempt, holds(host) })
  end)

  it("holds only the message's key, even for a strict listener", function()
    for _, sessions in ipairs({ 1, 4 }) do
      local activation = { limitKey = "tenant", maxSession = sessions, rateLimit = "1/s" }
      local host, calls = start(activation, refuse_once("a1", "60"))
      send(host, "a1 a2 b1 a3")
      assert.same({ "a1 b1", "backOff 1", "running" }, { bodies(calls), holds(host), host:listener("caller").state })
      host:advance("70s")
      assert.equal("a1 b1 a1 a2 a3", bodies(calls))
    end
  end)

  it("takes seconds, each form of date, and a duration", function()
    local function date(format, offset_s)
      return function() return os.date("!" .. format, math.floor(now_ms() / 1000) + 600 + (offset_s or 0)) end
    end
    for _, value in ipairs({
      "600", " 600\r\n", "599.5", "10m", date("%a, %d %b %Y %H:%M:%S GMT"), date("%A, %d-%b-%y %H:%M:%S GMT"),
      date("%a %b %e %H:%M:%S %Y"), date("%a, %d %b %Y %H:%M:%S +0200", 7200), date("%Y-%m-%dT%H:%M:%S.250Z"),
      date("%Y-%m-%dT%H:%M:%S-05:00", -18000),
    }) do
      local text = type(value) == "function" and value() or value
      local host, calls = start({}, refuse_once("1", text))
      send(host, "1")
      assert.near(calls[1].at + 600e3, host:listener("caller").holds[1].untilTime, 10e3, text)
    end
  end)

  it("waits a second for no value or a past date, not at all for 0, and fails on nonsense", function()
    for _, value in ipairs({ false, "", "Sun, 06 Nov 1994 08:49:37 GMT" }) do
      local host, calls = start({}, refuse_once("1", value or nil))
      send(host, "1")
      host:advance("2s")
      assert.is_true(calls[2].at - calls[1].at >= 1000)
    end
    local host, calls = start({}, refuse_once("1", "0"))
    send(host, "1")
    assert.equal("1 1", bodies(calls))
    host = start({}, refuse_once("1", "soon"))
    send(host, "1")
    assert.matches("not a Retry-After value", host:listener("caller").lastError, 1, true)
  end)

  it("outlasts its message", function()
    local host, calls = start({}, refuse_once("1", "600"))
    send(host, "1", { timeToLive = "1m" })
    send(host, "2")
    host:advance("9m")
    assert.same({ "1", 1 }, { bodies(calls), #host:messages("q") })
    host:advance("2m")
    assert.equal("1 2", bodies(calls))
  end)
end)

describe("circuitBreaker", function()
  local function outage(activation, orders, options)
    local api = { down = true }
    local host, calls = start(activation, function() return { status = api.down and 503 or 200 } end)
    for order = 1, orders do
      host:send("q", tostring(order), options)
    end
    return host, calls, api
  end

  for name, case in pairs({
    ["a backlog"] = { {}, 300 },
    ["many sessions"] = { { maxSession = 64 }, 300 },
    ["one message"] = { {}, 1 },
    ["a strict listener"] = { { maxSession = 1 }, 50 },
    ["one group"] = { {}, 50, { groupId = "g" } },
    ["keys"] = { { limitKey = "tenant", maxSessionPerKey = 1 }, 50 },
  }) do
    it("sits out two minutes with under 20 calls and no dead letter, and moves within a pause: " .. name, function()
      case[1].circuitBreaker = {}
      local host, calls, api = outage(unpack(case))
      host:advance("2m")
      local failed = #calls
      assert.is_true(failed >= 8 and failed < 20, failed)
      api.down = false
      host:advance("30s")
      assert.same({ case[2], "", {} }, { host:listener("caller").acknowledged, holds(host), host:deadLetters() })
      assert.equal(failed + case[2], #calls)
    end)
  end

  it("charges no attempt for a probe, however long the outage", function()
    local host, calls, api = outage({ circuitBreaker = { failures = 2, pause = "1m" }, maxDeliveries = 3 }, 1)
    host:advance("1h")
    assert.near(61, #calls, 1)
    assert.same({ "circuitBreaker", "held" }, { holds(host), host:listener("caller").state })
    api.down = false
    host:advance("1m")
    assert.same({ 200, 3 }, { calls[#calls].status, calls[#calls].attempt })
  end)

  it("counts only failures in a row, and neither rejections nor snoozes", function()
    local host = start({ circuitBreaker = { failures = 3 }, redeliveryDelay = "1h" }, function(call)
      return { status = tonumber(call.body) }
    end)
    send(host, "500 500 200 500 400 400 202 202 500")
    assert.equal("", holds(host))
    send(host, "500")
    assert.equal("circuitBreaker", holds(host))
  end)

  it("is not kept open by a message that can never succeed, and leaves snoozes alone", function()
    local down = true
    local activation = { circuitBreaker = { failures = 3, pause = "1m" }, redeliveryDelay = "30m" }
    local host, calls = start(activation, function(call)
      return { status = call.body == "later" and 202 or (down or call.body == "poison") and 500 or 200 }
    end)
    send(host, "later poison 1 2")
    down = false
    host:advance("150s")
    assert.same({ "1 2", "later", "" }, { bodies(calls, 200), bodies(calls, 202), holds(host) })
  end)

  it("closes without ending a back-off or the rate", function()
    local replies = { { status = 500 }, { status = 429, headers = { ["Retry-After"] = "3600" } } }
    local activation = { circuitBreaker = { failures = 1, pause = "1m" }, limitKey = "tenant", redeliveryDelay = "1d",
      rateLimit = "1/10m" }
    local host, calls = start(activation, function() return table.remove(replies, 1) end)
    send(host, "a1 b1 c1 c2")
    host:advance("2m")
    assert.same({ "a1 b1 c1", "backOff 1, rateLimit 2" }, { bodies(calls), holds(host) })
  end)
end)

describe("a batch", function()
  local BATCHER = CALLER:gsub("onMessage = function%(message, ctx%)", [[onMessages = function(messages, ctx)
    local message = { body = "", deliveryCount = messages[1].deliveryCount }
    for _, each in ipairs(messages) do message.body = message.body .. each.body end]])

  it("is one call for the rate, and holds one key, which it backs off as a whole", function()
    local activation = { rateLimit = "1/m", limitKey = "tenant", batchSize = 3, maxSession = 1 }
    local host, calls = start(activation, refuse_once("a2a3a4", "600"), BATCHER)
    send(host, "a1 b1 a2 a3 b2 a4 a5 b3")
    host:advance("5m")
    assert.same({ "a1 b1 a2a3a4 b2b3", "backOff 1" }, { bodies(calls), holds(host) })
    host:advance("10m")
    assert.equal("a1 b1 b2b3 a2a3a4 a5", bodies(calls, 200))
  end)

  it("does not open the breaker by its search for a guilty message", function()
    local host = start({ circuitBreaker = { failures = 3 }, batchSize = 64, batchWait = "1m" }, function(call)
      return { status = call.body:find("x") and 500 or 200 }
    end, BATCHER)
    send(host, "x " .. ("1 "):rep(63))
    host:advance("1500ms")
    assert.equal(63, host:listener("caller").acknowledged)
  end)

  it("sits out an outage with under 20 calls and no dead letter", function()
    local down = true
    local host, calls = start({ circuitBreaker = true, batchSize = 50, batchWait = "1s" }, function()
      return { status = down and 503 or 200 }
    end, BATCHER)
    send(host, ("1 "):rep(120))
    host:advance("2m")
    assert.is_true(#calls < 20, #calls)
    down = false
    host:advance("32s")
    assert.same({ 120, {} }, { host:listener("caller").acknowledged, host:deadLetters() })
  end)
end)

describe("retryNow", function()
  it("brings retries and snoozes forward with their attempts, but not delayed messages", function()
    local mended = false
    local host, calls = start({ redeliveryDelay = "1h" }, function(call)
      return { status = mended and 200 or tonumber(call.body) }
    end)
    send(host, "500", { groupId = "g" })
    send(host, "202")
    send(host, "200", { deliveryDelay = "1h" })
    mended = true
    host:retryNow("q")
    local attempts = { [calls[3].body] = calls[3].attempt, [calls[4].body] = calls[4].attempt }
    assert.same({ { ["500"] = 2, ["202"] = 1 }, 4 }, { attempts, #calls })
  end)

  it("ends a back-off and has the breaker probe, but keeps to the rate", function()
    local host, calls = start({ maxSession = 1, rateLimit = "1/m", rateBurst = 2 }, refuse_once("1", "3600"))
    send(host, "1 2")
    host:retryNow("q")
    assert.same({ "1 1", "rateLimit" }, { bodies(calls), holds(host) })
    host, calls = start({ circuitBreaker = { failures = 1, pause = "1h" } }, function(_, all)
      return { status = #all == 1 and 500 or 200 }
    end)
    send(host, "1 2")
    host:retryNow("q")
    assert.same({ 3, "" }, { #calls, holds(host) })
  end)
end)
