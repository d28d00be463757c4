local Host = require("spec.support.host")
local listeners = require("spec.support.listeners")
local system = require("spec.support.system")

local TABLES = [[migrations = { tables = [=[
  CREATE TABLE effects (name TEXT UNIQUE);
  CREATE TABLE children (parent REFERENCES effects (name) DEFERRABLE INITIALLY DEFERRED);
]=] }]]

-- `effect(name)` writes a row and sends a message.
local PRELUDE = [[local function effect(name)
  ctx.db:exec("INSERT INTO effects VALUES (?)", name)
  ctx:send("effects", name)
end; ]]

describe("transactions #concurrent", function()
  local host

  local function run(queue, code)
    return listeners.run(host, queue, PRELUDE .. code)
  end

  local function fail(queue, code)
    return listeners.fail(host, queue, PRELUDE .. code)
  end

  local function assert_effects(expected)
    local sent = {}
    for index, message in ipairs(listeners.browse(host, "effects")) do
      sent[index] = message.body
    end
    assert.same(expected, sent)
    assert.same(expected, host:column("SELECT name FROM effects ORDER BY rowid"))
  end

  setup(function()
    host = Host.start({
      listeners = {
        required = listeners.probe({ destinationLookup = "required" }, TABLES),
        retried = listeners.probe({ destinationLookup = "retried", maxDeliveries = 3, redeliveryDelay = 20 }),
        none = listeners.probe({ destinationLookup = "none", transactionAttribute = "NOT_SUPPORTED" }),
        bean = listeners.probe({ destinationLookup = "bean", transactionManagement = "BEAN" }),
      },
    })
  end)

  before_each(function()
    run("required", [[ctx.db:exec("DELETE FROM effects")]])
    host:request("POST", "/api/purge?destination=effects")
  end)

  describe("REQUIRED", function()
    it("commits SQL and sends together, or neither", function()
      run("required", "effect('kept')")
      fail("required", "effect('raised'); error('no')")
      assert.matches("setRollbackOnly", (fail("required", "effect('a'); ctx:setRollbackOnly(); effect('b')")))
      assert_effects({ "kept" })
    end)

    it("redelivers after the delay, until maxDeliveries", function()
      local seen = run("retried", [[
        effect("attempt " .. message.deliveryCount)
        if message.deliveryCount == 1 then error("again") end
        if message.deliveryCount == 2 then ctx:setRollbackOnly() end
        return message.redelivered]])
      assert.is_true(seen)
      assert.equal("3", (fail("retried", "effect('never'); error(message.deliveryCount, 0)")))
      assert_effects({ "attempt 3" })
    end)

    it("dead-letters at once on reject, even under pcall", function()
      assert.equal("bad 1", (fail("retried", "effect('a'); ctx:reject('bad ' .. message.deliveryCount); effect('b')")))
      assert.equal("caught", (fail("retried", "pcall(ctx.reject, ctx, 'caught'); pcall(effect, 'c')")))
      assert_effects({})
    end)

    it("snoozes at no cost in attempts", function()
      local started = system.now()
      assert.equal(1, run("required", [[
        local file = assert(io.open("snoozes", "a+")); file:write("z"); local count = file:seek("end"); file:close()
        effect("pass " .. count)
        if count < 4 then pcall(ctx.snooze, ctx, "30ms"); return end
        return message.deliveryCount]]))
      assert.is_true(system.now() - started >= 0.09)
      assert_effects({ "pass 4" })
    end)

    it("commits a once key with the rest, for this listener alone", function()
      fail("required", "assert(ctx:once('k')); error('undone')")
      assert.same({ true, false }, run("required", "return { ctx:once('k'), ctx:once('k') }"))
      assert.is_false(run("required", "return ctx:once('k')"))
      assert.is_true(run("retried", "return ctx:once('k')"))
      assert.same({ true, false }, run("required", "return { ctx:once(7, '50ms'), ctx:once('7') }"))
      host:eventually(function() return run("required", "return ctx:once(7)") end)
      assert.matches("expected a string, got nil", (fail("required", "ctx:once(nil)")))
    end)

    it("blocks before it takes the writer, but not after", function()
      run("required", "ctx:send('early', ''); ctx.db:peek('SELECT 1'); ctx:sleep(1); effect('after')")
      for _, code in ipairs({ "effect('x'); ctx:sleep(1)", "ctx:once('x'); ctx.http:request({ url = '' })" }) do
        assert.matches("holds the database's writer.*before the first.*peek.*BEAN", (fail("required", code)))
      end
      assert_effects({ "after" })
    end)

    it("peeks at committed data only, and cannot write that way", function()
      run("required", "effect('old')")
      assert.same({ { name = "old" } }, run("required", "effect('new'); return ctx.db:peek('SELECT * FROM effects')"))
      assert.matches("only reads", (fail("required", "ctx.db:peek('DELETE FROM effects')")))
    end)

    it("refuses ctx:transaction", function()
      assert.matches("BEAN", (fail("required", "ctx:transaction(print)")))
      assert.matches("BEAN", (fail("none", "ctx:transaction(print)")))
    end)
  end)

  describe("NOT_SUPPORTED", function()
    it("keeps each statement and send, whatever follows", function()
      fail("none", "effect('a'); ctx:sleep(1); effect('b'); error('late')")
      assert_effects({ "a", "b" })
    end)

    it("has committed a statement when it returns", function()
      assert.equal("a\n", run("none", [[effect("a")
        local outside = io.popen("sqlite3 moonbean.db 'SELECT name FROM effects'")
        return outside:read("*a"), outside:close()]]))
    end)

    it("frees the writer after a statement that fails", function()
      assert.same({ "CONSTRAINT_UNIQUE", "CONSTRAINT_FOREIGNKEY", "RANGE" }, run("none", [[
        effect("a")
        local codes = {}
        for index, sql in ipairs({ "INSERT OR ROLLBACK INTO effects VALUES ('a')",
          "INSERT INTO children VALUES ('nobody')", "SELECT ?" }) do
          codes[index] = select(2, pcall(ctx.db.exec, ctx.db, sql)).code
          ctx:sleep(0)
        end
        effect("b")
        return codes]]))
      assert_effects({ "a", "b" })
    end)

    it("refuses what needs a transaction", function()
      for _, queue in ipairs({ "none", "bean" }) do
        assert.matches("ctx:once needs a transaction", (fail(queue, "ctx:once('k')")))
        assert.matches("needs a transaction", (fail(queue, "ctx:setRollbackOnly()")))
      end
    end)
  end)

  describe("BEAN", function()
    it("commits each transaction by itself, and may block between them", function()
      fail("bean", [[
        local a, b = ctx:transaction(function() effect("first"); return ctx:once("bean"), 2 end)
        assert(a == true and b == 2 and #ctx.db:peek("SELECT * FROM effects") == 1)
        ctx:sleep(1)
        assert(not pcall(ctx.transaction, ctx, function() effect("undone"); error("no") end))
        effect("alone")
        error("late")]])
      assert_effects({ "first", "alone" })
    end)

    it("passes an error on with its traceback", function()
      local reason, trace = fail("bean", "local function deep() error('inside', 0) end\n"
        .. "ctx:transaction(function() effect('a'); deep() end)")
      assert.equal("inside", reason)
      assert.matches("in function 'deep'", trace)
      assert_effects({})
    end)

    it("rolls back a transaction that is spoilt, even if its function returns", function()
      for code, expected in pairs({
        ["ctx:setRollbackOnly()"] = "setRollbackOnly",
        ["pcall(ctx.reject, ctx, 'rejected')"] = "rejected",
        ["pcall(ctx.db.exec, ctx.db, 'INSERT OR ROLLBACK INTO effects SELECT * FROM effects'); pcall(effect, 'b')"] =
          "rolled it back",
        ["ctx.db:exec('INSERT INTO children VALUES (1)')"] = "FOREIGN KEY",
        ["ctx:transaction(print)"] = "cannot be nested",
        ["ctx:sleep(1)"] = "holds the database's writer",
      }) do
        assert.matches(expected, (fail("bean", ("ctx:transaction(function() effect('a'); %s end)"):format(code))))
      end
      assert_effects({})
    end)
  end)
end)

describe("what a handler can rely on #concurrent", function()
  it("peeks at the work of the message before it in order", function()
    local host = Host.start({ listeners = { chain = listeners.script({ destinationLookup = "chain", maxSession = 1 }, [[
      local seen = ctx.db:peek("SELECT count(*) AS count FROM chain")[1].count
      ctx.db:exec("INSERT INTO chain VALUES (?, ?)", tonumber(message.body), seen)
    ]], "migrations = { chain = 'CREATE TABLE chain (sent, seen)' }") } })
    local messages = {}
    for index = 1, 100 do
      messages[index] = { "chain", tostring(index - 1) }
    end
    host:send_all(messages)
    host:eventually(function() return host:value("SELECT count(*) FROM chain WHERE sent = seen") == 100 end)
  end)

  it("finds its message on disk once it blocks", function()
    local host = Host.start({ listeners = { once = listeners.script({ destinationLookup = "once" }, [[
      if io.open("died") then return ctx:send("survivors", message.body) end
      ctx:sleep(0)
      io.open("died", "w"):close()
      local ffi = require("ffi")
      ffi.cdef("int raise(int);")
      ffi.C.raise(9)
    ]]) } })
    pcall(host.send, host, "once", "precious")
    host.process:wait()
    host:restart()
    assert.equal("precious", listeners.await(host, "survivors", 1)[1].body)
  end)
end)
