local Host = require("spec.support.host")
local listeners = require("spec.support.listeners")
local socket = require("socket")

local TABLES = [[migrations = { tables = [=[
  CREATE TABLE work (name TEXT, attempt INTEGER);
  CREATE TABLE taken (id INTEGER PRIMARY KEY);
  CREATE TABLE strict_taken (id INTEGER PRIMARY KEY ON CONFLICT ROLLBACK);
  CREATE TABLE guarded (id);
  CREATE TABLE children (parent REFERENCES taken DEFERRABLE INITIALLY DEFERRED);
  CREATE TRIGGER guard BEFORE INSERT ON guarded BEGIN SELECT RAISE(ROLLBACK, 'the guard says no'); END;
  INSERT INTO taken VALUES (1);
  INSERT INTO strict_taken VALUES (1);
]=] }]]

-- Every message writes a row and sends a message. The culprit's body is code that runs next.
local HANDLER = [[
  local name = message.properties.name
  if message.properties.early then assert(load("local ctx = ...; " .. message.body, "=culprit"))(ctx) end
  ctx.db:exec("INSERT INTO work VALUES (?, ?)", name, message.deliveryCount)
  ctx:send("echoes", name)
  if name == "culprit" then assert(load("local ctx = ...; " .. message.body, "=culprit"))(ctx) end
]]

local ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "
local NEIGHBOURS = 40

local function sql(text)
  return ("pcall(ctx.db.exec, ctx.db, %q); pcall(ctx.db.exec, ctx.db, 'INSERT INTO work VALUES (0, 0)')"):format(text)
end

-- `brief` cases run into a deadline, so they go to a listener whose deadlines are short.
local CASES = {
  { "an endless loop", "while true do end", "onMessage ran past its timeout of 250 ms", brief = true, early = true },
  { "an endless loop with the writer", "while true do end", "past its writerTimeout of 150 ms", brief = true },
  { "a loop under pcall", "while true do pcall(function() while true do end end) end", "writerTimeout", brief = true },
  { "a loop in a coroutine", "repeat coroutine.resume(coroutine.create(function() while true do end end)) until false",
    "writerTimeout", brief = true },
  { "a sleep past the timeout", "pcall(ctx.sleep, ctx, '1h')", "timeout of 250 ms", brief = true, early = true },
  { "a runaway query", sql(ENDLESS .. "SELECT count(*) FROM n"), "writerTimeout", brief = true },
  { "a runaway peek", ("ctx.db:peek(%q)"):format(ENDLESS .. "SELECT count(*) FROM n"), "timeout of 250 ms",
    brief = true, early = true },
  { "a runaway write", sql(ENDLESS .. "INSERT INTO work SELECT i, i FROM n WHERE i % 1000 = 0"), "writerTimeout",
    brief = true },
  { "a memory bomb", "local t = {}; while true do t[#t + 1] = { #t } end", "past its memoryLimit of 8388608 bytes" },
  { "a memory bomb under pcall", "repeat pcall(string.rep, 'x', 2 ^ 30) until false", "memoryLimit" },
  { "a memory bomb in a global", "hoard = {}; for i = 1, 1e9 do hoard[i] = ('x'):rep(1e5) .. i end", "memoryLimit" },
  { "an endless result", ("ctx.db:query(%q)"):format(ENDLESS .. "SELECT i FROM n"), "memoryLimit" },
  { "a stack overflow", "local function f() return 1 + f() end; f()", "stack overflow" },
  { "a stack overflow through C", "local function f() ('x'):gsub('.', f) end; f()", "stack overflow" },
  { "a stack overflow through sort", "local function f() table.sort({ 1, 2 }, f) end; f()", "stack overflow" },
  { "COMMIT", "ctx.db:exec('COMMIT')", "not allowed" },
  { "DROP TABLE", "ctx.db:exec('DROP TABLE work')", "not allowed" },
  { "a write to the host's tables", "ctx.db:exec('DELETE FROM moonbean_once')", "belongs to the host" },
  { "OR ROLLBACK", sql("INSERT OR ROLLBACK INTO taken VALUES (1)"), "UNIQUE.*rolled back the whole transaction" },
  { "ON CONFLICT ROLLBACK", sql("INSERT INTO strict_taken VALUES (1)"), "UNIQUE.*rolled back the whole transaction" },
  { "RAISE(ROLLBACK)", sql("INSERT INTO guarded VALUES (1)"), "the guard says no" },
  { "a deferred foreign key", "ctx.db:exec('INSERT INTO children VALUES (2)')", "deferred FOREIGN KEY" },
  { "an unfinished RETURNING", "ctx.db:row('INSERT INTO taken VALUES (2), (3) RETURNING id'); error('late')", "late" },
}

