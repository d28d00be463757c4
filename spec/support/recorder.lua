-- A listener that notes each message in the table `seen`, and does what its properties say:
--   fail = N      raises on the first N deliveries      reject = TEXT  rejects it
--   gate = NAME   snoozes until the gate is open        sleep = MS     blocks first
--   undo = N      rolls back the whole group commit on the first N deliveries
--   forward = D   also sends the body to D              only = NAME    only that listener obeys
--   flaky = P     raises by that chance                 busy = P       backs off for a moment, by that chance
-- With a batchSize it takes batches.
local pretty = require("pl.pretty")

local recorder = {}

local SOURCE = [[
local name, activation = %q, %s

local function orders(message)
  local p = message.properties
  return p.only and p.only ~= name and {} or p
end

local function wait(message, ctx)
  local p = orders(message)
  if p.sleep then ctx:sleep(tonumber(p.sleep)) end
  if p.gate and #ctx.db:peek("SELECT 1 FROM gates WHERE name = ?", p.gate) == 0 then
    return ctx:snooze(20)
  end
end

local function record(message, ctx)
  local p = orders(message)
  ctx.db:exec("INSERT INTO seen VALUES (NULL, ?, ?, ?, ?, ?, ?, "
    .. "CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER) - ?)",
    name, message.body, message.deliveryCount, message.id, message.destination, message.groupId,
    message.timestamp)
  if p.forward then ctx:send(p.forward, message.body) end
  if message.deliveryCount <= tonumber(p.undo or 0) then
    ctx.db:exec("INSERT OR ROLLBACK INTO gates VALUES ('open')")
  end
  if message.deliveryCount <= tonumber(p.fail or 0) then error("failed on request") end
  if p.flaky and math.random() < tonumber(p.flaky) then error("failed by chance") end
  if p.busy and math.random() < tonumber(p.busy) then return ctx:backOff(math.random(5)) end
end

local function rejection(message, ctx)
  local reason = orders(message).reject
  return reason and not ctx.db:value("SELECT 1 FROM gates WHERE name = ?", reason) and reason
end

local function onMessage(message, ctx)
  wait(message, ctx)
  record(message, ctx)
  local reason = rejection(message, ctx)
  if reason then return ctx:reject(reason) end
end

local function onMessages(messages, ctx)
  for _, message in ipairs(messages) do
    wait(message, ctx)
  end
  for _, message in ipairs(messages) do
    local reason = rejection(message, ctx)
    if reason then message:reject(reason) else record(message, ctx) end
  end
end

return {
  activationConfig = activation,
  migrations = {
    seen = "CREATE TABLE seen (n INTEGER PRIMARY KEY, listener, body, count, id, destination, grp, late);"
      .. "CREATE TABLE gates (name PRIMARY KEY); INSERT INTO gates VALUES ('open')",
  },
  onMessage = not activation.batchSize and onMessage or nil,
  onMessages = activation.batchSize and onMessages,
}
]]

function recorder.source(name, activation)
  local config = { redeliveryDelay = 10, redeliveryMultiplier = 1 }
  for key, value in pairs(activation) do
    config[key] = value
  end
  return SOURCE:format(name, pretty.write(config))
end

--- Sources by name, from activationConfig tables by name.
function recorder.listeners(activations)
  local sources = {}
  for name, activation in pairs(activations) do
    sources[name] = recorder.source(name, activation)
  end
  return sources
end

--- The bodies that a listener has committed, in order.
function recorder.seen(host, name)
  return host:column(("SELECT body FROM seen WHERE listener = '%s' ORDER BY n"):format(name))
end

--- Waits until they are exactly these.
function recorder.await(host, name, bodies)
  host:eventually(function()
    require("luassert").same(bodies, recorder.seen(host, name))
  end)
end

function recorder.open_gate(host, gate)
  host:query(("INSERT INTO gates VALUES ('%s')"):format(gate))
end

--- Waits until a destination's status has these members.
function recorder.await_status(host, destination, expected)
  host:eventually(function()
    local status, actual = host:destination(destination) or {}, {}
    for key in pairs(expected) do
      actual[key] = status[key]
    end
    require("luassert").same(expected, actual)
  end)
end

--- Calls a route of the management API, which must succeed.
function recorder.api(host, route, arguments)
  local json = require("dkjson")
  local status, body = host:request("POST", "/api/" .. route, json.encode(arguments),
    { ["content-type"] = "application/json" })
  assert(status == 200, body)
  return (json.decode(body))
end

return recorder
