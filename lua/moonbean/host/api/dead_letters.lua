-- The /api/dlq routes.
local dead_letter_queues = require("moonbean.host.dead_letter_queues")
local queues = require("moonbean.host.api.queues")
local reply = require("moonbean.host.api.reply")
local walk = require("moonbean.host.api.walk")
local selector = require("moonbean.native.selector")
local shared = require("moonbean.host.api.shared")
local status = require("moonbean.host.api.status")

local dead_letters = {}

local IS_DEAD = dead_letter_queues.IS_DEAD
local GROUPS_SHOWN = 100
-- Reasons may all differ, so only this many are told apart.
local GROUPS_KEPT = 10000
local IDS_SHOWN = 5

---@param request moonbean.ApiRequest
---@param scope moonbean.Scope
---@return moonbean.Place[]
local function every_queue(request, scope)
  reply.check(request.allows("administer"))
  local places = {}
  local function consider(destination)
    if destination.deadLetterQueue and destination.depth > 0 then
      places[#places + 1] = { queue = destination.name, connection = destination.connection }
    end
  end
  if not scope.connection then status.each_destination(request, consider) end
  table.sort(places, function(a, b) return a.queue < b.queue end)
  for _, connection in ipairs(shared.connections(scope)) do
    for _, destination in ipairs(shared.check(shared.census(connection))) do
      consider(destination)
    end
  end
  return places
end

--- A dead-letter queue is an ordinary queue, so it may hold other messages. They are left alone.
---@param request moonbean.ApiRequest
---@return moonbean.Selection
local function selection(request, args)
  local places = args.queue and shared.places(request, queues.resolve(request, args.queue, "administer"), args)
    or every_queue(request, args)
  if not args.selector then return { places = places, selector = IS_DEAD, ids = args.ids } end
  -- Checked alone first, so that an error names the user's own column.
  reply.check(selector.check(args.selector))
  return { places = places, selector = ("(%s) AND %s"):format(args.selector, IS_DEAD), ids = args.ids }
end

local function tally(group, message)
  -- Anybody may send a message with these properties, as text.
  local time = message.properties.deadLetterTime
  time = type(time) == "number" and time == time and time or message.timestamp
  group.count = group.count + 1
  group.firstTime, group.lastTime = math.min(group.firstTime or time, time), math.max(group.lastTime or time, time)
  if #group.ids >= IDS_SHOWN then return end
  table.insert(group.ids, message.id)
  -- A message that was merely sent with a dead letter's properties has only its own id.
  table.insert(group.letterIds, message.letterId or message.id)
end

---@param request moonbean.ApiRequest
function dead_letters.list(request, args)
  local groups, by_key, count = {}, {}, 0
  walk.each(request, selection(request, args), function(message, place)
    local listener = tostring(message.properties.deadLetterListener or "")
    local reason = tostring(message.properties.deadLetterReason)
    local key = table.concat({ place.connection or "", place.queue, listener, reason }, "\n")
    if not by_key[key] and #groups < GROUPS_KEPT then
      by_key[key] = { queue = place.queue, connection = place.connection, listener = listener, reason = reason,
        count = 0, ids = {}, letterIds = {} }
      groups[#groups + 1] = by_key[key]
    end
    if by_key[key] then tally(by_key[key], message) end
    count = count + 1
  end)
  table.sort(groups, function(a, b)
    if a.count ~= b.count then return a.count > b.count end
    if a.lastTime ~= b.lastTime then return a.lastTime > b.lastTime end
    return a.reason < b.reason
  end)
  local shown, others = reply.list(), count
  for index = 1, math.min(#groups, args.limit or GROUPS_SHOWN) do
    shown[index], others = groups[index], others - groups[index].count
  end
  return { count = count, groups = shown, others = others }
end

---@param request moonbean.ApiRequest
function dead_letters.show(request, args)
  return walk.page(request, selection(request, args), args)
end

---@return moonbean.Selection
local function chosen(request, args)
  local selected = selection(request, args)
  if (args.all == true) == (args.ids ~= nil or args.selector ~= nil) then
    reply.refuse("invalid", "choose the dead letters with ids or a selector, or else with all")
  end
  return selected
end

---@param request moonbean.ApiRequest
function dead_letters.drop(request, args)
  return walk.apply(request, chosen(request, args), "remove", args)
end

--- `skipped` counts the chosen letters that have nowhere to go back to.
---@param request moonbean.ApiRequest
function dead_letters.retry(request, args)
  local selected = chosen(request, args)
  local wanted = walk.steps(request, selected, { action = "remove", dryRun = true, limit = args.limit }, function() end)
  local result = walk.apply(request, selected, "retry", args)
  result.skipped = wanted > result.count and wanted - result.count or nil
  return result
end

return dead_letters
