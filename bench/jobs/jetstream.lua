-- A listener on an outside broker, against a consumer written for that broker by hand.
local peers = require("bench.peers")
local trial = require("bench.trial")

local function backlog()
  local load = { port = peers.nats_server(), count = trial.size(trial.ORDERS) }
  trial.load("nats", trial.merged(load, { phase = "store" }))
  return load
end

local function by_hand(acks)
  return peers.run("nats", trial.merged(backlog(), { phase = "drain", acks = acks }))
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
-- Consumers that share a durable must acknowledge each message, as the adapter does. One that is
-- alone can acknowledge a whole batch through its last message.
local shared = trial.define("jetstream-c-shared", by_hand, "each")
local alone = trial.define("jetstream-c-alone", by_hand)

return {
  {
    name = "jetstream",
    title = "Draining a JetStream backlog",
    { "A listener on the nats adapter", listener, against = { "C, shared", shared }, must = 0.9 },
    { "The same", listener, against = { "C, alone", alone } },
    { "C, batched by hand, with an ack for each message", shared },
    { "C, batched by hand, with one ack a batch: unsafe to share", alone },
  },
}
