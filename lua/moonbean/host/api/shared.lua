-- The queues that hosts share in PostgreSQL. The routes treat them as they treat the local store's.
local adapters = require("moonbean.native.adapters")
local broker = require("moonbean.native.broker")
local crypto = require("moonbean.crypto")
local json = require("moonbean.json")
local naming = require("moonbean.native.naming")
local native = require("moonbean.native.shared")
local postgres = require("moonbean.native.postgres")
local process = require("moonbean.native.process")
local reply = require("moonbean.host.api.reply")

local shared = {}

--- A queue, and the connection that has it unless the local store does.
---@class moonbean.Place
---@field queue string canonical
---@field connection string?

--- How a request narrows where to look.
---@alias moonbean.Scope { connection: string?, ["local"]: boolean? }

-- The status is needed most when a server has gone silent.
local STATUS_PATIENCE_MS = 3000

local SEND = [[SELECT to_json(count(moonbean.send($1, decode(m ->> 'body', 'base64'), (m -> 'headers')::jsonb)))
  FROM json_array_elements($2::json) m]]

-- Counting a long backlog takes time from the server, so the status does that once a second.
local LONG_BACKLOG, RECOUNT_MS = 10000, 1000
---@type table<string, { queues: moonbean.DestinationReport[], until_ms: number }>
local counted = {}

--- For each PostgreSQL connection, the link that it has for itself.
---@return moonbean.LinkStatus[]
local function keepers()
  local list = {}
  for _, link in ipairs(adapters.status()) do
    if link.direction == "relay" and not link.listener then list[#list + 1] = link end
  end
  return list
end

--- The names of the connections in a request's scope.
---@param scope moonbean.Scope
---@return string[]
function shared.connections(scope)
  if scope.connection and scope["local"] then reply.refuse("invalid", "give connection or local, not both") end
  local names = {}
  for _, link in ipairs(scope["local"] and {} or keepers()) do
    if link.connection == (scope.connection or link.connection) then names[#names + 1] = link.connection end
  end
  if scope.connection and not names[1] then
    reply.refuse("not_found", "there is no PostgreSQL connection %s", scope.connection)
  end
  return names
end

--- Passes on the result of a call on a connection. Its failure is a refusal that offers the way round.
---@generic T
---@param result T?
---@param problem string?
---@param code moonbean.FaultCode?
---@return T
function shared.check(result, problem, code)
  if result == nil and (code == "unavailable" or code == "denied") then
    reply.refuse("unavailable", "%s; --local leaves out the queues in PostgreSQL", problem)
  end
  return reply.check(result, problem, code)
end

local function ask(connection, sql, ...)
  return (json.decode(shared.check(native.ask(connection, sql, ...))))
end

---@param connection string
---@return moonbean.DestinationReport[]?, string?, moonbean.FaultCode?
function shared.census(connection)
  local text, problem, code = native.ask(connection, "SELECT moonbean.census()")
  if not text then return nil, problem, code end
  local queues = json.decode(text) --[[@as table[] ]]
  for _, queue in ipairs(queues) do
    queue.connection, queue.kind, queue.unmatched = connection, naming.split(queue.name) or "pending", 0
    queue.consumers = reply.list(queue.consumers)
    queue.deadLetterQueue = queue.deadLetterQueue or queue.name:find("^/queue/DLQ%.") ~= nil
  end
  return queues
end

---@param connection string
---@return moonbean.DestinationReport[]?, string?
local function recent_census(connection)
  local last = counted[connection]
  if last and process.monotonic_ms() < last.until_ms then return last.queues end
  postgres.limit_waits(STATUS_PATIENCE_MS)
  local queues, problem = shared.census(connection)
  postgres.limit_waits()
  local depth = 0
  for _, queue in ipairs(queues or {}) do
    depth = depth + queue.depth
  end
  counted[connection] = depth >= LONG_BACKLOG and { queues = queues, until_ms = process.monotonic_ms() + RECOUNT_MS }
    or nil
  return queues, problem
end

--- Calls `visit` with each queue of each connection that answers, and returns why the others do not.
---@param visit fun(destination: moonbean.DestinationReport)
---@return { connection: string, error: string }[]
function shared.each_destination(visit)
  local unseen = reply.list()
  for _, link in ipairs(keepers()) do
    local queues, problem = nil, link.lastError
    if not problem then queues, problem = recent_census(link.connection) end
    if problem then unseen[#unseen + 1] = { connection = link.connection, error = problem } end
    for _, queue in ipairs(queues or {}) do
      visit(queue)
    end
  end
  return unseen
end

--- Everywhere in the scope that has a queue of this name. With nowhere, the local store gets to say so.
---@param request moonbean.ApiRequest
---@param queue string canonical
---@param scope moonbean.Scope
---@return moonbean.Place[]
function shared.places(request, queue, scope)
  local places = {}
  for _, connection in ipairs(shared.connections(scope)) do
    if ask(connection, "SELECT to_json(moonbean.has_queue($1))", queue) then
      places[#places + 1] = { queue = queue, connection = connection }
    end
  end
  if scope.connection then
    return places[1] and places or reply.refuse("not_found", "there is no %s on %s", queue, scope.connection)
  end
  local probe = { queue = queue, action = "browse", limit = 0 }
  if not places[1] or select(3, broker.walk(request.broker, probe)) ~= "not_found" then
    table.insert(places, 1, { queue = queue })
  end
  return places
end

--- The one place that a change is meant for. Queues that only share a name are not changed together.
---@param places moonbean.Place[]
---@return moonbean.Place
function shared.only(places)
  local choices = {}
  for index, place in ipairs(places) do
    choices[index] = place.connection and "--connection " .. place.connection or "--local"
  end
  if places[2] then
    reply.refuse("conflict", "there is more than one %s: choose with %s", places[1].queue,
      table.concat(choices, " or "))
  end
  return places[1]
end

--- Returns how many messages the subscription held.
---@param place moonbean.Place
---@return number
function shared.unsubscribe(place)
  local result = ask(place.connection, "SELECT moonbean.unsubscribe($1)", place.queue)
  if result.consumer then reply.refuse("conflict", "%s is in use by %s", place.queue, result.consumer) end
  if not result.count then reply.refuse("not_found", "there is no %s", place.queue) end
  return result.count
end

--- The /api/send route. The messages are sent in one transaction.
---@param request moonbean.ApiRequest
function shared.send(request, args)
  if not (args.connection and args.messages) then reply.refuse("invalid", "connection and messages: required") end
  local connection = shared.connections(args)[1]
  local name, kind = naming.read(args.destination)
  local destination = name and naming.PREFIX[kind or "queue"] .. name or args.destination
  reply.check(request.allows("send", destination))
  local messages = json.array()
  for index, message in ipairs(args.messages) do
    local body = type(message.body) == "string" and message.body
      or type(message.bodyBase64) == "string" and crypto.fromBase64(message.bodyBase64)
    if not body then reply.refuse("invalid", "messages: number %d needs a body or a bodyBase64", index) end
    messages[index] = { body = crypto.base64(body --[[@as string]]), headers = message.headers }
  end
  local fresh = json.decode(reply.check(native.ask(connection, SEND, destination, json.encode(messages))))
  return { destination = destination, sent = #messages, duplicates = #messages - fresh }
end

return shared
