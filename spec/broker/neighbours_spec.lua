-- What one listener or consumer does must not hold up the others, or its own other messages.
local Host = require("spec.support.host")
local recorder = require("spec.support.recorder")
local stomp = require("spec.support.stomp")

local api, await_status = recorder.api, recorder.await_status

local function listener(destination, activation, handler)
  return ([[return {
    activationConfig = { destinationLookup = %q, %s },
    migrations = { calls = "CREATE TABLE calls (n INTEGER PRIMARY KEY, body, grp)" },
    onMessage = function(message, ctx) %s end,
  }]]):format(destination, activation, handler)
end

local function send_many(host, destination, count, body, headers)
  local messages = {}
  for number = 1, count do
    messages[number] = { destination, body or tostring(number), headers and headers(number) }
  end
  host:send_all(messages)
end

describe("a sender whose destination is full #concurrent", function()
  local bounded = { destinations = { a = { maxDepth = 1000 }, b = { maxDepth = 10 } } }

  for mode, activation in pairs({ REQUIRED = "", NOT_SUPPORTED = 'transactionAttribute = "NOT_SUPPORTED"' }) do
    it("commits under " .. mode .. ", waits for room, and runs each call once", function()
      local host = Host.start({ config = bounded, listeners = {
        a = listener("a", "maxSession = 1," .. activation,
          'print("called"); ctx:sleep(1); ctx:send("b", message.body)'),
      } })
      send_many(host, "a", 100)
      await_status(host, "a", { depth = 89, inFlight = 0, waitingForRoomIn = "/queue/b" })
      assert.equal(11, host:depth("b"))
      local consumer = stomp.connect(host)
      consumer:subscribe("b")
      for number = 1, 100 do
        assert.equal(tostring(number), consumer:message().body)
      end
      await_status(host, "a", { depth = 0, failed = 0 })
      assert.equal(100, select(2, host:log():gsub("called", "")))
      assert.equal(0, host:listener("a").snoozed)
    end)
  end

  it("commits more sends than the destination could ever hold", function()
    local host = Host.start({ config = bounded, listeners = {
      a = listener("a", "", 'for n = 1, 11 do ctx:send("b", tostring(n)) end'),
    } })
    host:send("a")
    await_status(host, "b", { depth = 11 })
    await_status(host, "a", { depth = 0, acknowledged = 1 })
  end)

  for way, make_room in pairs({
    ["a purge"] = function(host) api(host, "purge", { destination = "b" }) end,
    ["a higher maxDepth"] = function(host)
      host:configure({ destinations = { b = { maxDepth = 100 } } })
      host:reload()
    end,
  }) do
    it("goes on after " .. way, function()
      local host = Host.start({ config = bounded, listeners = {
        a = listener("a", "maxSession = 1", 'ctx:send("b", message.body)'),
      } })
      send_many(host, "a", 15)
      await_status(host, "a", { depth = 4, waitingForRoomIn = "/queue/b" })
      make_room(host)
      await_status(host, "a", { depth = 0 })
    end)
  end

  it("waits for the one subscription of a topic that is full", function()
    local host = Host.start({ config = { destinations = { ["/topic/t"] = { maxDepth = 5 } } }, listeners = {
      a = listener("a", "maxSession = 1", 'ctx:send("/topic/t", message.body)'),
      slow = listener("/topic/t", "deliveryActive = false", ""),
    } })
    send_many(host, "a", 20)
    await_status(host, "a", { depth = 14, waitingForRoomIn = "/subscription/slow" })
    api(host, "resume", { listener = "slow" })
    await_status(host, "/subscription/slow", { acknowledged = 20 })
  end)

  it("does not deadlock in a cycle of full queues, or on its own", function()
    local function halve(from, to)
      return listener(from, "", ([[local n = tonumber(message.body)
        for _ = 1, n > 0 and 2 or 0 do ctx:send(%q, tostring(n - 1)) end]]):format(to))
    end
    local small = { maxDepth = 2 }
    local host = Host.start({
      config = { destinations = { a = small, b = small, c = small, own = small } },
      listeners = { a = halve("a", "b"), b = halve("b", "c"), c = halve("c", "a"), own = halve("own", "own") },
    })
    host:send_all({ { "a", "8" }, { "own", "8" } })
    await_status(host, "own", { depth = 0, acknowledged = 511 })
    await_status(host, "c", { depth = 0, acknowledged = 4 + 32 + 256 })
  end)
end)

