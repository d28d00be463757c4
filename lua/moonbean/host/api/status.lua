-- Gathers the host's state, for /api/status and /metrics.
local adapters = require("moonbean.native.adapters")
local broker = require("moonbean.native.broker")
local control = require("moonbean.native.control")
local database = require("moonbean.native.database")
local holds = require("moonbean.host.api.holds")
local json = require("moonbean.json")
local pool = require("moonbean.native.pool")
local process = require("moonbean.native.process")
local reply = require("moonbean.host.api.reply")
local shared = require("moonbean.host.api.shared")

local status = {}

local PAGE_DESTINATIONS = 256
local LOSSY = { lossy = true }

--- A listener that never loaded has only `name`, `path`, `state`, `holds` and `loadError`.
---@class moonbean.ListenerReport: moonbean.ListenerStatus
---@field state "running"|"paused"|"draining"|"held"|"failed"
---@field holds moonbean.Hold[] the gravest first
---@field loadError string?
---@field longHolds number? how often a call has held the writer for long
---@field longHoldAdvice string? if one does now, or has lately

---@class moonbean.DestinationReport: moonbean.QueueStatus
---@field deadLetterQueue boolean
---@field connection string? the PostgreSQL connection that has it. It then has no counters
---@field estimated boolean? its depth is too great to count

---@class moonbean.HostStatus: moonbean.BrokerStatus
---@field version string
---@field urls table<string, string>
---@field ready boolean
---@field reloading boolean
---@field errors string[]
---@field startedAt number
---@field time number
---@field uptimeMs number
---@field listeners moonbean.ListenerReport[]
---@field connections moonbean.LinkStatus[]
---@field schedules moonbean.ScheduleStatus[]
---@field unreachable { connection: string, error: string }[] those whose queues are missing from this report

local function by_name(list)
  table.sort(list, function(a, b) return a.name < b.name end)
  return reply.list(list)
end

---@param request moonbean.ApiRequest
---@param snapshot moonbean.Snapshot
---@return moonbean.ListenerReport[]
local function listeners(request, snapshot)
  local list, named = pool.status(request.pool) --[=[@as moonbean.ListenerReport[]]=], {}
  for _, listener in ipairs(list) do
    named[listener.name] = listener
    listener.longHolds, listener.longHoldAdvice = database.long_holds(request.broker, listener.name)
    local wait = snapshot.waits[listener.name]
    if wait then listener.state, listener.dataSourceDown = wait.paused and "paused" or "running", wait.cause end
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

--- Calls `visit` with each destination. There may be very many, so only a page is held at a time.
--- Returns the rest of the broker's status.
---@param request moonbean.ApiRequest
---@param visit fun(destination: moonbean.DestinationReport)
---@return moonbean.BrokerStatus
function status.each_destination(request, visit)
  local chosen, all_holds, page = {}, {}, nil
  for _, name in ipairs(control.snapshot().deadLetterQueues) do
    chosen[name] = true
  end
  repeat
    page = broker.status(request.broker, { after = page and page.nextPage, limit = PAGE_DESTINATIONS })
    for _, destination in ipairs(page.destinations --[=[@as moonbean.DestinationReport[]]=]) do
      destination.consumers = reply.list(destination.consumers)
      destination.deadLetterQueue = chosen[destination.name] or destination.name:find("^/queue/DLQ%.") ~= nil
      visit(destination)
    end
    page.destinations, page.holds = nil, table.move(page.holds, 1, #page.holds, #all_holds + 1, all_holds)
    if page.nextPage then request.rest() end
  until not page.nextPage
  return page
end

--- All but the destinations, which go to `visit`.
---@param request moonbean.ApiRequest
---@param visit fun(destination: moonbean.DestinationReport)
---@return moonbean.HostStatus
function status.collect(request, visit)
  local report = status.each_destination(request, visit) --[[@as moonbean.HostStatus]]
  report.unreachable = shared.each_destination(visit)
  local snapshot = control.snapshot()
  report.listeners = listeners(request, snapshot)
  holds.assign(report.listeners, report.holds)
  report.holds = nil
  report.connections = reply.list(adapters.status())
  for _, link in ipairs(report.connections) do
    link.listener = snapshot.listenerNames[link.listener] or link.listener
  end
  report.refusing = report.refusing or snapshot.refusing or nil
  report.ready = snapshot.ready and not report.refusing
  report.schedules = reply.list(snapshot.schedules or {})
  report.version, report.urls = snapshot.version, snapshot.urls
  report.reloading, report.errors = snapshot.reloading, reply.list(snapshot.errors)
  report.startedAt, report.time = snapshot.startedAt, process.wall_ms()
  report.uptimeMs = math.max(0, report.time - report.startedAt)
  return report
end

--- Writes the whole status as JSON.
---@param request moonbean.ApiRequest
function status.write(request)
  local names, texts = {}, {}
  local report = status.collect(request, function(destination)
    -- One that is deleted and made again meanwhile comes twice.
    local name = destination.connection and destination.name .. "\0" .. destination.connection or destination.name
    if not texts[name] then names[#names + 1] = name end
    texts[name] = json.encode(destination, LOSSY)
  end)
  table.sort(names)
  request.write(json.encode(report, LOSSY):sub(1, -2), ',"destinations":[')
  for index, name in ipairs(names) do
    request.write(index > 1 and "," or "", texts[name])
  end
  request.write("]}\n")
end

return status
