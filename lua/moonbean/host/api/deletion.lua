-- The /api/delete route.
local broker = require("moonbean.native.broker")
local naming = require("moonbean.native.naming")
local reply = require("moonbean.host.api.reply")
local status = require("moonbean.host.api.status")

local deletion = {}

-- So that no commit holds the writer for long.
local DELETIONS_PER_COMMIT = 256

---@alias moonbean.Doomed { name: string, count: number }

--- Why a destination must stay, if it must.
---@param destination moonbean.DestinationReport
---@param purge boolean?
---@return string?
local function objection(destination, purge)
  if destination.consumers[1] then
    return ("%s is in use by %s"):format(destination.name, destination.consumers[1])
  elseif destination.depth > 0 and not purge then
    return ("%s holds %d message%s: purge it, or delete it with --purge")
      :format(destination.name, destination.depth, destination.depth == 1 and "" or "s")
  end
  return nil
end

--- Calls `visit` with each queue and topic. A topic's consumers are the subscriptions that name it.
---@param request moonbean.ApiRequest
---@param visit fun(destination: moonbean.DestinationReport)
local function each_candidate(request, visit)
  local topics, subscribers = {}, {}
  status.each_destination(request, function(destination)
    if destination.kind == "queue" then visit(destination) end
    if destination.kind == "topic" then topics[#topics + 1] = destination end
    if destination.topic then subscribers[destination.topic] = destination.name end
  end)
  for _, topic in ipairs(topics) do
    topic.consumers = { subscribers[topic.name] }
    visit(topic)
  end
end

--- All are looked at before any is deleted, so that a mistake in one name changes nothing.
---@param request moonbean.ApiRequest
---@return moonbean.Doomed[]
local function named(request, args)
  local list, wanted = {}, {}
  for _, given in ipairs(args.destinations) do
    if naming.split(given) == "subscription" then
      reply.refuse("invalid", "%s is a subscription: use unsubscribe", given)
    end
    local name = reply.check(broker.destination(given))
    if naming.split(name) ~= "queue" and naming.split(name) ~= "topic" then
      reply.refuse("invalid", "%s is neither a queue nor a topic", name)
    end
    reply.check(request.allows("administer", name))
    if not wanted[name] then list[#list + 1] = { name = name } end
    wanted[name] = wanted[name] or list[#list]
  end
  each_candidate(request, function(destination)
    if not wanted[destination.name] then return end
    local problem = objection(destination, args.purge)
    if problem then reply.refuse("conflict", "%s", problem) end
    wanted[destination.name].count = destination.depth
  end)
  for _, doomed in ipairs(list) do
    if not doomed.count then reply.refuse("not_found", "there is no %s", doomed.name) end
  end
  return list
end

---@param request moonbean.ApiRequest
---@return moonbean.Doomed[]
local function unused(request)
  reply.check(request.allows("administer"))
  local list = {}
  each_candidate(request, function(destination)
    if not objection(destination) then list[#list + 1] = { name = destination.name, count = 0 } end
  end)
  return list
end

---@param request moonbean.ApiRequest
function deletion.run(request, args)
  if (args.unused == true) == (args.destinations ~= nil) then
    reply.refuse("invalid", "choose what to delete with destinations, or else with unused")
  elseif args.unused and args.purge then
    reply.refuse("invalid", "purge: only destinations that are named can lose their messages")
  end
  local list = args.unused and unused(request) or named(request, args)
  local result = { deleted = reply.list(), count = 0, kept = reply.list(), dryRun = args.dryRun == true }
  for index, doomed in ipairs(list) do
    ---@type number?, string?
    local count, problem = doomed.count, nil
    if not args.dryRun then count, problem = broker.delete(request.broker, doomed.name, not args.purge) end
    if count then
      result.deleted[#result.deleted + 1], result.count = doomed.name, result.count + count
    elseif not args.unused then
      result.kept[#result.kept + 1] = { name = doomed.name, error = problem }
    end
    if not args.dryRun and (index % DELETIONS_PER_COMMIT == 0 or index == #list) then
      reply.check(broker.commit(request.broker, {}))
      if request.stopping() and index < #list then
        reply.refuse("unavailable", "the host is stopping; this had deleted %d destinations", #result.deleted)
      end
      request.rest()
    end
  end
  return result
end

return deletion
