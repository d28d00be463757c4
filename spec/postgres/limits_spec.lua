local Host = require("spec.support.host")
local Postgres = require("spec.support.postgres")
local caller = require("spec.support.caller")
local system = require("spec.support.system")

local await_holds, messages, switch = caller.await_holds, caller.messages, caller.switch

describe("limits with a PostgreSQL data source #concurrent", function()
  local server, db

  setup(function() server = Postgres.start() end)
  before_each(function() db = server:database() end)

  local function start(activation, files)
    activation.dataSourceLookup = "shop"
    return Host.start({
      listeners = { caller = caller.source(activation) },
      files = files,
      config = { connections = { shop = db.connection } },
    })
  end

  local function await_first_attempts(host, count)
    host:eventually(function() return db:value("SELECT count(*) FROM seen WHERE attempt = 1") == count end)
  end

  it("spaces the calls that would have shared a transaction", function()
    local host, began = start({ rateLimit = "20/s" }), system.now()
    host:send_all(messages(("1 "):rep(11)))
    await_first_attempts(host, 11)
    assert.is_true(system.now() - began >= 0.5)
    assert.equal(11, #caller.calls(host))
  end)

  it("holds one key, and then goes on with it in order", function()
    local host = start({ limitKey = "tenant", maxSessionPerKey = 1 }, { ["wait.a"] = "3600" })
    host:send_all(messages("b1 a1 a2 b2 a3 b3"))
    await_first_attempts(host, 3)
    await_holds(host, "backOff 1")
    switch(host, "wait.a")
    host:json({ "retry-now", "q" })
    await_first_attempts(host, 6)
    assert.same({ "a1", "a1", "a2", "a3" }, require("pl.tablex").filter(caller.calls(host), string.find, "^a"))
  end)

  it("opens its breaker after so many failures, and closes it on a probe", function()
    local host = start({ circuitBreaker = { failures = 3, pause = "1h" }, redeliveryDelay = "1h" }, { down = "" })
    host:send_all(messages(("1 "):rep(200)))
    await_holds(host, "circuitBreaker")
    host:eventually(function() return host:listener("caller").busy == 0 end)
    assert.is_true(#caller.calls(host) <= 6, #caller.calls(host))
    switch(host, "down")
    host:json({ "retry-now", "q" })
    host:eventually(function() return db:value("SELECT count(*) FROM seen") == 200 end)
    await_holds(host, "")
  end)

  it("tells a data source that is down from a pause, and does not count it against the breaker", function()
    local host = start({ circuitBreaker = { failures = 1, pause = "1h" } })
    server:kill()
    host:send_all(messages("1 2 3"))
    assert.equal("held", await_holds(host, "dataSource").state)
    assert.matches("caller is held, as its data source is down", host:command({ "status" }).stdout)
    host:json({ "pause", "caller" })
    await_holds(host, "paused, dataSource")
    server:start()
    host:json({ "resume", "caller" })
    await_first_attempts(host, 3)
    await_holds(host, "")
  end)
end)
