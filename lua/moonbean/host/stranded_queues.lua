-- A database may hold a queue under a name that now means another destination, or is refused: the
-- queue comp/jms/orders, say, where java:comp/jms/orders is now the queue orders. Nothing could reach
-- its messages, so they are moved.
local broker = require("moonbean.native.broker")
local naming = require("moonbean.native.naming")
local native_identity = require("moonbean.native.identity")
local process = require("moonbean.native.process")
local tables = require("moonbean.common.tables")

local stranded_queues = {}

local QUEUE = naming.PREFIX.queue

-- Only its listener shows that a queue such as module/orders was made by java:module/orders.
local function by_listeners(listeners)
  local targets, consumed = {}, {}
  for _, each in ipairs(listeners) do
    local rest = each.given.destinationLookup:match("^[Jj][Aa][Vv][Aa]:/?(.*)")
    local namespace = rest and rest:lower():match("^(%a+)/")
    local dropped = namespace == "module" or namespace == "jboss" or namespace == "comp"
    if dropped and not rest:lower():find("^comp/env/") and not each.activation.connectionFactoryLookup then
      targets[QUEUE .. rest] = broker.destination(each.deployment.destination)
    end
    consumed[each.deployment.destination] = true
  end
  for name in pairs(consumed) do
    targets[name] = nil
  end
  return targets, consumed
end

local function reachable_name(name)
  return QUEUE .. "was." .. name:sub(#QUEUE + 1, #QUEUE + 250):gsub("[^%w.-]", "_")
end

local function move(handle, name, target)
  local count, cursor = 0, nil
  repeat
    local step, problem = broker.walk(handle, { queue = name, action = "move", target = target, cursor = cursor })
    if not step then return ("cannot move the messages of %s to %s: %s"):format(name, target, problem) end
    count, cursor = count + step.count, step.cursor
  until not cursor
  broker.delete(handle, name, true)
  if count > 0 then
    local text = "moved %d messages to %s from %s, which no longer names that queue"
    process.log("warn", text:format(count, target, name))
  end
  return nil
end

--- Call it once the listeners are deployed, so that their subscriptions exist.
---@param handle moonbean.Broker
---@param listeners moonbean.Listener[]
---@return string[] warnings about messages that could not be moved yet
function stranded_queues.move(handle, listeners)
  local targets, subscribed = by_listeners(listeners)
  local stranded, warnings = {}, {}
  for _, row in ipairs(native_identity.state(handle) or {}) do
    if row.kind == "queue" and row.text then
      subscribed[row.text] = true
    elseif row.kind == "queue" and naming.split(row.name) == "queue" then
      local target = targets[row.name] or broker.destination(row.name) or reachable_name(row.name)
      if target ~= row.name then stranded[row.name] = { target = target, empty = tonumber(row.number) == 0 } end
    end
  end
  for name, queue in tables.sorted(stranded) do
    if queue.empty or naming.split(queue.target) == "queue" or subscribed[queue.target] then
      warnings[#warnings + 1] = move(handle, name, queue.target)
    else
      warnings[#warnings + 1] = ("%s holds messages, but that name now means %s; they move there at the first start or"
        .. " reload at which that has a listener or a durable subscription"):format(name, queue.target)
    end
  end
  return warnings
end

return stranded_queues
