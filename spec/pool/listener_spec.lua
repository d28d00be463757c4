local Host = require("spec.support.host")
local json = require("dkjson")
local listeners = require("spec.support.listeners")

local TABLES = [[migrations = { tables = [=[
  CREATE TABLE items (id INTEGER PRIMARY KEY, name TEXT UNIQUE, value);
  CREATE TABLE parts (item REFERENCES items);
]=] }]]

describe("a listener", function()
  local host

  local function run(code, headers, body)
    return listeners.run(host, "probe", code, headers, body)
  end

  local function fail(code, headers, body)
    return listeners.fail(host, "probe", code, headers, body)
  end

  local function refuses(cases)
    for code, expected in pairs(cases) do
      assert.matches(expected, (fail(code)), 1, true)
    end
  end

  setup(function()
    host = Host.start({
      listeners = { probe = listeners.probe({ destinationLookup = "probe", maxSession = 1 }, TABLES) },
      config = { listeners = { probe = { settings = { rate = 1.5, regions = { "EU", "US" } } } } },
      env = { no_proxy = "*" },
    })
  end)

  describe("message", function()
    it("has every header", function()
      local before = os.time() * 1000
      local seen = run([[
        local seen = {}
        for name in ("id body properties destination timestamp correlationId replyTo type contentType priority \
          expiration deliveryTime deliveryMode groupId redelivered deliveryCount"):gmatch("%a+") do
          seen[name] = message[name]
        end
        return seen]], {
        ["reply-to"] = "/queue/answers", type = "order", ["content-type"] = "text/plain", priority = 7, ttl = 60000,
        delay = 5, JMSXGroupID = "g", region = "EU", amount = 5,
      }, "hello")
      assert.matches("^ID:", seen.id)
      assert.matches("^case", seen.correlationId)
      assert.is_true(seen.timestamp >= before and seen.timestamp < before + 60000)
      seen.properties.code = nil
      assert.same({
        id = seen.id, body = "hello", destination = "/queue/probe", timestamp = seen.timestamp,
        correlationId = seen.correlationId, replyTo = "/queue/answers", type = "order", contentType = "text/plain",
        priority = 7, expiration = seen.timestamp + 60000, deliveryTime = seen.timestamp + 5, groupId = "g",
        deliveryMode = "PERSISTENT", redelivered = false, deliveryCount = 1,
        properties = { region = "EU", amount = "5", priority = "7", type = "order" },
      }, seen)
    end)

    it("has nil for a header that was not sent, and its body byte for byte", function()
      run([[
        assert(message.replyTo == nil and message.type == nil and message.groupId == nil)
        assert(message.expiration == 0 and message.priority == 4)
        assert(message.body == "a\0\255\r\n")]], {}, "a\0\255\r\n")
    end)

    it("keeps its properties for one call only", function()
      run("message.properties.mine = 1; assert(message.properties.mine == 1)")
      run("assert(message.properties.mine == nil)")
    end)

    it("is rejected at once when its JSON is malformed, unless the handler catches that", function()
      local other = Host.start({ listeners = { p = listeners.probe({ destinationLookup = "p", maxDeliveries = 15 }) } })
      assert.matches("^case:1: the body is not JSON", (listeners.fail(other, "p", "message:json()", {}, "{oops")))
      assert.equal(0, other:listener("p").failed)
      assert.equal("INVALID_JSON", run("return select(2, pcall(message.json, message)).code", {}, "{oops"))
    end)
  end)

  describe("ctx.db", function()
    before_each(function()
      run([[ctx.db:exec("DELETE FROM parts"); ctx.db:exec("DELETE FROM items")]])
    end)

    it("returns changes, rowids, rows and values", function()
      assert.same({
        insert = { 2, 8 }, select = 0, all = { { id = 7, name = "a" }, { id = 8, name = "b" } },
        row = { name = "b" }, value = 2, none = "[]", returning = 9,
      }, run([[
        local db = ctx.db
        assert(db:row("SELECT * FROM items") == nil and db:value("SELECT id FROM items") == nil)
        return {
          none = json.encode(db:query("SELECT * FROM items")),
          insert = { db:exec("INSERT INTO items (id, name) VALUES (?, ?), (?, ?)", 7, "a", 8, "b") },
          select = (db:exec("SELECT * FROM items")),
          all = db:query("SELECT * FROM items ORDER BY id"),
          row = db:row("SELECT name FROM items WHERE id = :id OR value = :missing", { id = 8 }),
          value = db:value("SELECT count(*) FROM items"),
          returning = db:value("INSERT INTO items (name) VALUES ('c'), ('d') RETURNING id"),
        }]]))
      assert.equal(4, host:value("SELECT count(*) FROM items"))
    end)

    it("does not show one call the rowid of another", function()
      run([[ctx.db:exec("INSERT INTO items (id) VALUES (41)")]])
      assert.same({ 0, 0 }, run([[return { ctx.db:exec("INSERT OR IGNORE INTO items (id) VALUES (41)") }]]))
    end)

    it("returns each value as it was bound", function()
      run([[
        math.randomseed(7)
        local values = { 0, -1, 2^53, 0.1, 1e300, -1 / 0, 5e-324, 9007199254740993LL, -9223372036854775807LL - 1,
          "", "a\0b", "\255\254", "é€😀", "\239\187\191x", "007" }
        for _ = 1, 500 do
          local bytes = {}
          for i = 1, math.random(20) do bytes[i] = math.random(0, 255) end
          table.insert(values, string.char(unpack(bytes)))
          table.insert(values, (math.random() - 0.5) * 2 ^ math.random(-70, 50))
          table.insert(values, (math.random(2 ^ 30) + 2 ^ 22) * 4294967296LL + math.random(2 ^ 30))
        end
        for _, value in ipairs(values) do
          local back = ctx.db:value("INSERT INTO items (value) VALUES (?) RETURNING value", value)
          assert(back == value and type(back) == type(value), tostring(value))
        end]])
      assert.same({ "integer", "real", "text", "null", "null", "integer" }, run([[
        local types = {}
        for i = 1, 6 do types[i] = ctx.db:value("SELECT typeof(?)", ({ 3.0, 3.5, "3", json.null, nil, true })[i]) end
        return types]]))
    end)

    it("raises errors with a code, and the handler may go on", function()
      assert.same({ "CONSTRAINT_UNIQUE", "CONSTRAINT_FOREIGNKEY", "CONSTRAINT_FOREIGNKEY", "ERROR" }, run([[
        ctx.db:exec("INSERT INTO items (name) VALUES ('a')")
        local function code(method, sql) return select(2, pcall(ctx.db[method], ctx.db, sql)).code end
        return {
          code("exec", "INSERT INTO items (name) VALUES ('a')"), code("exec", "INSERT INTO parts VALUES (99)"),
          code("row", "INSERT INTO parts VALUES (99) RETURNING item"), code("query", "SELEKT"),
        }]]))
      assert.equal(1, host:value("SELECT count(*) FROM items"))
      assert.matches("^case:1: no such table: nope", (fail([[ctx.db:exec("DELETE FROM nope")]])))
      assert.equal("got no such table: nope",
        run([[return "got " .. select(2, pcall(ctx.db.exec, ctx.db, "DELETE FROM nope"))]]))
    end)

    it("refuses what would lose a value", function()
      refuses({
        [ [[ctx.db:value("SELECT ?", 0 / 0)]] ] = "cannot store NaN",
        [ [[ctx.db:value("SELECT ?", 18446744073709551615ULL)]] ] = "parameter 1: expected",
        [ [[ctx.db:value("SELECT :a", { a = {} })]] ] = "parameter :a: expected",
        [ [[ctx.db:value("SELECT ?", { 1 })]] ] = ":named parameters only",
        [ [[ctx.db:value("SELECT ?, ?", 1)]] ] = "has 2 parameters, but the call gave 1",
        [ [[ctx.db:value("SELECT ?", 1, 2)]] ] = "has 1 parameter, but the call gave 2",
        [ [[ctx.db:row("SELECT 1 AS id, 2 AS id")]] ] = "two columns are named 'id'",
        [ [[ctx.db:exec("SELECT 1; SELECT 2")]] ] = "more than one statement",
      })
    end)
  end)

  describe("ctx:send", function()
    it("sets every option, and properties keep their types", function()
      run([[ctx:send("sent", { list = json.array({}), big = 9007199254740993LL }, {
        priority = 9, timeToLive = "1h", deliveryDelay = 600000, deliveryMode = "persistent", correlationId = "c",
        replyTo = "/queue/r", type = "t", groupId = 12, properties = { s = "1", i = 1, d = 1.5, b = false },
      })]])
      local sent = listeners.await(host, "sent", 1)[1]
      assert.matches('"list":[]', sent.body, 1, true)
      assert.matches('"big":9007199254740993', sent.body, 1, true)
      assert.same({ s = "1", i = 1, d = 1.5, b = false }, sent.properties)
      assert.same({ 9, 3600000, 600000, "c", "/queue/r", "t", "12", "application/json" }, {
        sent.priority, sent.expiration - sent.timestamp, sent.deliveryTime - sent.timestamp, sent.correlationId,
        sent.replyTo, sent.type, sent.groupId, sent.contentType,
      })
    end)

    it("drops a repeated dedupId", function()
      run([[for _ = 1, 2 do ctx:send("deduped", "x", { dedupId = "k", contentType = "text/x" }) end]])
      run([[ctx:send("deduped", "y", { dedupId = "k" })]])
      assert.equal("text/x", listeners.await(host, "deduped", 1)[1].contentType)
    end)

    it("replies to replyTo, correlated by the correlation id or else the id", function()
      local id = run([[ctx:reply({ ok = true }); return message.correlationId]], { ["reply-to"] = "replies" })
      assert.equal(id, listeners.await(host, "replies", 1)[1].correlationId)
      host:send("probe", "ctx:reply(message.id)", { ["reply-to"] = "/queue/plain" })
      local reply = listeners.await(host, "plain", 1)[1]
      assert.equal(reply.body, reply.correlationId)
    end)

    it("names what is wrong with its arguments", function()
      refuses({
        ["ctx:reply('x')"] = "has no replyTo",
        ["ctx:send('/inbound/x', '')"] = "/inbound/x",
        ["ctx:send('q', 5)"] = "the body: expected a string or a table",
        ["ctx:send('q', { f = print })"] = "the body:",
        ["ctx:send('q', ('x'):rep(2 ^ 24 + 1))"] = "larger than the limit",
        ["local big = ('x'):rep(2 ^ 23); for _ = 1, 9 do ctx:send('q', big) end"] = "sends are larger than the limit",
        ["ctx:send('q', '', { ttl = 5 })"] = "unknown option 'ttl'",
        ["ctx:send('q', '', { priority = 10 })"] = "priority: expected a whole number from 0 to 9",
        ["ctx:send('q', '', { timeToLive = '5' })"] = "'5' has no unit",
        ["ctx:send('q', '', { timeToLive = 'soon' })"] = "timeToLive: expected a duration",
        ["ctx:send('q', '', { deliveryDelay = -1 })"] = "cannot be negative",
        ["ctx:send('q', '', { timeToLive = 5, deliveryDelay = 10 })"] = "would expire before",
        ["ctx:send('q', '', { properties = { a = {} } })"] = "property 'a'",
        ["ctx:send('q', '', { connection = 'nope' })"] = "no connection named 'nope'",
      })
      assert.equal(0, host:depth("q"))
    end)
  end)

  it("gives an uncaught error's text and traceback to the dead letter", function()
    local reason, trace = fail("local function inner() error('boom') end\ninner()")
    assert.equal("case:1: boom", reason)
    assert.matches("in function 'inner'", trace)
    assert.equal('{"status":503}', (fail("error({ status = 503 })")))
    assert.equal("told", (fail("error(setmetatable({}, { __tostring = function() return 'told' end }))")))
    assert.matches("of type nil", (fail("error()")))
    assert.is_true(#fail("error(('é'):rep(1e6))") <= 2048)
    assert.matches("éé", host:listener("probe").lastError)
  end)

  it("posts a table as JSON, and refuses a malformed request", function()
    local post = "return ctx.http:request({ url = %q, body = { a = 1 } }).status"
    assert.equal(202, run(post:format(host.http_url .. "/queue/posted")))
    local posted = listeners.await(host, "posted", 1)[1]
    assert.same({ '{"a":1}', "application/json" }, { posted.body, posted.contentType })
    refuses({
      ["ctx.http:request({})"] = "url: expected a string",
      ["ctx.http:request({ url = '', header = {} })"] = "unknown key 'header'",
      ["ctx.http:request({ url = '', headers = { a = {} } })"] = "a: expected a string",
    })
  end)

  it("reads its settings", function()
    assert.same({ rate = 1.5, regions = { "EU", "US" } }, run("return ctx.settings"))
  end)

  it("has the standard library, less os.exit, and no trace compiler", function()
    run("assert(os.exit == nil and os.time and io.open and require('ffi') and jit.status())")
  end)

  it("refuses a ctx or message that is kept beyond its call", function()
    run([[kept = { message = message, ctx = ctx, db = ctx.db, log = ctx.log, http = ctx.http, exec = ctx.db.exec }
      suspended = coroutine.wrap(function() ctx.db:value("SELECT 1"); coroutine.yield(); return message.body end)
      suspended()]])
    for _, use in ipairs({
      "return kept.message.body", "kept.message:json()", "kept.ctx:send('q', '')", "return kept.ctx.settings",
      "kept.db:exec('SELECT 1')", "kept.exec(kept.db, 'SELECT 1')", "kept.log:info('x')", "kept.http:request({})",
      "suspended()",
    }) do
      assert.matches("is valid only during the call that it was passed to", (fail(use)))
    end
  end)

  it("explains other misuse", function()
    refuses({
      ["ctx.db.exec('SELECT 1')"] = "expected ctx.db before a colon",
      ["ctx.db.exec(message, 'SELECT 1')"] = "expected ctx.db before a colon",
      ["return message.corelationId"] = "message has no field 'corelationId'",
      ["message.body = 'x'"] = "message is read-only",
      ["return json.null.x"] = "attempt to index json.null",
      ["ctx:reject()"] = "ctx:reject's reason: expected a string",
      ["coroutine.yield()"] = "yield",
    })
  end)

  it("survives any arguments to any method", function()
    assert.is_true(run([[
      math.randomseed(11)
      local cycle = {}; cycle[1] = cycle
      local values = { false, true, 0, -1, 0 / 0, 1 / 0, 1e300, "", "q", "\0", "SELECT ?", {}, cycle, print, io.stdout,
        5LL, require("ffi").new("int[1]"), json.null, ctx, message, coroutine.create(print), { [{}] = 1 }, { url = 1 },
        { url = "", headers = { 1 } }, { properties = { [1] = 1 } }, { priority = "x" }, { replyTo = {} }, newproxy() }
      local function any() return values[math.random(#values + 1)] end
      local methods = { [ctx] = "send reply once transaction sleep", [ctx.db] = "exec query row value peek",
        [ctx.log] = "debug", [ctx.http] = "request", [message] = "json" }
      ctx.db:value("SELECT 1") -- with the writer held, nothing can block
      local refused = 0
      for object, names in pairs(methods) do
        for name in names:gmatch("%a+") do
          for round = 1, 400 do
            local self = round % 4 == 0 and any() or object
            if not pcall(object[name], self, any(), any(), any()) then refused = refused + 1 end
            pcall(function() return object[any()] end)
          end
        end
      end
      return refused > 4000]]))
    assert.not_matches("brought down", host:log())
  end)
end)

describe("a listener's log", function()
  it("carries the listener, the message id and the correlation id, and each failure once", function()
    local host = Host.start({
      listeners = { talker = listeners.probe({ destinationLookup = "talk" }) },
      env = { MOONBEAN_LOG_FORMAT = "json" },
    })
    local id = listeners.run(host, "talk", [[
      ctx.log:debug("hidden")
      ctx.log:warn("two\nlines", { count = 3, big = 9007199254740993LL, list = { 1 }, text = "a\"b" })
      print("printed", 1, nil)
      return message.id]])
    listeners.fail(host, "talk", "error('broken', 0)")
    host:await_log("dead-lettered")
    local lines = {}
    for line in host:log():gmatch("[^\n]+") do
      local event = assert(json.decode(line))
      assert.is_true(event.listener ~= "talker" or not lines[event.text])
      lines[event.text] = event
    end
    assert.is_nil(lines.hidden)
    local warning, printed, failure = lines["two\nlines"], lines["printed 1 nil"], lines["message dead-lettered"]
    assert.same({ "warn", "talker", id, 3, { 1 }, 'a"b' },
      { warning.level, warning.listener, warning.messageId, warning.count, warning.list, warning.text_ })
    assert.matches('"big":9007199254740993', host:log(), 1, true)
    assert.same({ "info", "talker", id, warning.correlationId },
      { printed.level, printed.listener, printed.messageId, printed.correlationId })
    assert.matches("^case", printed.correlationId)
    assert.same({ "talker", "broken", 1 }, { failure.listener, failure.reason, failure.attempt })
    assert.matches("^ID:", failure.messageId)
    assert.matches("^case", failure.correlationId)
  end)
end)
