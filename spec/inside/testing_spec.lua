local system = require("spec.support.system")
local testing = require("moonbean.testing")

--- Starts one listener, `subject`, on the queue `q` unless the options say otherwise.
local function start(handler, options, activation)
  local path = system.temporary_directory() .. "/subject"
  system.write(path .. ".lua", ([[return {
    activationConfig = { %s },
    migrations = { ["001"] = "CREATE TABLE t (a, b)" },
    onMessage = function(message, ctx) %s end,
  }]]):format(activation or 'destinationLookup = "q"', handler))
  return testing.start(path, options)
end

describe("moonbean.testing", function()
  it("sends typed properties, and produces text ones", function()
    local host = start([[ctx.db:exec("INSERT INTO t VALUES (?, ?)", type(message.properties.n), message.body)]])
    host:send("q", "a\0b", { properties = { n = 1 } })
    host:produce("q", { 1 }, { n = 1 })
    assert.same({ { a = "number", b = "a\0b" }, { a = "string", b = "[1]" } }, host:query("SELECT * FROM t"))
    assert.same({ b = "[1]" }, host:row("SELECT b FROM t WHERE a = ?", "string"))
    assert.is_nil(host:value("SELECT b FROM t WHERE a = 'none'"))
  end)

  it("shows committed sends, and no others", function()
    local host = start([[
      ctx:send("out", message.body, { deliveryDelay = "1h" })
      ctx:send("/topic/news." .. message.body, { n = 9007199254740993LL })
      if message.body == "bad" then ctx:reject("no") end]])
    host:send("q", "good")
    host:send("q", "bad")
    assert.equal(1, #host:messages("out"))
    assert.equal("delayed", host:messages("out")[1].state)
    assert.is_true(host:messages("/topic/news.good")[1]:json().n == 9007199254740993LL)
    assert.same({}, host:messages("/topic/news.bad"))
    assert.same({}, host:messages("never.used"))
  end)

  it("runs every retry on the way as the clock advances", function()
    local host = start([[error("broken")]], { activationConfig = { deadLetterQueue = "failed" } })
    host:send("q", "x")
    host:advance("10m")
    assert.same({}, host:deadLetters())
    host:advance("3h")
    assert.matches("broken", host:deadLetters()[1].reason)
    assert.equal(14, host:listener("subject").failed)
  end)

  it("does not wait for ctx:sleep", function()
    local host = start([[ctx:sleep("20s") ctx:send("out", "")]])
    host:send("q", "x")
    assert.equal(1, #host:messages("out"))
  end)

  it("fakes HTTP, and has no network otherwise", function()
    local host = start([[
      local ok, reply = pcall(ctx.http.request, ctx.http, { url = ctx.settings.url })
      ctx.db:exec("INSERT INTO t VALUES (?, ?)", ok and reply.status or reply, ok and reply.headers.etag or "")
    ]], { settings = { url = "http://rates.example/" } })
    host:send("q", "")
    assert.matches("tests have no network", host:value("SELECT a FROM t"))
    host:fakeHttp(function() return { headers = { ETag = "7" } } end)
    host:send("q", "")
    assert.same({ a = 200, b = "7" }, host:row("SELECT * FROM t WHERE rowid = 2"))
    assert.equal("http://rates.example/", host.requests[2].url)
    host:fakeHttp(function() error("a check in the fake") end)
    assert.error_matches(function() host:send("q", "") end, "a check in the fake")
  end)

  it("stands in for an outside connection", function()
    local host = start([[ctx:send("shipped", message.body, { connection = "events" })]],
      { connections = { events = { adapter = "nats", url = "nats://127.0.0.1:1" } } },
      'destinationLookup = "orders.placed", connectionFactoryLookup = "events"')
    host:send("orders.placed", "x")
    assert.equal("x", host:messages("shipped", { connection = "events" })[1].body)
    assert.same({}, host:messages("shipped"))
  end)

  it("starts each time from nothing, and leaves no file", function()
    local first = start("")
    first:exec("INSERT INTO t VALUES (1, 2)")
    local directory = first.engine.directory
    assert.equal(0, start(""):value("SELECT count(*) FROM t"))
    assert.is_nil(io.open(directory))
    assert.error_matches(function() first:query("SELECT 1") end, "has stopped")
  end)

  it("names the cause of a mistake", function()
    assert.error_matches(function() start("if") end, "subject.lua:4:")
    assert.error_matches(function() start("", { setings = {} }) end, "options.setings: unknown key.*settings")
    assert.error_matches(function() testing.start("../../listeners/order") end, "there is no listener.*orders")
    local host = start("", { destinations = { small = { maxDepth = 1 } } })
    assert.error_matches(function() host:send("q", "", { priority = 10 }) end, "priority")
    assert.error_matches(function() host:query("SELECT * FROM missing") end, "no such table")
    assert.error_matches(function() host:advance("soon") end, "expected a duration")
    host:send("small", "")
    assert.error_matches(function() host:send("small", "") end, "small is full")
    host:send("q", "")
    assert.equal(1, host:listener("subject").acknowledged)
  end)
end)
