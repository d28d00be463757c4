-- A listener on an outside broker, against a consumer written for that broker by hand.
local peers = require("bench.peers")
local trial = require("bench.trial")

local function backlog()
  local load = { port = peers.nats_server(), count = trial.size(trial.ORDERS) }
  trial.load("nats", trial.merged(load, { phase = "store" }))
  return load
end

local function by_hand(phase)
  return peers.run("nats", trial.merged(backlog(), { phase = phase }))
end

local function by_listener()
  local load = backlog()
  local connection = { adapter = "nats", url = "nats://127.0.0.1:" .. load.port }
  local host = trial.orders_host({ config = { connectionFactoryLookup = "events", deliveryActive = false } },
    { config = { connections = { events = connection } } })
  local started = trial.resume(host, "orders")
  local figures = trial.figures(host, load.count, trial.await_handled(host, load.count) - started)
  trial.verify_orders(host.db, load.count)
  return figures
end

local listener = trial.define("jetstream-listener", by_listener)
local in_c = trial.define("jetstream-c", by_hand, "drain")

return {
  {
    name = "jetstream",
    title = "Draining a JetStream backlog",
    { "A listener on the nats adapter", listener, against = { "C", in_c }, must = 0.9 },
    { "A C consumer, batched by hand", in_c },
  },
}
