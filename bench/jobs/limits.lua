-- What held messages and live keys cost the deliveries that go on beside them.
local trial = require("bench.trial")

local MILLION = 1000000
local DISTINCT = 2 ^ 40

local function await_hold(host, reason, keys)
  trial.await_status(host, function(status)
    for _, listener in ipairs(status.listeners) do
      local hold = listener.holds[1]
      if hold and hold.reason == reason and hold.keys == keys then return true end
    end
  end)
end

-- Times further orders, after `done` of them.
local function time_more(host, done, load)
  local count = trial.size(trial.ORDERS)
  local started = trial.send(host, "stomp", trial.merged({ first = done + 1, count = count }, load)).started
  local figures = trial.figures(host, count, trial.await_handled(host, done + count, "orders") - started)
  trial.verify_orders(host.db, done + count)
  return figures
end

-- One region backs off, and the same listener goes on with the other's orders.
local function one_key()
  local host = trial.orders_host({
    config = { limitKey = "region" },
    before = ('if order.id > %d then return ctx:backOff("1h") end'):format(10 * MILLION),
  })
  trial.send(host, "stomp", { first = 10 * MILLION + 1, count = trial.size(MILLION), region = "US" })
  await_hold(host, "backOff", 1)
  return time_more(host, 0)
end

-- Every order has a key of its own, whose rate is remembered for an hour.
local function live_keys(config)
  local host, count = trial.orders_host({ config = config }), trial.size(MILLION)
  trial.send(host, "stomp", { count = count, keys = DISTINCT })
  trial.await_handled(host, count, "orders")
  return time_more(host, count, { keys = DISTINCT })
end

-- Each of another listener's keys has had one call, and has a message that waits for the next.
local function held_keys()
  local config = { destinationLookup = "tenants", limitKey = "key", rateLimit = "1/h" }
  local host = trial.host({ listeners = {
    orders = trial.listener(),
    tenants = trial.listener({ config = config, handler = "" }),
  } })
  local keys = trial.size(MILLION)
  trial.send(host, "stomp", { destination = "tenants", count = 2 * keys, keys = keys })
  await_hold(host, "rateLimit", keys)
  return time_more(host, 0)
end

local plain = { "with none", trial.plain }
local job = { name = "limits", title = "Orders beside held messages and live keys" }
local memory = { name = "limits-memory", title = "The host's peak memory meanwhile" }

for _, row in ipairs({
  { "A million messages held under another key", trial.define("held-key", one_key), plain },
  { "A million live keys, and a new one for each order",
    trial.define("live-keys", live_keys, { limitKey = "key", rateLimit = "1/h" }),
    { "with no limit", trial.define("unlimited-keys", live_keys, {}) } },
  { "A million keys that each hold a message", trial.define("held-keys", held_keys), plain },
}) do
  table.insert(job, { row[1], row[2], against = row[3], must = 0.8 })
  table.insert(memory, { row[1], row[2], "peak", "MB", must = 100 })
end

return { job, memory }
