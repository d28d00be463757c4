-- The same work done by Moonbean and by the alternatives.
local peers = require("bench.peers")
local system = require("spec.support.system")
local trial = require("bench.trial")

local NNG_BATCHES = { batch = 250 }
local SINGLY = { count = 10000, window = 1, batch = 1 }

local nng = trial.define("nng", trial.orders, { mode = "nng", load = NNG_BATCHES })
local redis = trial.define("redis", peers.redis, "redis", {})
local redis_offset = trial.define("redis-offset", peers.redis, "redis-offset", {})
local nats = trial.define("nats", peers.nats, {})
local sqlite = trial.define("sqlite", peers.sqlite)

local orders = {
  name = "orders",
  title = "The orders job",
  { "Moonbean, STOMP with a receipt each", trial.plain, against = { "Redis", redis }, must = 2, aim = 3 },
  { "Moonbean, NNG in batches", nng, against = { "Redis", redis }, must = 2, aim = 3 },
  { "Redis Streams, batched by hand", redis },
  { "Redis Streams as a bare log, with no acks", redis_offset, against = { "Redis", redis } },
  { "NATS JetStream, batched by hand, no fsync", nats, against = { "Redis", redis } },
  { "Bare SQLite inserts, no broker", sqlite, against = { "Redis", redis } },
}

local function one_in_flight()
  local host = trial.orders_host()
  local count = trial.size(SINGLY.count)
  local report = trial.send(host, "latency", { count = count })
  trial.await_handled(host, count)
  trial.verify_orders(host.db, count)
  return report
end

local singly = trial.define("latency-stomp", one_in_flight)
local redis_singly = { "Redis", trial.define("latency-redis", peers.redis, "redis", SINGLY) }

local latency = {
  name = "latency",
  title = "One order in flight",
  { "Send to row committed, p50", singly, "committed50", "ms", against = redis_singly, must = 1, aim = 0.5 },
  { "Send to row committed, p99", singly, "committed99", "ms", against = redis_singly, must = 1, aim = 0.5 },
  { "Send to confirm, p50", singly, "confirmed50", "ms", against = redis_singly },
  { "Send to confirm, p99", singly, "confirmed99", "ms", against = redis_singly },
}

local function milliseconds_to_get(host, path)
  local started = system.now()
  return (select(2, trial.call(host, "GET", path)) - started) * 1000
end

local function store_then_drain(count)
  count = trial.size(count)
  local host = trial.host()
  local stored = trial.send(host, "stomp", { count = count })
  trial.expect("depth", count, host:depth("orders"))
  local figures = { store = stored.rate, storing_peak = trial.megabytes(host, "VmHWM") }
  host:stop()
  host:write_listener("orders", trial.listener({ config = { deliveryActive = false } }))
  figures.restart = trial.time_start(host)
  figures.status = milliseconds_to_get(host, "/api/status")
  figures.metrics = milliseconds_to_get(host, "/metrics")
  local started = trial.resume(host, "orders")
  local drained = trial.figures(host, count, trial.await_handled(host, count) - started)
  figures.drain, figures.draining_peak = drained.rate, drained.peak
  trial.verify_orders(host.db, count)
  return figures
end

local shallow = trial.define("backlog-300k", store_then_drain, 300000)
local ten_million = trial.define("backlog-10m", store_then_drain, 10000000)
local redis_backlog = { "Redis", trial.define("backlog-redis", peers.redis_backlog, 300000) }
local against_shallow = { "300,000", shallow }

local backlog = {
  name = "backlog",
  title = "A backlog of 300,000",
  { "Storing with no consumer", shallow, "store", against = redis_backlog, must = 1.5, aim = 2 },
  { "Draining", shallow, "drain", against = redis_backlog, must = 1.5, aim = 2 },
}

local deep = {
  name = "deep",
  title = "A backlog of 10 million",
  { "Storing", ten_million, "store", against = against_shallow },
  { "Draining", ten_million, "drain", against = against_shallow, must = 0.8, aim = 0.95 },
  { "Most memory while storing", ten_million, "storing_peak", "MB", must = 100 },
  { "Most memory while draining", ten_million, "draining_peak", "MB", must = 100 },
  { "Restart to ready", ten_million, "restart", "ms", against = against_shallow },
  { "/api/status", ten_million, "status", "ms", against = against_shallow },
  { "/metrics", ten_million, "metrics", "ms", against = against_shallow },
}

local SLOW = { count = 300000 }
local slow_redis = { "Redis", trial.define("slow-redis", peers.redis, "redis", SLOW, trial.SLOW_DISK) }

local function on_slow_disk(mode, load)
  return trial.define("slow-" .. mode, trial.orders,
    { mode = mode, load = trial.merged(SLOW, load), host = { env = trial.SLOW_DISK } })
end

local slow_disk = {
  name = "slow-disk",
  title = "Every fsync delayed by 2 ms",
  { "Orders over STOMP", on_slow_disk("stomp"), against = slow_redis, must = 2 },
  { "Orders over NNG", on_slow_disk("nng", NNG_BATCHES), against = slow_redis, must = 2 },
}

return { orders, latency, backlog, deep, slow_disk }
