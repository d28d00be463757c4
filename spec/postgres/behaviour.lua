-- What a listener can rely on with any data source. `source()` is called once, in a setup, and gives
-- the `connection` for the listeners, or nothing for SQLite.
local Host = require("spec.support.host")
local busted = require("busted")
local listeners = require("spec.support.listeners")

local assert, before_each, it, setup = busted.assert, busted.before_each, busted.it, busted.setup

local MIGRATIONS = [[migrations = { ["001"] = [=[
  CREATE TABLE items (id integer CONSTRAINT item_key PRIMARY KEY, name text NOT NULL UNIQUE,
    stock integer CHECK (stock >= 0));
  CREATE TABLE lines (item integer REFERENCES items, later integer REFERENCES items DEFERRABLE INITIALLY DEFERRED);
  CREATE TABLE counter (n integer); INSERT INTO counter VALUES (0); -- a comment; and its end
  CREATE TABLE seen (n integer PRIMARY KEY)]=] }]]

return function(source)
  local host
  local function run(code, queue) return listeners.run(host, queue or "required", "local db = ctx.db; " .. code) end
  local function fail(code, queue) return listeners.fail(host, queue or "required", "local db = ctx.db; " .. code) end
  local function ids() return run([[local ids = {}
    for index, row in ipairs(db:peek("SELECT id FROM items ORDER BY id")) do ids[index] = row.id end
    return ids]]) end

  setup(function()
    local connection = source()
    local function activation(queue, more)
      more.destinationLookup, more.dataSourceLookup = queue, connection and "shop"
      return more
    end
    host = Host.start({ config = { connections = { shop = connection } }, listeners = {
      required = listeners.probe(activation("required", {}), MIGRATIONS),
      bean = listeners.probe(activation("bean", { transactionManagement = "BEAN" })),
      apart = listeners.probe(activation("apart", { transactionAttribute = "NOT_SUPPORTED" })),
      hasty = listeners.probe(activation("hasty", { timeout = "500ms" })),
      small = listeners.probe(activation("small", { memoryLimit = "4MiB", writerTimeout = "1m" })),
      count = listeners.script(activation("count", { maxDeliveries = 1 }), [[
        local n = ctx.db:value("SELECT n FROM counter")
        ctx.db:write("UPDATE counter SET n = ?", n + 1)
        ctx.db:write("INSERT INTO seen VALUES (?)", tonumber(message.body))]]),
      retried = listeners.script(activation("retried", { redeliveryDelay = 1 }), [[
        ctx.db:exec("INSERT INTO items VALUES (?, ?, 0)", message.deliveryCount, "n" .. message.deliveryCount)
        ctx:send("attempts", tostring(message.deliveryCount))
        assert(message.deliveryCount == 3)]]),
    } })
  end)

  before_each(function() run([[db:exec("DELETE FROM lines"); db:exec("DELETE FROM items")]]) end)

  it("gives rows, a row, a value and the number of changes", function()
    assert.same({ 2, 0, { { id = 1, name = "a" }, { id = 2, name = "b", stock = 5 } }, { id = 1 }, "b", {}, true, 3 },
      run([[return {
        (db:exec("INSERT INTO items VALUES (?, ?, ?), (?, ?, ?);", 1, "a", nil, 2, "b", 5)),
        (db:exec("SELECT * FROM items")),
        db:query("SELECT * FROM items ORDER BY id"),
        db:row("SELECT id FROM items ORDER BY id"),
        db:value("SELECT name, id FROM items WHERE id = :id AND stock > :id", { id = 2 }),
        db:query("SELECT * FROM items WHERE id = 9"),
        db:row("SELECT * FROM items WHERE id = 9") == nil and db:value("SELECT stock FROM items WHERE id = 1") == nil,
        db:value("INSERT INTO items VALUES (3, :name, :missing) RETURNING id", { name = "?:x" }),
      }]]))
  end)

  it("commits SQL and sends with the attempt that succeeds, and only that", function()
    host:send("retried", "")
    assert.equal("3", listeners.await(host, "attempts", 1)[1].body)
    assert.same({ 3 }, ids())
  end)

  it("undoes the work of a handler that raises, rejects or sets rollback only", function()
    for _, ending in ipairs({ "error('no')", "ctx:reject('no')", "ctx:setRollbackOnly()" }) do
      fail([[db:exec("INSERT INTO items VALUES (1, 'a', 0)"); db:write("INSERT INTO items VALUES (2, 'b', 0)")
        ctx:send("never", ""); ]] .. ending)
    end
    assert.same({}, ids())
    assert.equal(0, host:depth("never"))
  end)

  it("names errors alike, and goes on after one that is caught", function()
    assert.same({ "CONSTRAINT_PRIMARYKEY", "CONSTRAINT_UNIQUE", "CONSTRAINT_NOTNULL", "CONSTRAINT_CHECK",
      "CONSTRAINT_FOREIGNKEY", "ERROR", "ERROR", "ERROR", "RANGE", "MISMATCH", "AUTH", "AUTH", "CONSTRAINT_CHECK",
      "CONSTRAINT_CHECK" }, run([[
      local codes = {}
      local function try(...) codes[#codes + 1] = select(2, pcall(db.query, db, ...)).code end
      db:write("INSERT INTO items VALUES (1, 'a', 0)")
      try("INSERT INTO items VALUES (1, 'b', 0)")
      try("INSERT INTO items VALUES (2, 'a', 0)")
      try("INSERT INTO items VALUES (2, NULL, 0)")
      try("INSERT INTO items VALUES (2, 'b', 0), (3, 'c', -1)")
      try("INSERT INTO lines VALUES (7, NULL)")
      try("SELECT * FROM nowhere")
      try("SELECT id, id FROM items")
      try("SELECT 1; SELECT 2")
      try("SELECT name FROM items WHERE id = ?")
      try("SELECT name FROM items WHERE id = ?", print)
      try("COMMIT")
      try("CREATE TABLE more (n integer)")
      local function negative() db:exec("UPDATE items SET stock = -1") end
      codes[#codes + 1] = select(2, xpcall(negative, function(problem) return problem.code end))
      codes[#codes + 1] = select(2, coroutine.resume(coroutine.create(negative))).code
      db:exec("INSERT INTO items VALUES (4, 'd', 0)")
      return codes]]))
    assert.same({ 1, 4 }, ids())
  end)

  it("shows a write to later reads, and fails its message even under pcall", function()
    assert.same({ 0, 1 }, run([[return { select("#", db:write("INSERT INTO items VALUES (1, 'a', 0)")),
      db:value("SELECT count(*) FROM items") }]]))
    for _, after in ipairs({ "", [[pcall(db.value, db, "SELECT 1")]] }) do
      assert.matches("[Uu][Nn][Ii][Qq]", (fail([[db:write("INSERT INTO items VALUES (2, 'b', 0)")
        pcall(db.write, db, "INSERT INTO items VALUES (3, 'a', 0)");]] .. after)))
    end
    assert.same({ 1 }, ids())
  end)

  it("fails the message whose deferred foreign key is broken", function()
    assert.matches("foreign key", fail([[db:exec("INSERT INTO lines VALUES (NULL, 7)")]]):lower())
    run([[db:exec("INSERT INTO lines VALUES (NULL, 7)"); db:exec("INSERT INTO items VALUES (7, 'a', 0)")]])
  end)

  it("loses no update, and blames only the messages whose writes fail", function()
    local messages = {}
    for index = 1, 300 do
      messages[index] = { "count", tostring(index % 100 == 0 and index - 1 or index) }
    end
    host:send_all(messages)
    listeners.await(host, "DLQ.count", 3)
    host:eventually(function() return host:depth("count") == 0 end)
    assert.same({ 297, 297 },
      run([[return { db:value("SELECT n FROM counter"), db:value("SELECT count(*) FROM seen") }]]))
  end)

  it("peeks at committed rows only, and cannot write there", function()
    assert.same({ 0, "READONLY" }, run([[db:exec("INSERT INTO items VALUES (1, 'a', 0)")
      return { #db:peek("SELECT * FROM items"), select(2, pcall(db.peek, db, "DELETE FROM items")).code }]]))
    assert.same({ 1 }, ids())
  end)

  it("loops over more rows than would fit in memory", function()
    local ROWS = [["WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r WHERE n < 100000) SELECT n FROM r"]]
    assert.equal(5000050000,
      run("local sum = 0; for row in db:each(" .. ROWS .. ") do sum = sum + row.n end return sum",
      "small"))
    assert.matches("memoryLimit", (fail("db:query(" .. ROWS .. ")", "small")))
    assert.matches("memoryLimit", (fail("db:peek(" .. ROWS .. ")", "small")))
    assert.equal(1, run([[return db:value("SELECT 1")]], "small"))
  end)

  it("keeps a once key only if its handler commits", function()
    fail([[ctx:once("key"); error("no")]])
    assert.same({ true, false }, run([[return { ctx:once("key"), ctx:once("key") }]]))
    assert.is_false(run([[return ctx:once("key")]]))
  end)

  it("commits each ctx:transaction, and each statement outside one, by itself", function()
    fail([[ctx:transaction(function()
        db:write("INSERT INTO items VALUES (1, 'a', 0)")
        pcall(db.exec, db, "INSERT INTO items VALUES (1, 'a', 0)")
      end)
      local _, problem = pcall(ctx.transaction, ctx, function()
        db:exec("INSERT INTO items VALUES (2, 'b', 0)")
        db:exec("INSERT INTO items VALUES (1, 'c', 0)")
      end)
      db:exec("INSERT INTO items VALUES (3, ?, 0)", problem.code)
      error("no")]], "bean")
    fail([[pcall(db.exec, db, "INSERT INTO items VALUES (1, 'a', 0)"); db:write("INSERT INTO items VALUES (4, 'd', 0)")
      error("no")]], "apart")
    assert.same({ 1, 3, 4 }, ids())
    assert.matches("^CONSTRAINT_", run([[return db:value("SELECT name FROM items WHERE id = 3")]]))
  end)

  it("stops a statement at the timeout, and fails its message alone", function()
    local ENDLESS = [["WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n FROM r) SELECT count(*) FROM r"]]
    for _, method in ipairs({ "value", "peek" }) do
      assert.matches("timeout", (fail(("pcall(db.%s, db, %s)"):format(method, ENDLESS), "hasty")))
    end
    assert.equal(1, run([[return db:value("SELECT 1")]]))
  end)
end
