local naming = require("moonbean.native.naming")
local remote = require("moonbean.cli.remote")
local terminal = require("moonbean.cli.terminal")
local units = require("moonbean.common.units")

local function consumers(queue)
  local names = queue.consumers or {}
  if queue.orphan then return "none (orphan)" end
  return #names > 4 and terminal.count(#names, "consumer") or names[1] and table.concat(names, ", ")
end

local function holds(listener, status)
  local texts = {}
  for _, hold in ipairs(listener.holds or {}) do
    local keys = hold.keys and (" (%s)"):format(terminal.count(hold.keys, "key"))
    local left = hold.untilTime and " for " .. units.show_duration(math.max(hold.untilTime - status.time, 0))
    if hold.reason ~= "paused" then texts[#texts + 1] = hold.reason .. (keys or "") .. (left or "") end
  end
  return texts[1] and table.concat(texts, ", ")
end

local function moment(time)
  return os.date("!%Y-%m-%dT%H:%M:%SZ", math.ceil(time / 1000))
end

-- Nothing, for a hold that is part of running normally or is told of elsewhere.
local function explain(listener, hold)
  local name, remedy = listener.name, "moonbean retry-now " .. listener.destination
  if hold.reason == "threads" then
    return ("%s is held, as %s could not be stopped; moonbean restart %s lets it go on"):format(name,
      terminal.count(listener.abandoned, "call"), name)
  elseif hold.reason == "dataSource" then
    return ("%s is held, as its data source is down: %s"):format(name, hold.cause)
  elseif hold.reason == "circuitBreaker" then
    return ("%s is held by its circuit breaker, which tries a message at %s; %s does so now"):format(name,
      moment(hold.untilTime), remedy)
  elseif hold.reason == "backOff" then
    return ("%s is backing off%s until %s; %s ends that"):format(name,
      hold.keys and " from " .. terminal.count(hold.keys, "key") or "", moment(hold.untilTime), remedy)
  end
end

local SECTIONS = {
  {
    key = "listeners",
    { "LISTENER", "name" },
    { "STATE", "state" },
    { "HELD BY", "heldBy", optional = true },
    { "DESTINATION", "destination" },
    { "BUSY", "busy" },
    { "INSTANCES", "instances" },
    { "HANDLED", "acknowledged" },
    { "FAILED", "failed" },
    { "DEAD", "deadLettered" },
    { "LAST ERROR", "lastError", optional = true, width = 80 },
  },
  {
    key = "destinations",
    { "DESTINATION", "name" },
    { "CONNECTION", "connection", optional = true },
    { "DEPTH", "depth" },
    { "IN FLIGHT", "inFlight" },
    { "DELAYED", "delayed", optional = true },
    { "RETRYING", "retrying", optional = true },
    { "UNMATCHED", "unmatched", optional = true },
    { "EXPIRED", "expired", optional = true },
    { "UNWANTED", "unwanted", optional = true },
    { "DAMAGED", "damaged", optional = true },
    { "OLDEST", function(queue) return queue.oldestAgeMs and units.show_duration(queue.oldestAgeMs) end },
    { "TOPIC", "topic", optional = true },
    { "CONSUMERS", consumers },
  },
  {
    key = "connections",
    { "CONNECTION", "connection" },
    { "ADAPTER", "adapter" },
    { "DIRECTION", "direction" },
    { "LISTENER", "listener", optional = true },
    { "STATE", "state" },
    { "IN FLIGHT", "inFlight" },
    { "LAST ERROR", "lastError", optional = true, width = 120 },
  },
  {
    key = "schedules",
    { "SCHEDULE", "name" },
    { "CRON", "cron" },
    { "ZONE", "timezone" },
    { "DESTINATION", "destination" },
    { "CONNECTION", "connection", optional = true },
    { "NEXT", function(schedule) return schedule.nextTime and moment(schedule.nextTime) end },
  },
}

-- What an operator should look at.
local function concerns(status)
  local list = {}
  local function add(condition, format, ...)
    if condition then list[#list + 1] = format:format(...) end
  end
  add(status.refusing, "producers are being refused: %s", status.refusing)
  add(status.walHeld, "%s", status.walHeld)
  for _, problem in ipairs(status.errors or {}) do
    add(true, "the last reload failed: %s", problem)
  end
  for _, each in ipairs(status.listeners) do
    for _, hold in ipairs(each.holds or {}) do
      list[#list + 1] = explain(each, hold)
    end
    add(each.loadError, "%s failed to load: %s", each.name, each.loadError)
    add(each.longHoldAdvice, "%s", each.longHoldAdvice)
  end
  for _, each in ipairs(status.unreachable or {}) do
    add(true, "the queues of connection %s are not shown: %s", each.connection, each.error)
  end
  for _, link in ipairs(status.connections) do
    add(link.lastLoss, "%s has lost %s on connection %s: %s", link.listener or "the relay",
      terminal.count(link.lost or 0, "message"), link.connection, link.lastLoss)
  end
  for _, schedule in ipairs(status.schedules) do
    add(schedule.lastError, "the schedule %s is held up: %s", schedule.name, schedule.lastError)
  end
  for _, queue in ipairs(status.destinations) do
    local name = queue.name
    add(queue.retrying > 0, "%s has %s in retry: %s", name, terminal.count(queue.retrying, "message"),
      queue.lastError or queue.connection and "the hosts that hold them have the errors" or "the error is not known")
    add(queue.estimated, "the depth of %s is an estimate", name)
    add(queue.unmatched > 0, "%s has %s that no selector wants", name, terminal.count(queue.unmatched, "message"))
    add(name == naming.DAMAGED_QUEUE and queue.depth > 0,
      "%s found damaged on disk; moonbean dlq list --queue %s says where",
      terminal.count(queue.depth, "message"), name)
    add(queue.maxDepth and queue.depth >= queue.maxDepth, "%s is full", name)
    add(queue.waitingForRoomIn, "%s waits for room in %s, which its listener has filled", name, queue.waitingForRoomIn)
    add(queue.orphan, "%s is an orphan that goes on collecting messages; moonbean unsubscribe deletes it", name)
  end
  return list
end

local function show(status)
  terminal.print("moonbean %s, %s, up %s, database %s, WAL %s", status.version, status.ready and "ready" or "not ready",
    units.show_duration(status.uptimeMs), units.show_size(status.databaseBytes), units.show_size(status.walBytes))
  if status.timers.waiting + status.timers.fired + status.steps.kept > 0 then
    terminal.print("%s waiting, %d fired; %s kept", terminal.count(status.timers.waiting, "timer"),
      status.timers.fired, terminal.count(status.steps.kept, "step result"))
  end
  for _, listener in ipairs(status.listeners) do
    listener.heldBy = holds(listener, status)
  end
  for _, columns in ipairs(SECTIONS) do
    if status[columns.key][1] then
      terminal.write("\n")
      terminal.table(columns, status[columns.key])
    end
  end
  for index, concern in ipairs(concerns(status)) do
    terminal.print(index == 1 and "\n! %s" or "! %s", concern)
  end
end

---@type moonbean.Command
return {
  summary = "Show the listeners, destinations and connections, and what needs attention.",
  options = remote.options(),
  run = function(options)
    local host = remote.open(options)
    host:show(host:call("status"), show)
  end,
}