describe("messages that poll and snooze #concurrent", function()
  local POLL = [[
    if message.body == "wait" and #ctx.db:peek("SELECT 1 FROM calls WHERE body = 'open'") == 0 then
      print("call wait")
      return ctx:snooze(0)
    end
    print("call " .. message.body)
    ctx.db:exec("INSERT INTO calls VALUES (NULL, ?, ?)", message.body, message.groupId)]]

  for kind, headers in pairs({
    ungrouped = function() end,
    ["each in a group"] = function(number) return { JMSXGroupID = number } end,
  }) do
    it("leave new messages at least half of the calls: " .. kind, function()
      local host = Host.start({ listeners = { a = listener("a", "", POLL) } })
      send_many(host, "a", 100, "wait", headers)
      await_status(host, "a", { retrying = 100 })
      api(host, "pause", { listener = "a" })
      host:eventually(function() return host:listener("a").busy == 0 end)
      send_many(host, "a", 200, "new")
      local before = #host:log()
      api(host, "resume", { listener = "a" })
      await_status(host, "a", { acknowledged = 200 })
      api(host, "pause", { listener = "a" })
      local until_the_last = host:log():sub(before):match("^.*call new")
      -- The other instances may each have a call of their own under way.
      assert.is_true(select(2, until_the_last:gsub("call wait", "")) <= 200 + 4)
    end)
  end

  it("keep the rest of their groups behind them", function()
    local host = Host.start({ listeners = { a = listener("a", "", POLL) } })
    local function group(number) return { JMSXGroupID = number } end
    send_many(host, "a", 50, "wait", group)
    await_status(host, "a", { retrying = 50 })
    send_many(host, "a", 50, "after", group)
    send_many(host, "a", 300, "new")
    await_status(host, "a", { acknowledged = 300 })
    host:send("a", "open")
    await_status(host, "a", { depth = 0 })
    assert.equal(50, host:value([[SELECT count(*) FROM calls AS first JOIN calls AS second USING (grp)
      WHERE first.body = 'wait' AND second.body = 'after' AND first.n < second.n]]))
  end)

  it("leave other retries their turn", function()
    local host = Host.start({ listeners = {
      a = listener("a", "redeliveryDelay = 1", 'assert(message.body == "wait" or message.redelivered)' .. POLL),
    } })
    send_many(host, "a", 300, "wait")
    send_many(host, "a", 10, "new")
    await_status(host, "a", { acknowledged = 10 })
  end)
end)

describe("a selective remote consumer", function()
  local function start_with_sparse(count)
    local host, body = Host.start(), ("x"):rep(1300)
    send_many(host, "q", count, body, function(number) return { k = number % 64, n = number, ttl = 3600000 } end)
    return host:restart()
  end

  local function take_sparse(host, count)
    local client, taken = stomp.connect(host), {}
    client:subscribe("q", { ack = "client-individual", ["prefetch-count"] = 0, selector = "k = '0'" })
    for number = 1, count do
      taken[number] = client:message()
    end
    return client, taken
  end

  it("holds memory only for what it has not acknowledged #resources", function()
    local host = start_with_sparse(64 * 500)
    local before_kib = host.process:figure("VmRSS")
    take_sparse(host, 500)
    assert.is_true(host.process:figure("VmRSS") - before_kib < 12 * 1024, "the backlog is 45 MB")
  end)

  it("can settle those messages while others browse, take and purge their neighbours #concurrent", function()
    local host = start_with_sparse(64 * 20)
    local client, taken = take_sparse(host, 20)
    local browsed = api(host, "browse", { destination = "q", selector = "k = '0'" }).messages
    assert.same({ 20, "in flight" }, { #browsed, browsed[20].state })
    for number = 1, 10 do
      client:ack(taken[number])
    end
    local other = stomp.connect(host)
    other:subscribe("q", { selector = "k = '1'" })
    for number = 0, 19 do
      assert.equal(tostring(number * 64 + 1), other:message().headers.n)
    end
    await_status(host, "q", { depth = 64 * 20 - 30, inFlight = 10 })
    assert.equal(62 * 20, api(host, "purge", { destination = "q" }).count)
    await_status(host:restart(), "q", { depth = 10 })
    for number, message in ipairs(select(2, take_sparse(host, 10))) do
      assert.same({ taken[number + 10].headers.n, taken[number + 10].body }, { message.headers.n, message.body })
    end
  end)
end)
