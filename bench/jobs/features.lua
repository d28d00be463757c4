-- The orders job with one more feature in use, or with something else going on beside it.
local system = require("spec.support.system")
local trial = require("bench.trial")

local PLAIN = { "plain", trial.plain }
local OTHER_IDS = 1e9 -- where the ids of messages that are only there to be in the way begin
local EUROPE = { config = { messageSelector = "region = 'EU'" } }

local function forwarding()
  local host = trial.orders_host({ after = 'ctx:send("invoices", message.body)' })
  local figures = trial.time_orders(host)
  trial.expect("forwarded", trial.size(trial.ORDERS), host:depth("invoices"))
  return figures
end

-- The default delay of a second would be measured instead of the work.
local function failing()
  local host = trial.orders_host({
    config = { redeliveryDelay = "10ms" },
    after = 'if order.id % 100 == 0 and message.deliveryCount == 1 then error("busy") end',
  })
  host.failures = math.floor(trial.size(trial.ORDERS) / 100)
  return trial.time_orders(host)
end

local selector = trial.define("selector", trial.orders, { listener = EUROPE })

local function feature(label, variation, must, aim)
  return { label, variation, against = PLAIN, must = must or 0.6, aim = aim or 0.8 }
end

local features = {
  name = "features",
  title = "Orders with a feature in use",
  feature("A selector", selector),
  feature("1,000 groups", trial.define("groups", trial.orders, { load = { groups = 1000 } })),
  feature("Ten priorities", trial.define("priorities", trial.orders, { load = { priorities = 10 } })),
  feature("A send to a second queue", trial.define("second-queue", forwarding)),
  feature("1% failing once", trial.define("failing", failing), 0.7, 0.9),
}

local function deduplicating()
  local host = trial.orders_host({ before = ("if order.id >= %d then return end"):format(OTHER_IDS) })
  local remembered, count = trial.size(5000000), trial.size(trial.ORDERS)
  trial.send(host, "stomp", { first = OTHER_IDS, count = remembered, dedup = 1, window = 10000 })
  trial.await_handled(host, remembered)
  local started = trial.send(host, "stomp", { count = count, dedup = 1 }).started
  local figures = trial.figures(host, count, trial.await_handled(host, remembered + count) - started)
  trial.send(host, "stomp", { first = OTHER_IDS, count = trial.size(1000), dedup = 1 })
  trial.expect("repeats dropped", trial.size(1000), host:destination("orders").duplicates)
  trial.verify_orders(host.db, count)
  return figures
end

local dedup = {
  name = "dedup",
  title = "Deduplication",
  feature("A random UUID each, 5 million remembered", trial.define("uuids", deduplicating), 0.35, 0.6),
}

local function behind_a_million(listener, load)
  local host, waiting = trial.orders_host(listener), trial.size(1000000)
  trial.send(host, "stomp", trial.merged({ first = OTHER_IDS, count = waiting }, load))
  local figures = trial.time_orders(host)
  trial.expect("still waiting", waiting, host:depth("orders"))
  return figures
end

local SNOOZING = { before = ('if order.id >= %d then return ctx:snooze("1h") end'):format(OTHER_IDS) }

local function falling_due()
  local host, count = trial.orders_host(), trial.size(1000000)
  local due_ms = math.ceil(500 + count / 200)
  local stored = trial.send(host, "stomp", { count = count, due_ms = due_ms })
  local due = stored.started + due_ms / 1000
  trial.expect("handled early", 0, host:listener("orders").acknowledged)
  system.sleep(math.max(0, due - system.now()))
  local figures = trial.figures(host, count, trial.await_handled(host, count) - due)
  trial.verify_orders(host.db, count)
  return trial.merged(figures, { store = stored.rate })
end

local delayed = trial.define("falling-due", falling_due)

local waiting = {
  name = "waiting",
  title = "A million messages waiting on the same queue",
  { "Orders beside unmatched messages", trial.define("unmatched", behind_a_million, EUROPE, { region = "US" }),
    against = { "selector", selector }, must = 0.8 },
  { "Orders beside delayed messages", trial.define("delayed", behind_a_million, {}, { header = "delay:3600000" }),
    against = PLAIN, must = 0.8 },
  { "Orders beside a blocked group",
    trial.define("blocked", behind_a_million, SNOOZING, { header = "JMSXGroupID:held" }), against = PLAIN, must = 0.8 },
  { "Storing the delayed messages", delayed, "store" },
  { "Handling them when all fall due at once", delayed, against = PLAIN },
}

-- A host with a paused listener called `side`, for which `count` messages wait.
local function host_with_side_work(sessions, work, count)
  local host = trial.host({ listeners = {
    orders = trial.listener(),
    side = trial.listener({
      config = { destinationLookup = "side", maxSession = sessions, deliveryActive = false },
      migrations = { ["002_done"] = "CREATE TABLE done (id INTEGER PRIMARY KEY)" },
      handler = work .. '\nctx.db:exec("INSERT INTO done VALUES (?)", message:json().id)',
    }),
  } })
  trial.send(host, "stomp", { destination = "/queue/side", count = count })
  return host
end

local function side_rate(host, count, started)
  local rate = count / (trial.await_handled(host, count, "side") - started)
  trial.expect("rows", count, host:value("SELECT count(*) FROM done"))
  return rate
end

local function blocking()
  local count, orders = trial.size(64 * 80), trial.size(trial.ORDERS)
  local host = host_with_side_work(64, 'ctx:sleep("50ms")', count)
  local resumed = trial.resume(host, "side")
  system.sleep(0.25 * trial.scale)
  local started = trial.send(host, "stomp", { count = orders }).started
  local figures = trial.figures(host, orders, trial.await_handled(host, orders, "orders") - started)
  figures.side = side_rate(host, count, resumed)
  trial.verify_orders(host.db, orders)
  return figures
end

local function computing(sessions)
  local count = trial.size(1500)
  local host = host_with_side_work(sessions, "local x = 1 for i = 1, 200000 do x = (x * 31 + i) % 1000003 end", count)
  return { rate = side_rate(host, count, trial.resume(host, "side")) }
end

local sleepers = trial.define("blocking", blocking)

local instances = {
  name = "instances",
  title = "Slow handlers",
  { "64 instances that each block for 50 ms", sleepers, "side", must = 1100 },
  { "Orders beside them", sleepers, against = PLAIN, must = 0.7 },
  { "Two instances that compute", trial.define("cpu-2", computing, 2),
    against = { "one", trial.define("cpu-1", computing, 1) }, must = 1.7 },
}

local function beside_idle_connections()
  local host = trial.orders_host()
  local before = trial.megabytes(host, "VmRSS")
  local idle = trial.spawn_load("idle", { port = host.stomp_port, count = trial.size(2000) })
  system.eventually(function() return idle:stdout() ~= "" or not idle:running() end)
  assert(idle:running(), idle:stderr())
  local added = trial.megabytes(host, "VmRSS") - before
  local figures = trial.merged(trial.time_orders(host), { added = added })
  assert(host.process:descriptors() > trial.size(2000), "the host dropped idle connections")
  return figures
end

local crowded = trial.define("idle-connections", beside_idle_connections)

local connections = {
  name = "connections",
  title = "2,000 idle connections",
  { "Memory that they add", crowded, "added", "MB", must = 100 },
  { "Orders beside them", crowded, against = PLAIN, must = 0.8 },
}

return { features, dedup, waiting, instances, connections }
