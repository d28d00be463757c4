-- What listeners that share the writer cost each other, and how long a confirm waits beside them.
local json = require("dkjson")
local system = require("spec.support.system")
local trial = require("bench.trial")

local BACKLOG = 100000
local HITS = { ["001_hits"] = "CREATE TABLE hits (id INTEGER)" }
local INSERT = 'ctx.db:exec("INSERT INTO hits VALUES (1)")'

local function summing(rows)
  return ('ctx.db:value("WITH RECURSIVE c(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM c LIMIT %d)'
    .. ' SELECT sum(i) FROM c")'):format(rows)
end

local NEIGHBOURS = {
  { "brief", "Sleeps 5 ms, sums 1 row", sleep = 5, sql = summing(1) },
  { "heavy", "Sleeps 5 ms, sums 20,000 rows", sleep = 5, sql = summing(20000) },
  { "crowd", "The same, 64 sessions", sleep = 5, sql = summing(20000), config = { maxSession = 64 } },
  { "medium", "Sleeps 20 ms, sums 2,000 rows, 64 sessions", sleep = 20, sql = summing(2000),
    config = { maxSession = 64 } },
  { "commits", "Sleeps 5 ms, commits a row, 64 sessions", sleep = 5, sql = INSERT,
    config = { maxSession = 64, transactionAttribute = "NOT_SUPPORTED" } },
  { "direct", "Sums 20,000 rows at once", sql = summing(20000) },
}

local function paused(name, kind, config, handler)
  config = trial.merged({ destinationLookup = name, deliveryActive = false }, config)
  return trial.listener({ migrations = HITS, handler = handler, config = trial.merged(kind.config or {}, config) })
end

local function neighbour(kind)
  return paused("neighbour", kind, {}, (kind.sleep and ("ctx:sleep(%d)\n"):format(kind.sleep) or "") .. kind.sql)
end

-- Waits for the neighbour to get past `count`. Returns how many it has handled, and when.
local function progress(host, count)
  local handled
  local now = trial.await_status(host, function(status)
    for _, listener in ipairs(status.listeners) do
      if listener.name == "neighbour" then handled = listener.acknowledged end
    end
    return handled > count
  end)
  return handled, now
end

-- Starts the neighbour on a backlog. Returns a function that gives its rate since it got going.
local function start_neighbour(host)
  trial.send(host, "stomp", { destination = "neighbour", count = BACKLOG })
  trial.resume(host, "neighbour")
  system.sleep(0.2 * trial.scale)
  local before, started = progress(host, 0)
  return function()
    local after, finished = progress(host, before)
    assert(after < BACKLOG, "the neighbour ran out of messages")
    return (after - before) / (finished - started)
  end
end

-- Sends a message now and then. Returns a function that stops it, and gives its report.
local function start_probe(host)
  local probe = trial.spawn_load("probe", { port = host.stomp_port, destination = "probe" })
  host:eventually(function() return host:destination("probe") end)
  return function()
    probe:signal("TERM")
    return json.decode(trial.await_exit(probe):stdout())
  end
end

local function together(kind)
  local host = trial.host({ listeners = {
    orders = trial.listener({ config = { deliveryActive = false } }),
    neighbour = kind and neighbour(kind),
  } })
  local count = trial.size(trial.ORDERS)
  trial.send(host, "stomp", { count = count })
  local stop_probe = start_probe(host)
  local neighbours_rate = kind and start_neighbour(host)
  local started = trial.resume(host, "orders")
  local figures = trial.figures(host, count, trial.await_handled(host, count, "orders") - started)
  figures.neighbour = kind and neighbours_rate()
  figures.confirmed99 = stop_probe().confirmed99
  trial.verify_orders(host.db, count)
  return figures
end

-- Its `confirmed99` is what is allowed: one of its holds, timed with no sleep between them, and 5 ms.
local function alone(kind)
  local host = trial.host({ listeners = {
    neighbour = neighbour(kind),
    holds = paused("holds", kind, { maxSession = 1 }, kind.sql),
  } })
  local count = trial.size(100)
  trial.send(host, "stomp", { destination = "holds", count = count })
  local started = trial.resume(host, "holds")
  local hold_ms = (trial.await_handled(host, count, "holds") - started) * 1000 / count
  local rate = start_neighbour(host)
  system.sleep(trial.scale)
  return { neighbour = rate(), confirmed99 = hold_ms + 5 }
end

local function scraping(queues)
  local host, messages = trial.host(), {}
  for index = 1, trial.size(queues) do
    messages[index] = { "queue" .. index, "x" }
  end
  host:send_all(messages)
  local stop_probe, started = start_probe(host), system.now()
  repeat
    local body, now = trial.call(host, "GET", "/metrics")
    assert(body:find("/queue/queue" .. #messages, 1, true), "the last queue is missing from /metrics")
  until now - started > 2 * trial.scale
  return { confirmed99 = stop_probe().confirmed99 }
end

local quick = trial.define("convoy-none", together)
local shares = { name = "convoy", title = "Orders drained beside a neighbour with a backlog" }
local neighbours = { name = "convoy-neighbours", title = "The neighbour meanwhile" }
local confirms = {
  name = "convoy-confirms",
  title = "Send to confirm meanwhile, p99",
  { "No neighbour", quick, "confirmed99", "ms", must = 5 },
}

for _, kind in ipairs(NEIGHBOURS) do
  local label = kind[2]
  local both = trial.define("convoy-" .. kind[1], together, kind)
  local single = trial.define("alone-" .. kind[1], alone, kind)
  table.insert(shares, { label, both, against = { "alone", quick }, must = 0.3, aim = 0.45 })
  table.insert(neighbours, { label, both, "neighbour", against = { "alone", single }, must = 0.3 })
  table.insert(confirms, { label, both, "confirmed99", "ms", against = { "a hold and 5 ms", single }, must = 1 })
end
table.insert(confirms,
  { "During /metrics with 50,000 queues", trial.define("scrape", scraping, 50000), "confirmed99", "ms", must = 5 })

return { shares, neighbours, confirms }
