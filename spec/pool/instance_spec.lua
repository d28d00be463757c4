local Host = require("spec.support.host")
local listeners = require("spec.support.listeners")

local function repeated(count, queue, body)
  local messages = {}
  for index = 1, count do
    messages[index] = { queue, body or tostring(index) }
  end
  return messages
end

-- Each instance notes its start and its stop, under a number of its own.
local function lifecycle(version, activation, body)
  activation.destinationLookup = "work"
  return ("local version, self = %q, math.random(2 ^ 40)\n"):format(version) .. listeners.script(activation, body, [[
    migrations = { events = "CREATE TABLE events (event, version, instance)" },
    onStart = function(ctx)
      assert(not io.open("broken"), "cannot start")
      ctx.db:exec("INSERT INTO events VALUES ('start', ?, ?)", version, self)
    end,
    onStop = function(ctx) ctx.db:exec("INSERT INTO events VALUES ('stop', ?, ?)", version, self) end]])
end

local function events(host)
  return host:column("SELECT event || ' ' || version FROM events ORDER BY rowid")
end

local WAIT = "while not io.open('go') do ctx:sleep(5) end "
local HANDLED = "ctx.db:exec(\"INSERT INTO events VALUES ('handled', ?, ?)\", version, self)"

describe("instances #concurrent", function()
  it("are made on demand up to maxSession, and each starts and stops once", function()
    local host = Host.start({ listeners = { work = lifecycle("v1", { maxSession = 3 }, WAIT) } })
    assert.same({ "start v1" }, events(host))
    host:send_all(repeated(10, "work"))
    host:eventually(function() return host:listener("work").instances == 3 end)
    assert.same({ 3, 3 }, { host:listener("work").busy, host:destination("work").inFlight })
    host:write("go", "")
    host:eventually(function() return host:listener("work").acknowledged == 10 end)
    host:stop()
    assert.same({ "start,stop", "start,stop", "start,stop" },
      host:column("SELECT group_concat(event) FROM events GROUP BY instance"))
  end)

  it("come from the source as it was deployed, whatever is on disk now", function()
    local host = Host.start({ listeners = {
      work = listeners.script({ destinationLookup = "work" }, WAIT .. "ctx:send('seen', require('shop.prices'))"),
      ["lib/shop/prices"] = "return 'old'",
    } })
    host:write_listener("work", "error('edited')")
    host:write_listener("lib/shop/prices", "return 'new'")
    host:send_all(repeated(4, "work"))
    host:eventually(function() return host:listener("work").instances == 4 end)
    host:write("go", "")
    for _, message in ipairs(listeners.await(host, "seen", 4)) do
      assert.equal("old", message.body)
    end
  end)

  it("share no globals with another listener's", function()
    local host = Host.start({ listeners = {
      a = listeners.probe({ destinationLookup = "a", maxSession = 1 }),
      b = listeners.probe({ destinationLookup = "b" }),
    } })
    listeners.run(host, "a", "mine = 1; string.upper = nil")
    assert.equal(1, listeners.run(host, "a", "return mine"))
    assert.equal("NIL", listeners.run(host, "b", "return tostring(mine):upper()"))
  end)

  it("cost a message no attempt when they cannot start", function()
    local host = Host.start({ listeners = { work = lifecycle("v1", { maxDeliveries = 1 }, WAIT) } })
    host:write("broken", "")
    host:send_all(repeated(3, "work"))
    host:await_log("cannot start another instance")
    host:write("go", "")
    host:eventually(function() return host:listener("work").acknowledged == 3 end)
    assert.equal(0, host:depth("DLQ.work"))
    assert.matches("cannot start", host:listener("work").lastError)
  end)

  it("are drained, then replaced, then stopped at a reload", function()
    local host = Host.start({ listeners = { work = lifecycle("v1", { maxSession = 1 }, WAIT .. HANDLED) } })
    host:send_all(repeated(2, "work"))
    host:eventually(function() return host:destination("work").inFlight == 1 end)
    host:write_listener("work", lifecycle("v2", { maxSession = 1 }, HANDLED))
    host:signal("HUP")
    host:eventually(function() return host:listener("work").state == "draining" end)
    host:write("go", "")
    host:eventually(function() return #events(host) == 5 end)
    local seen = events(host)
    assert.same({ "start v1", "handled v1", "start v2" }, { unpack(seen, 1, 3) })
    assert.same({ "handled v2", "stop v1" }, seen[4] < seen[5] and { seen[4], seen[5] } or { seen[5], seen[4] })
  end)

  it("go on when a new version cannot load or start", function()
    local host = Host.start({ listeners = { work = listeners.probe({ destinationLookup = "work" }) } })
    local function starting(code)
      return listeners.script({ destinationLookup = "work", timeout = 200, memoryLimit = "4MiB" }, "error('new')",
        "onStart = function(ctx) ctx:send('undone', ''); " .. code .. " end")
    end
    for source, expected in pairs({
      [starting("error('no')")] = "work.lua:1: no",
      [starting("while true do end")] = "onStart ran past its timeout of 200 ms",
      [starting("local _ = ('x'):rep(1e7)")] = "onStart went past its memoryLimit",
      [starting("ctx:reject('x')")] = "only in onMessage",
      ["big = ('x'):rep(1e7)\n" .. starting("")] = "more than its memoryLimit",
      ["local t = {}; for i = 1, 1e9 do t[i] = ('x'):rep(1e7) .. i end"] = "script went past its memoryLimit",
      ["require('missing')"] = "no module 'missing' in the listeners' lib directory",
    }) do
      host:write_listener("work", source)
      assert.matches(expected, host:reload(), 1, true)
      assert.equal(1, listeners.run(host, "work", "return 1"))
    end
    assert.equal(0, host:depth("undone"))
  end)
end)

describe("the pool's threads #concurrent", function()
  for how, code in pairs({ blocks = WAIT, computes = "repeat until io.open('go')" }) do
    it("serve other listeners while one " .. how, function()
      local host = Host.start({ listeners = {
        slow = listeners.script({ destinationLookup = "slow", maxSession = 2 }, code),
        quick = listeners.script({ destinationLookup = "quick" }, ""),
      } })
      host:send_all(repeated(5, "slow"))
      host:send_all(repeated(2000, "quick"))
      host:eventually(function() return host:depth("quick") == 0 and host:listener("slow").instances == 2 end)
      assert.equal(5, host:depth("slow"))
      host:write("go", "")
      host:eventually(function() return host:depth("slow") == 0 end)
    end)
  end

  it("block in 64 instances at once", function()
    local host = Host.start({ listeners = {
      wide = listeners.script({ destinationLookup = "wide", maxSession = 64 }, WAIT),
    } })
    host:send_all(repeated(100, "wide"))
    host:eventually(function() return host:listener("wide").instances == 64 end)
    host:write("go", "")
    host:eventually(function() return host:listener("wide").acknowledged == 100 end)
  end)

  it("handle each message once, through a seeded mix of quick, slow and failing calls and reloads", function()
    local function script(queue, sessions, version)
      return listeners.script({ destinationLookup = queue, maxSession = sessions, redeliveryDelay = 1 }, [[
        local job = message:json()
        if job.roll < 0.01 then ctx:sleep(2) end
        for _ = 1, job.roll > 0.98 and 1e6 or 0 do end
        ctx.db:exec("INSERT INTO done VALUES (?, ?)", message.destination, job.id)
        if job.roll > 0.5 and job.roll < 0.52 and not message.redelivered then error("once") end -- ]] .. version,
        "migrations = { done = 'CREATE TABLE done (queue, id)' }")
    end
    local sessions = { a = 1, b = 4, c = 16 }
    local host = Host.start()
    math.randomseed(5)
    for round = 0, 5 do
      local messages = {}
      for queue, count in pairs(sessions) do
        host:write_listener(queue, script(queue, count, round))
        for index = 1, 300 do
          table.insert(messages, { queue, { id = round * 300 + index, roll = math.random() } })
        end
      end
      host:send_all(messages)
      host:reload()
    end
    host:eventually(function() return host:depth("a") + host:depth("b") + host:depth("c") == 0 end, 60)
    assert.same({ { rows = 5400, different = 5400, disordered = 0 } }, host:query([[
      SELECT count(*) AS rows, count(DISTINCT queue || id) AS different, (SELECT count(*) FROM
        (SELECT id, row_number() OVER (ORDER BY rowid) AS place FROM done WHERE queue = '/queue/a') WHERE id != place)
        AS disordered FROM done]]))
  end)
end)
