-- Why a listener gets no messages. The pool knows some of the reasons, and the broker the rest.
local reply = require("moonbean.host.api.reply")

--- The gravest first.
---@type moonbean.HoldReason[]
local REASONS = {
  "paused", "threads", "dataSource", "circuitBreaker", "backOff", "fullDestination", "rateLimit", "maxSessionPerKey",
}

local holds = { REASONS = REASONS }

-- The others are part of running normally.
local STOPS = { dataSource = true, circuitBreaker = true, backOff = true }

local RANKS = {}
for rank, reason in ipairs(REASONS) do
  RANKS[reason] = rank
end

local function graver(a, b)
  if a.reason ~= b.reason then return RANKS[a.reason] < RANKS[b.reason] end
  return (a.keys or 0) < (b.keys or 0)
end

---@param listener moonbean.ListenerReport
---@return moonbean.Hold[]
local function known_to_pool(listener)
  local list = {}
  if listener.state == "paused" then list[#list + 1] = { reason = "paused" } end
  if listener.tooManyAbandoned then list[#list + 1] = { reason = "threads" } end
  if listener.dataSourceDown then
    local cause, retry_time = listener.dataSourceDown, listener.dataSourceRetryTime
    list[#list + 1] = { reason = "dataSource", cause = cause, untilTime = retry_time }
  end
  listener.tooManyAbandoned, listener.dataSourceDown, listener.dataSourceRetryTime = nil, nil, nil
  return list
end

--- Gives each listener its `holds`, and the state "held" if one of them stops it.
---@param listeners moonbean.ListenerReport[]
---@param known_to_broker moonbean.Hold[]
function holds.assign(listeners, known_to_broker)
  local named = {}
  for _, listener in ipairs(listeners) do
    named[listener.name], listener.holds = listener, reply.list(known_to_pool(listener))
  end
  for _, hold in ipairs(known_to_broker) do
    if named[hold.listener] then table.insert(named[hold.listener].holds, hold) end
    hold.listener = nil
  end
  for _, listener in ipairs(listeners) do
    table.sort(listener.holds, graver)
    for _, hold in ipairs(listener.holds) do
      if listener.state == "running" and STOPS[hold.reason] and not hold.keys then listener.state = "held" end
    end
  end
end

return holds
