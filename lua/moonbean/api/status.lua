-- Gathers the host's state, for /api/status and /metrics.
local adapters = require("moonbean.native.adapters")
local broker = require("moonbean.native.broker")
local control = require("moonbean.native.control")
local pool = require("moonbean.native.pool")
local process = require("moonbean.native.process")
local reply = require("moonbean.api.reply")

local status = {}

--- A listener that never loaded has only `name`, `path`, `state` and `loadError`.
---@class moonbean.ListenerReport: moonbean.ListenerStatus
---@field state "running"|"paused"|"draining"|"failed"
---@field loadError string?

---@class moonbean.DestinationReport: moonbean.QueueStatus
---@field deadLetterQueue boolean

---@class moonbean.HostStatus: moonbean.BrokerStatus
---@field version string
---@field urls table<string, string>
---@field ready boolean
---@field reloading boolean
---@field errors string[]
---@field startedAt number
---@field time number
---@field uptimeMs number
---@field destinations moonbean.DestinationReport[]
---@field listeners moonbean.ListenerReport[]
---@field connections moonbean.LinkStatus[]

local function by_name(list)
  table.sort(list, function(a, b) return a.name < b.name end)
  return reply.list(list)
end

---@param request moonbean.ApiRequest
---@param snapshot moonbean.Snapshot
---@return moonbean.ListenerReport[]
local function listeners(request, snapshot)
  local list, named = pool.status(request.pool), {}
  for _, listener in ipairs(list) do
    named[listener.name] = listener
  end
  for _, failure in ipairs(snapshot.loadErrors) do
    local listener = named[failure.name]
    if not listener then
      listener = { name = failure.name, path = failure.file, state = "failed" }
      named[failure.name], list[#list + 1] = listener, listener
    end
    listener.loadError = failure.error
  end
  return by_name(list)
end

---@param request moonbean.ApiRequest
---@return moonbean.HostStatus
function status.collect(request)
  local snapshot = control.snapshot()
  local report = broker.status(request.broker) --[[@as moonbean.HostStatus]]
  local chosen = {}
  for _, name in ipairs(snapshot.deadLetterQueues) do
    chosen[name] = true
  end
  for _, destination in ipairs(report.destinations) do
    destination.consumers = reply.list(destination.consumers)
    destination.deadLetterQueue = chosen[destination.name] or destination.name:find("^/queue/DLQ%.") ~= nil
  end
  report.destinations = by_name(report.destinations)
  report.listeners = listeners(request, snapshot)
  report.connections = reply.list(adapters.status())
  for _, link in ipairs(report.connections) do
    link.listener = snapshot.listenerNames[link.listener] or link.listener
  end
  report.refusing = report.refusing or snapshot.refusing or nil
  report.ready = snapshot.ready and not report.refusing
  report.version, report.urls = snapshot.version, snapshot.urls
  report.reloading, report.errors = snapshot.reloading, reply.list(snapshot.errors)
  report.startedAt, report.time = snapshot.startedAt, process.wall_ms()
  report.uptimeMs = math.max(0, report.time - report.startedAt)
  return report
end

return status
