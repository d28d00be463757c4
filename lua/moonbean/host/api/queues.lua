-- The routes that act on one queue or subscription.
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

-- The queue of that name, or a topic's subscriptions.
---@return string[]
local function queues_of(request, name)
  local topic = broker.destination(name, true)
  if not topic or naming.split(topic) ~= "topic" then return { queues.resolve(request, name, "administer") } end
  reply.check(request.allows("administer"))
  local subscriptions = {}
  status.each_destination(request, function(destination)
    if destination.topic == topic then subscriptions[#subscriptions + 1] = destination.name end
  end)
  if not subscriptions[1] then reply.refuse("not_found", "there is no subscription to %s", topic) end
  return subscriptions
end

---@param request moonbean.ApiRequest
function queues.retry_now(request, args)
  local count = 0
  for _, queue in ipairs(queues_of(request, args.destination)) do
    count = count + reply.check(broker.retry_now(request.broker, queue))
  end
  return { destination = args.destination, count = count }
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