describe("containment #concurrent", function()
  local host

  setup(function()
    local function script(activation)
      activation.maxDeliveries, activation.redeliveryDelay = 2, 1
      return listeners.script(activation, HANDLER, TABLES)
    end
    host = Host.start({ listeners = {
      brief = script({ destinationLookup = "brief", timeout = 250, writerTimeout = 150 }),
      small = script({ destinationLookup = "small", memoryLimit = "8MiB", writerTimeout = "20s" }),
      other = script({ destinationLookup = "other" }),
    } })
  end)

  for _, case in ipairs(CASES) do
    local title, code, expected = unpack(case)
    it("dead-letters " .. title .. ", and its neighbours commit once", function()
      local queue = case.brief and "brief" or "small"
      host:query("DELETE FROM work")
      host:request("POST", "/api/purge?destination=echoes")
      host:request("POST", "/api/purge?destination=DLQ." .. queue)
      local failed = host:listener(queue).failed
      local bystander = assert(socket.connect("127.0.0.1", host.stomp_port))
      bystander:send("CONNECT\n\n\0")
      local messages = {}
      for index = 1, NEIGHBOURS do
        messages[index] = { index % 2 == 0 and queue or "other", "", { name = "n" .. index } }
      end
      table.insert(messages, NEIGHBOURS / 2, { queue, code, { name = "culprit", early = case.early } })
      host:send_all(messages)

      local dead = listeners.await(host, "DLQ." .. queue, 1)[1]
      assert.equal("culprit", dead.properties.name)
      assert.matches(expected, dead.properties.deadLetterReason)
      host:eventually(function() return host:depth(queue) + host:depth("other") == 0 end)
      assert.same({ { rows = NEIGHBOURS, names = NEIGHBOURS, attempt = 1, taken = 1 } }, host:query([[
        SELECT count(*) AS rows, count(DISTINCT name) AS names, max(attempt) AS attempt,
          (SELECT count(*) FROM taken) AS taken FROM work]]))
      assert.equal(NEIGHBOURS, host:depth("echoes"))
      assert.equal(failed + 1, host:listener(queue).failed)
      bystander:settimeout(20)
      bystander:send("DISCONNECT\nreceipt:still-here\n\n\0")
      assert.matches("still%-here", (bystander:receive("*a")))
      bystander:close()
    end)
  end
end)

describe("a handler's limits", function()
  local function start(activation)
    activation.destinationLookup = "p"
    return Host.start({ listeners = { p = listeners.probe(activation, "migrations = { t = 'CREATE TABLE t (x)' }") } })
  end

  it("replace the state of a call that was stopped, and say where it was", function()
    local host = start({ timeout = 200, maxSession = 1 })
    listeners.run(host, "p", "half_done = true")
    local _, trace = listeners.fail(host, "p", "local function spin() while true do end end\npcall(spin)")
    assert.matches("case:1:", trace)
    assert.is_nil(listeners.run(host, "p", "return half_done"))
  end)

  it("do not count the wait for the writer", function()
    local host = start({ timeout = 300, writerTimeout = 200 })
    host:send("p", "ctx.db:exec('INSERT INTO t VALUES (1)')", { delay = 300 })
    host:query("BEGIN IMMEDIATE;\n.system sleep 1\nCOMMIT;")
    host:eventually(function() return host:value("SELECT count(*) FROM t") == 1 end)
    assert.equal(0, host:depth("DLQ.p"))
  end)

  it("do not count time in which the whole process was stopped", function()
    local host = start({ timeout = 600 })
    host:send("p", "print('begun'); repeat until io.open('go')")
    host:await_log("begun")
    host:signal("STOP")
    socket.sleep(0.8)
    host:signal("CONT")
    socket.sleep(0.02)
    host:write("go", "")
    listeners.await(host, "results", 1)
  end)

  it("apply writerTimeout to each statement by itself outside a transaction", function()
    local host = start({ transactionAttribute = "NOT_SUPPORTED", timeout = 500, writerTimeout = 200 })
    for _, step in ipairs({ "ctx.db:exec('INSERT INTO t VALUES (1)')", "ctx:send('flood', '')" }) do
      assert.matches("its timeout of 500 ms", (listeners.fail(host, "p", "while true do " .. step .. " end")))
    end
  end)

  it("stop recursion through coroutines before it ends the C stack", function()
    local reason = listeners.fail(start({}), "p", "local function f() coroutine.resume(coroutine.create(f)) end; f()")
    assert.equal("C stack overflow in onMessage", reason)
  end)

  it("collect garbage before they refuse memory", function()
    local host = start({ memoryLimit = "16MiB" })
    listeners.run(host, "p", [[
      local live = {}
      for i = 1, 100 do live[i] = ("x"):rep(1e5) .. i end
      for i = 1, 2000 do local _ = live[1] .. i end]])
  end)

  it("do not let large strings pile up as garbage", function()
    assert.is_true(listeners.run(start({}), "p", [[
      local body, most_kib = ("x"):rep(2 ^ 20), 0
      for i = 1, 200 do
        local _ = body:sub(i)
        most_kib = math.max(most_kib, collectgarbage("count"))
      end
      return most_kib]]) < 16384)
  end)

  it("survive a finalizer that uses ctx in the middle of a statement", function()
    local host = start({})
    assert.is_true(listeners.run(host, "p", ([[
      local refused
      local function arm()
        getmetatable(newproxy(true)).__gc = function()
          refused = not pcall(ctx.db.value, ctx.db, "SELECT 1")
          if not refused then arm() end
        end
      end
      arm()
      return #ctx.db:query(%q) == 50000 and refused]]):format(ENDLESS .. "SELECT i FROM n LIMIT 50000")))
  end)
end)
