-- Keyed timers, steps and ctx.db:each.
local Postgres = require("spec.support.postgres")
local disk = require("spec.torture.disk")
local system = require("spec.support.system")
local trial = require("bench.trial")

local PLAIN = { "plain", trial.plain }
-- Keys come in no order, as devices' and customers' do.
local KEY = 'local key = "device-" .. message:json().id * 2654435761 % 4294967296\n'

local function timer_listener(destination, delay)
  return trial.listener({ config = { destinationLookup = destination }, migrations = {},
    handler = KEY .. ('ctx:schedule(key, %s, "alarms", key)'):format(delay) })
end

-- Returns the rate.
local function time_handling(host, destination, count)
  local started = trial.send(host, "stomp", { destination = "/queue/" .. destination, count = count }).started
  return count / (trial.await_handled(host, count, destination) - started)
end

local function beside_a_million()
  local host, count = trial.host({ listeners = {
    orders = trial.listener(),
    setting = timer_listener("setting", '"1h"'),
    replacing = timer_listener("replacing", '"2h"'),
  } }), trial.size(1000000)
  local setting = time_handling(host, "setting", count)
  local replacing = time_handling(host, "replacing", trial.size(200000))
  local figures = trial.time_orders(host)
  local timers = host:status().timers
  trial.expect("live timers", count, timers.waiting)
  trial.expect("replaced timers", trial.size(200000), timers.withdrawn)
  return trial.merged(figures, { setting = setting, replacing = replacing })
end

-- They fall due while the host is down, so that firing is all that is timed.
local function firing()
  local host, count = trial.host({ listeners = {
    setting = timer_listener("setting", '"1h"'),
    alarms = trial.listener({ config = { destinationLookup = "alarms" },
      migrations = { alarms = "CREATE TABLE alarms (key TEXT)" },
      handler = 'ctx.db:exec("INSERT INTO alarms VALUES (?)", message.body)' }),
  } }), trial.size(200000)
  time_handling(host, "setting", count)
  host:stop()
  host.options.wrapper = disk.fake_clock("FAKETIME=+2h")
  local started = system.now()
  trial.time_start(host)
  local figures = trial.figures(host, count, trial.await_handled(host, count, "alarms") - started)
  trial.expect("alarms", count .. " " .. count, host:value("SELECT count(*) || ' ' || count(DISTINCT key) FROM alarms"))
  return figures
end

local THREE_STEPS = [[
  for _, name in ipairs({ "reserve", "charge", "ship" }) do
    assert(ctx:step(name, function() return { id = order.id, status = "done" } end).id == order.id)
  end]]

local function stepping()
  local host = trial.orders_host({ config = { maxSession = 64 }, before = THREE_STEPS })
  local figures = trial.time_orders(host, "stomp", { count = 40000 })
  local steps = host:status().steps
  trial.expect("steps stored", 3 * trial.size(40000), steps.stored)
  trial.expect("steps left", 0, steps.kept)
  local listener = host:listener("orders")
  figures.commits, figures.conflicts = listener.commits, listener.conflicts
  return figures
end

local function looping()
  local rows, passes = trial.size(1000000), 5
  local host = trial.orders_host({
    migrations = { wide = ([[CREATE TABLE wide AS WITH RECURSIVE s(n) AS
      (SELECT 1 UNION ALL SELECT n + 1 FROM s LIMIT %d)
      SELECT n, 'customer-' || n AS customer, n + 0.25 AS amount FROM s]]):format(rows) },
    config = { maxSession = 1 },
    handler = ([[local sum = 0
      for row in ctx.db:each("SELECT * FROM wide") do sum = sum + row.n end
      assert(sum == %d)]]):format(rows * (rows + 1) / 2),
  })
  local started = trial.send(host, "stomp", { count = passes }).started
  return trial.figures(host, rows * passes, trial.await_handled(host, passes) - started)
end

-- Drains a queue in PostgreSQL, with that as the data source too.
local function on_postgres(count, config, before)
  local db = Postgres.start({ durable = true }):database():install()
  db.connection.lease, count = nil, trial.size(count)
  db:query([[SELECT count(moonbean.send('orders', json_build_object('id', id, 'customer', 'c', 'amount', 1)))
    FROM generate_series(1, $1::int) id]], count)
  local host = trial.orders_host({
    config = trial.merged({ connectionFactoryLookup = "shop", dataSourceLookup = "shop", deliveryActive = false },
      config),
    handler = "local order = message:json()\n" .. before
      .. '\nctx.db:write("INSERT INTO orders VALUES (?, ?, ?)", order.id, order.customer, order.amount)',
  }, { config = { connections = { shop = db.connection } } })
  local started = trial.resume(host, "orders")
  local figures = trial.figures(host, count, trial.await_handled(host, count) - started)
  trial.expect("rows", count, db:value("SELECT count(*) FROM orders"))
  trial.expect("steps left", 0, db:value("SELECT count(*) FROM moonbean.steps"))
  local listener = host:listener("orders")
  figures.commits, figures.conflicts = listener.commits, listener.conflicts
  return figures
end

local PLAIN_ON_POSTGRES = { "plain", trial.define("pg-no-flow", on_postgres, 50000, {}, "") }
local million, each = trial.define("timers", beside_a_million), trial.define("each", looping)

return { {
  name = "steps",
  title = "Timers, steps and loops over rows",
  { "Orders beside a million live timers", million, against = PLAIN, must = 0.8 },
  { "The host's peak memory with them", million, "peak", "MB" },
  { "Setting them, one to a message", million, "setting", "timers/s" },
  { "Replacing them at random", million, "replacing", "timers/s" },
  { "Firing and handling 200,000 that are due at once", trial.define("firing", firing), "rate", "timers/s" },
  { "Orders of three steps each, with `maxSession` 64", trial.define("three-steps", stepping), against = PLAIN,
    must = 0.01 },
  { "The same on PostgreSQL", trial.define("pg-three-steps", on_postgres, 4000, { maxSession = 64 }, THREE_STEPS),
    against = PLAIN_ON_POSTGRES, must = 0.01 },
  { "Orders that each set a timer, on PostgreSQL",
    trial.define("pg-timers", on_postgres, 50000, {}, KEY .. 'ctx:schedule(key, "1h", "alarms", key)'),
    against = PLAIN_ON_POSTGRES },
  { "`ctx.db:each` over a million rows of three columns", each, "rate", "rows/s" },
  { "The host's peak memory meanwhile", each, "peak", "MB" },
} }
