local Host = require("spec.support.host")
local Postgres = require("spec.support.postgres")

local ORDERS = [[return {
  activationConfig = { destinationLookup = "orders", dataSourceLookup = "shop", maxDeliveries = 2 },
  migrations = { ["001"] = "CREATE TABLE public.orders (id int PRIMARY KEY, tags text[])" },
  onMessage = function(message, ctx)
    local order = message:json()
    if order.cancel then return ctx:cancel("late") end
    if not ctx:once("key" .. order.id, "1h") then return ctx:send("repeats", "") end
    ctx.db:write("INSERT INTO public.orders VALUES (?, ?)", order.id, order.tags)
    ctx:send("audit", { id = order.id }, { deliveryDelay = "1m", properties = { urgent = true } })
    ctx:send("/topic/news", "here")
    ctx:send("shipping", "there", { connection = "shop" })
    ctx:send("/topic/far", "there", { connection = "shop" })
    ctx:schedule("late", "10m", "reminders", tostring(order.id))
  end,
}]]

local AUDIT = [[return {
  activationConfig = { destinationLookup = "audit" },
  migrations = { ["001"] = "CREATE TABLE audit (urgent)" },
  onMessage = function(message, ctx) ctx.db:exec("INSERT INTO audit VALUES (?)", message.properties.urgent == true) end,
}]]

local SPEC = [[
local testing = require("moonbean.testing")
local host
before_each(function()
  host = testing.start({ "orders", "audit" })
  host:send("orders", { id = 1, tags = { "a" } })
end)

it("has both databases, and relays sends by the fake clock", function()
  assert.same({ { id = 1, tags = { "a" } } }, host:query("SELECT * FROM public.orders"))
  assert.equal("here", host:messages("/topic/news")[1].body)
  assert.equal("there", host:messages("shipping", { connection = "shop" })[1].body)
  assert.equal("there", host:messages("/topic/far", { connection = "shop" })[1].body)
  assert.is_nil(host:database():value("SELECT urgent FROM audit"))
  host:advance("61s")
  assert.equal(1, host:database():value("SELECT urgent FROM audit"))
  assert.equal(0, #host:messages("reminders"))
  host:advance("9m")
  assert.equal("1", host:messages("reminders")[1].body)
  assert.equal(1, host:database("shop"):exec("DELETE FROM public.orders WHERE id = ?", 1))
end)

it("stands in for a queue in PostgreSQL", function()
  host = testing.start("orders", { activationConfig = { connectionFactoryLookup = "shop" } })
  host:send("orders", { id = 2 })
  assert.equal(2, host:value("SELECT id FROM orders"))
end)

it("cancels timers, expires once keys and retries", function()
  host:send("orders", { id = 1 })
  host:send("orders", { cancel = true })
  host:advance("61m")
  assert.same({ 1, 0 }, { #host:messages("repeats"), #host:messages("reminders") })
  host:send("orders", { id = 1 })
  host:advance("2s")
  assert.matches("duplicate key", host:deadLetters()[1].reason)
end)
]]

describe("a throwaway PostgreSQL database", function()
  local server, db

  setup(function()
    server = Postgres.start()
    server:query("CREATE ROLE app LOGIN PASSWORD 'x'")
  end)

  before_each(function() db = server:database() end)

  after_each(function()
    assert.same({}, db:column("SELECT datname FROM pg_database WHERE datname LIKE 'moonbean%'"))
  end)

  local function project(connection, orders, spec)
    return Host.new({ config = { connections = { shop = connection } },
      listeners = { orders = orders or ORDERS, audit = AUDIT, orders_spec = spec or SPEC } })
  end

  local function succeeds(host, command)
    local result = host:command({ command, "--conf", "moonbean.lua" })
    assert.equal(0, result.status, result.stdout .. result.stderr)
  end

  it("runs specs and checks, and leaves the real database alone", function()
    db:query("CREATE TABLE orders (id int); INSERT INTO orders VALUES (1)")
    local host = project(db.connection)
    succeeds(host, "test")
    succeeds(host, "check")
    assert.same({ 1 }, db:column("SELECT id FROM orders"))
    assert.is_nil(db:value("SELECT to_regnamespace('moonbean')"))
  end)

  it("goes after a spec that fails, and with the next run after one that was killed", function()
    server:query("CREATE DATABASE moonbean_test_1000_0123456789ab")
    local host = project(db.connection, nil, [[it("fails", function()
      require("moonbean.testing").start("orders"):query("TABLE nowhere") end)]])
    assert.matches('relation "nowhere" does not exist', host:command({ "test", "--conf", "moonbean.lua" }).stdout)
  end)

  it("shows check a migration that is wrong, or that differs from the one applied", function()
    local host = project(db.connection, (ORDERS:gsub("text%[%]", "txt")))
    assert.matches('orders.lua:3: migration 001: type "txt" does not exist',
      host:command({ "check", "--conf", "moonbean.lua" }).stderr)
    host:write_listener("orders", ORDERS)
    host:restart():write_listener("orders", (ORDERS:gsub("id int", "id bigint")))
    assert.matches("migration 001 has changed since it was applied",
      host:command({ "check", "--conf", "moonbean.lua" }).stderr)
  end)

  it("is a copy of testTemplate, for tables that other programs make", function()
    local template, source = server:database(), ORDERS:gsub("PRIMARY KEY", "REFERENCES invoices")
    template:query("CREATE TABLE invoices (id int PRIMARY KEY)")
    assert.matches("see testTemplate",
      project(db.connection, source):command({ "check", "--conf", "moonbean.lua" }).stderr)
    succeeds(project({ adapter = "postgres", url = db.url, testTemplate = template.name }, source), "check")
  end)

  it("gives one error for what is missing, which testUrl gets around", function()
    local url = server:url(db.name, "app")
    for password, problem in pairs({ x = "grant the account CREATEDB", y = "password authentication failed" }) do
      local host = project({ adapter = "postgres", url = url, password = password })
      local result = host:command({ "check", "--conf", "moonbean.lua" })
      assert.equal(1, result.status)
      assert.matches("^[^\n]*cannot make a throwaway database for the connection shop[^\n]*" .. problem .. "[^\n]*\n$",
        result.stderr)
      assert.matches("audit.-ok.-orders.-unchecked", result.stdout)
      assert.matches(problem, host:command({ "test", "--conf", "moonbean.lua" }).stdout)
    end
    succeeds(project({ adapter = "postgres", url = url, password = "y", testUrl = server:url() }), "check")
  end)
end)
