-- The queues that hold dead letters under names of the user's choosing. The database keeps the
-- list, so that the letters are still found when the listener or the setting has gone.
local broker = require("moonbean.native.broker")
local json = require("moonbean.json")
local tables = require("moonbean.common.tables")

local dead_letter_queues = {}

local KEY = "dead-letter-queues"

--- A dead-letter queue is an ordinary queue, so it may hold other messages too.
dead_letter_queues.IS_DEAD = "deadLetterReason IS NOT NULL"

-- One step may not reach the end of a long queue.
local function may_hold_letters(handle, name)
  local step, _, code = broker.walk(handle,
    { queue = name, action = "browse", selector = dead_letter_queues.IS_DEAD, limit = 1, bodyLimit = 0 })
  if not step then return code ~= "not_found" end
  return step.count > 0 or step.cursor ~= nil
end

--- Returns the queues that are named now, and those named earlier that still hold letters.
--- If the list cannot be stored, the next call tries again.
---@param handle moonbean.Broker
---@param listeners { deployment: { deadLetterQueue: string? } }[]
---@param config moonbean.Config
---@return string[]
function dead_letter_queues.update(handle, listeners, config)
  local chosen, stored = {}, broker.read(handle, KEY) or "[]"
  for _, each in ipairs(listeners) do
    if each.deployment.deadLetterQueue then chosen[each.deployment.deadLetterQueue] = true end
  end
  for _, policy in ipairs(config.destinations) do
    if policy.expiryQueue then chosen[policy.expiryQueue] = true end
  end
  for _, name in ipairs(json.decode(stored) or {}) do
    chosen[name] = chosen[name] or may_hold_letters(handle, name) or nil
  end
  local names = json.array()
  for name in tables.sorted(chosen) do
    names[#names + 1] = name
  end
  if json.encode(names) ~= stored then broker.commit(handle, {}, { [KEY] = json.encode(names) }) end
  return names
end

return dead_letter_queues
