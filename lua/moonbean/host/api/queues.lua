-- The routes that act on one queue or subscription.
local adapters = require("moonbean.native.adapters")
local broker = require("moonbean.native.broker")
local naming = require("moonbean.native.naming")
local reply = require("moonbean.host.api.reply")
local shared = require("moonbean.host.api.shared")
local status = require("moonbean.host.api.status")
local walk = require("moonbean.host.api.walk")

local queues = {}

local HOSTS_OWN = { subscription = true, inbound = true, outbound = true, pending = true }

--- The canonical name of a queue that the request may use. Temporary queues and the host's own
--- belong to other users, so they are for an admin of the whole host.
---@param request moonbean.ApiRequest
---@param name string
---@param action "consume"|"administer"
---@return string
function queues.resolve(request, name, action)
  local canonical = HOSTS_OWN[name:match("^/(%a+)/.")] and name or reply.check(broker.destination(name))
  if naming.split(canonical) == "topic" then
    reply.refuse("invalid", "%s is a topic, which holds no messages: name one of its subscriptions", canonical)
  elseif naming.split(canonical) == "queue" then
    reply.check(request.allows(action, canonical))
  else
    reply.check(request.allows("administer"))
  end
  return canonical
end

---@return moonbean.Selection
local function selection(request, args, action)
  local places = shared.places(request, queues.resolve(request, args.destination, action), args)
  if action == "administer" then places = { shared.only(places) } end
  return { places = places, selector = args.selector, ids = args.ids }
end

---@param request moonbean.ApiRequest
function queues.browse(request, args)
  return walk.page(request, selection(request, args, "consume"), args)
end

---@param request moonbean.ApiRequest
function queues.purge(request, args)
  return walk.apply(request, selection(request, args, "administer"), "remove", args)
end

-- The host's own queues that stand for a name: the subscriptions to a topic, and the queues of the
-- listeners that consume it from an outside system.
---@return string[]
local function stand_ins(request, name)
  local found, canonical = {}, broker.destination(name, true)
  for _, link in ipairs(adapters.status()) do
    if link.direction == "inbound" and (link.destination == name or link.destination == canonical) then
      found[#found + 1] = naming.PREFIX.inbound .. link.listener
    end
  end
  if canonical and naming.split(canonical) == "topic" then
    status.each_destination(request, function(destination)
      if destination.topic == canonical then found[#found + 1] = destination.name end
    end)
    if not found[1] then reply.refuse("not_found", "there is no subscription to %s", canonical) end
  end
  return found
end

---@param request moonbean.ApiRequest
function queues.retry_now(request, args)
  local name, count = args.destination, 0
  local canonical = broker.destination(name, true)
  local is_topic = canonical and naming.split(canonical) == "topic"
  if is_topic then reply.check(request.allows("administer")) end
  local others = request.allows("administer") and stand_ins(request, name) or {}
  for _, queue in ipairs(others) do
    count = count + reply.check(broker.retry_now(request.broker, queue))
  end
  if not is_topic and (canonical or not others[1]) then
    local own, problem, code = broker.retry_now(request.broker, queues.resolve(request, name, "administer"))
    count = count + (others[1] and code == "not_found" and 0 or reply.check(own, problem, code))
  end
  return { destination = name, count = count }
end

---@param request moonbean.ApiRequest
function queues.unsubscribe(request, args)
  reply.check(request.allows("administer"))
  local name = args.name:gsub("^/subscription/", "")
  local place = shared.only(shared.places(request, naming.PREFIX.subscription .. name, args))
  if place.connection then return { name = name, count = shared.unsubscribe(place) } end
  local count = reply.check(broker.delete(request.broker, place.queue))
  reply.check(broker.commit(request.broker, {}))
  return { name = name, count = count }
end

return queues
