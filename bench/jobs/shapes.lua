-- How the cost grows with the number of subscriptions and the size of the data.
local trial = require("bench.trial")

local TOPIC = "/topic/orders"
local HITS = { ["001_hits"] = "CREATE TABLE hits (listener INTEGER, id INTEGER)" }

-- Each subscription gets every message, or with `selective` only those that carry its key.
local function subscriptions(count, selective)
  local listeners = {}
  for key = 0, count - 1 do
    listeners["orders" .. key] = trial.listener({
      config = { destinationLookup = TOPIC, messageSelector = selective and "key = " .. key or nil },
      migrations = HITS,
      handler = ('ctx.db:exec("INSERT INTO hits VALUES (%d, ?)", message:json().id)'):format(key),
    })
  end
  local host = trial.host({ listeners = listeners })
  local messages = trial.size(selective and 300000 or 300000 / count)
  local deliveries = selective and messages or messages * count
  local started = trial.send(host, "stomp", { destination = TOPIC, count = messages, keys = count }).started
  local figures = trial.figures(host, deliveries, trial.await_handled(host, deliveries) - started)
  trial.expect("rows", deliveries, host:value("SELECT count(*) FROM hits"))
  trial.expect("distinct rows", deliveries, host:value("SELECT count(*) FROM (SELECT DISTINCT * FROM hits"
    .. (selective and (" WHERE id %% %d = listener)"):format(count) or ")")))
  return figures
end

local single = trial.define("fan-out-1", subscriptions, 1)
local ONE = { "one", single }

local function delivering(label, name, count, selective)
  return { label, trial.define(name .. count, subscriptions, count, selective), "rate", "deliveries/s", against = ONE }
end

local topics = {
  name = "topics",
  title = "Topics, with a row for each delivery",
  { "One subscription", single, "rate", "deliveries/s", against = { "plain", trial.plain } },
  delivering("Fan-out to 10", "fan-out-", 10),
  delivering("Fan-out to 100", "fan-out-", 100),
  delivering("10 selective subscriptions", "selective-", 10, true),
  delivering("1,000 selective subscriptions", "selective-", 1000, true),
}

-- Runs a handler that inserts one number for each message, and checks that each is `expected`.
local function measuring(listener, load, expected)
  local host = trial.host({ listeners = { orders = trial.listener({
    migrations = { ["001_results"] = "CREATE TABLE results (value INTEGER);" .. (listener.setup or "") },
    handler = listener.handler .. '\nctx.db:exec("INSERT INTO results VALUES (?)", value)',
  }) } })
  local count = trial.size(load.count)
  local started = trial.send(host, "stomp", trial.merged(load, { count = count })).started
  local figures = trial.figures(host, count, trial.await_handled(host, count) - started)
  trial.expect("correct rows", count, host:value("SELECT count(*) FROM results WHERE value = " .. expected))
  figures.megabytes = figures.rate * (load.bytes or 0) / 1e6
  return figures
end

local function body(label, bytes, count)
  local run = trial.define("body-" .. bytes, measuring, { handler = "local value = #message.body" },
    { bytes = bytes, count = count }, bytes)
  return { label, run, "megabytes", "MB/s" }
end

local function nested(depth, count)
  local handler = "local part, value = message:json().part, 0\nwhile part do part, value = part.part, value + 1 end"
  local run = trial.define("json-" .. depth, measuring, { handler = handler },
    { depth = depth, bytes = 128 + 42 * depth, count = count }, depth)
  return { ("JSON nested %d deep"):format(depth), run, "megabytes", "MB/s" }
end

local function querying(rows, columns, count)
  local values = {}
  for column = 1, columns do
    values[column] = (column % 2 == 0 and "'text ' || n AS c" or "n AS c") .. column
  end
  local figures = measuring({
    setup = ("CREATE TABLE wide AS WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s LIMIT %d)"
      .. " SELECT %s FROM s"):format(rows, table.concat(values, ", ")),
    handler = 'local rows = ctx.db:query("SELECT * FROM wide")\nlocal value = rows[#rows].c1',
  }, { count = count }, rows)
  return trial.merged(figures, { values = figures.rate * rows * columns })
end

local function query(rows, columns, count)
  return { ("A query of %d rows by %d columns"):format(rows, columns),
    trial.define("query-" .. rows, querying, rows, columns, count), "values", "values/s" }
end

local sizes = {
  name = "sizes",
  title = "Bodies, JSON and query results",
  body("Bodies of 16 bytes", 16, 400000),
  body("Bodies of 1 KiB", 2 ^ 10, 200000),
  body("Bodies of 64 KiB", 2 ^ 16, 5000),
  body("Bodies of 1 MiB", 2 ^ 20, 320),
  body("Bodies of 16 MiB", 2 ^ 24, 20),
  nested(5, 150000),
  nested(150, 8000),
  query(10, 5, 60000),
  query(5000, 50, 20),
}

return { topics, sizes }
