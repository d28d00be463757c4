-- The orders job with PostgreSQL as the data source, against a consumer written for it by hand.
local Host = require("spec.support.host")
local Postgres = require("spec.support.postgres")
local common = require("spec.brokers.common")
local pretty = require("pl.pretty")
local system = require("spec.support.system")
local trial = require("bench.trial")

local TABLE = "CREATE TABLE orders (id bigint PRIMARY KEY, customer text, amount float8)"
local HANDLER = [[
  local order = message:json()
  ctx.db:%s("INSERT INTO orders VALUES (?, ?, ?)", order.id, order.customer, order.amount)]]
local BATCHED = [[return { activationConfig = %s, migrations = { ["001"] = %q }, onMessages = function(messages, ctx)
  local ids, customers, amounts = {}, {}, {}
  for index, message in ipairs(messages) do
    local order = message:json()
    ids[index], customers[index], amounts[index] = order.id, order.customer, order.amount
  end
  ctx.db:write("INSERT INTO orders SELECT * FROM unnest(?::int8[], ?::text[], ?::float8[])", ids, customers, amounts)
end }]]
-- The bodies of load/order.c.
local FILL = [[
  SELECT count(moonbean.send('orders', rpad(format('{"id":%s,"customer":"customer-%s","amount":%s.25,"currency":"EUR",'
    '"sku":"SKU-%s","quantity":%s,"note":"', id, id % 9973, id % 1000, id % 7919, id % 5 + 1), 254, 'n') || '"}',
    '{"tier": "gold", "region": "EU"}')) FROM generate_series($1::int, $2::int) AS id]]
local FILL_AT_ONCE = 100000
local CONNECTIONS = { near = { 4, 8, 16, 32 }, far = { 16, 32, 64, 96 } }
local ORDERS_BY_HAND = 4000

-- A server with its default settings, but for room for the connections. `far` puts it 1 ms away.
local function database(distance)
  local server = Postgres.start({ durable = true, settings = "max_connections = 250" })
  local db = server:database()
  db.connection.lease = nil
  if distance == "far" then
    local port = system.free_port()
    common.await_port(port, trial.spawn_load("delay", { port = port, target = server.port }))
    db.connection.url = db.url:gsub(":%d+/", ":" .. port .. "/")
  end
  return db
end

local function verify(db, count)
  trial.expect("rows|first|last|correct", ("%d|1|%d|%d"):format(count, count, count), db:value([[
    SELECT concat_ws('|', count(*), min(id), max(id),
      count(*) FILTER (WHERE customer = 'customer-' || id % 9973 AND amount = id % 1000 + 0.25)) FROM orders]]))
end

local best_connections = {}

local function by_hand(distance)
  local db, count, best = database(distance), trial.size(ORDERS_BY_HAND), { rate = 0 }
  db:query(TABLE .. "; CREATE TABLE inbox (id bigint PRIMARY KEY)")
  for index, connections in ipairs(CONNECTIONS[distance]) do
    local load = { path = db.connection.url, first = (index - 1) * count + 1, count = count, connections = connections }
    local rate = trial.load("postgres", load).rate
    if rate > best.rate then best = { rate = rate, connections = connections } end
  end
  verify(db, count * #CONNECTIONS[distance])
  best_connections[distance] = best.connections
  return best
end

-- Near the server every setting is the default. Far from it, the host has the C consumer's connections.
local function start(distance, method, config)
  local connections = distance == "far" and (best_connections.far or by_hand("far").connections) or nil
  local db = database(distance)
  db.connection.poolSize = connections
  config = trial.merged({ destinationLookup = "orders", dataSourceLookup = "shop", maxSession = connections }, config)
  local source = method == "onMessages" and BATCHED:format(pretty.write(config), TABLE)
    or trial.listener({ config = config, handler = HANDLER:format(method), migrations = { ["001"] = TABLE } })
  local host = Host.new({ config = { connections = { shop = db.connection } }, listeners = { orders = source } })
  trial.time_start(host)
  return host, db
end

local function finish(host, db, count, started)
  local figures = trial.figures(host, count, trial.await_handled(host, count) - started)
  local listener = host:listener("orders")
  verify(db, count)
  return trial.merged(figures, { commits = listener.commits, conflicts = listener.conflicts })
end

local function from_local_queue(distance, method, count)
  count = trial.size(count)
  local host, db = start(distance, method)
  local started = trial.send(host, "stomp", { count = count }).started
  return finish(host, db, count, started)
end

local function from_postgres_queue(distance, count)
  count = trial.size(count)
  local host, db = start(distance, "write", { connectionFactoryLookup = "shop", deliveryActive = false })
  for first = 1, count, FILL_AT_ONCE do
    db:query(FILL, first, math.min(first + FILL_AT_ONCE - 1, count))
  end
  db:query("CHECKPOINT")
  return finish(host, db, count, trial.resume(host, "orders"))
end

local near = { "C", trial.define("postgres-c", by_hand, "near") }
local far = { "C", trial.define("postgres-c-far", by_hand, "far") }
local drain = trial.define("postgres-drain", from_postgres_queue, "near", 100000)
local deep = trial.define("postgres-drain-deep", from_postgres_queue, "near", 5000000)
deep.once = true -- it takes minutes

return {
  {
    name = "postgres",
    title = "The orders job into PostgreSQL",
    { "C, with a transaction and an inbox row for each message", near[2] },
    { "Its best number of connections", near[2], "connections", "" },
    { "Local queue, `ctx.db:exec`", trial.define("postgres-exec", from_local_queue, "near", "exec", 80000),
      against = near, must = 3, aim = 5 },
    { "Local queue, `ctx.db:write`", trial.define("postgres-write", from_local_queue, "near", "write", 250000),
      against = near, must = 10, aim = 15 },
    { "Local queue, `onMessages` with one statement for a batch",
      trial.define("postgres-batches", from_local_queue, "near", "onMessages", 250000), against = near },
    { "Draining a PostgreSQL queue of 100,000, `ctx.db:write`", drain, against = near, must = 3, aim = 8 },
  },
  {
    name = "postgres-far",
    title = "The same, with 1 ms more for each round trip",
    { "C, with a transaction and an inbox row for each message", far[2] },
    { "Its best number of connections, which the host gets too", far[2], "connections", "" },
    { "Local queue, `ctx.db:exec`", trial.define("postgres-exec-far", from_local_queue, "far", "exec", 60000),
      against = far, must = 2 },
    { "Local queue, `ctx.db:write`", trial.define("postgres-write-far", from_local_queue, "far", "write", 200000),
      against = far, must = 2 },
    { "Draining a PostgreSQL queue of 100,000", trial.define("postgres-drain-far", from_postgres_queue, "far", 100000),
      against = far, must = 2 },
  },
  {
    name = "postgres-deep",
    title = "A deep PostgreSQL queue",
    { "Draining 5 million", deep, against = { "100,000", drain }, must = 0.8, aim = 0.95 },
  },
}
