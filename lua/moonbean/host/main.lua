-- The running host: puts the parts together, reloads them, and takes them apart.
local adapters = require("moonbean.host.adapters")
local broker = require("moonbean.native.broker")
local config = require("moonbean.host.config")
local control = require("moonbean.native.control")
local dead_letter_queues = require("moonbean.host.dead_letter_queues")
local deploy = require("moonbean.host.deploy")
local events = require("moonbean.native.events")
local failure = require("moonbean.common.failure")
local http = require("moonbean.native.http")
local listener = require("moonbean.host.listener")
local outbox = require("moonbean.native.outbox")
local pool = require("moonbean.native.pool")
local ports = require("moonbean.host.ports")
local postgres = require("moonbean.host.postgres")
local process = require("moonbean.native.process")
local readiness = require("moonbean.host.readiness")
local schedules = require("moonbean.host.schedules")
local sources = require("moonbean.host.sources")
local stranded_queues = require("moonbean.host.stranded_queues")
local tables = require("moonbean.common.tables")
local watch = require("moonbean.host.watch")

local host = {}

local log, must = process.log, failure.must

local SAVE_AGAIN_MS = 1000
-- While migrations are being applied on a data source.
local LOOK_SOON_MS = 5

-- What a reload cannot change.
local FIXED = { "db", "nng", "stomp", "http", "webhookUrl", "limits", "dedupWindow", "diskReserve", "watch" }

---@class moonbean.Host
---@field flags table<string, any>
---@field config moonbean.Config
---@field state moonbean.Snapshot
---@field broker moonbean.Broker
---@field pool moonbean.Pool
---@field deployer moonbean.Deployer
---@field ports moonbean.Ports
---@field links table
---@field timetable table
---@field readiness moonbean.Readiness
---@field save_at_ms number? when to try again to store what the deployer could not
---@field knows_postgres boolean? whether any configuration since the start has had a connection to it
---@field outbox moonbean.Outbox?
---@field watch moonbean.Watch?
---@field warned table<string, boolean> so that a reload does not repeat a warning
local Host = {}
Host.__index = Host

function Host:publish(changes)
  self.state = tables.merged(self.state, changes, { urls = self.ports.urls })
  control.publish(self.state)
end

-- Only the default directory may be missing, and only until it has held a listener.
function Host:scan()
  local directory = self.config.listenersDirectory
  local found, problem, missing = sources.scan(directory)
  if missing and directory == "listeners" and not (self.deployer and next(self.deployer.running)) then
    log("warn", "there is no listeners directory; moonbean new NAME makes one", "directory", directory)
    return { scripts = {}, libs = {}, warnings = {} }
  end
  return (must(found, problem))
end

function Host:log_result(result)
  if result.result == "failed" then
    local text = result.kept and "listener failed to load, so its old version goes on" or "listener failed to load"
    log("error", text, "listener", result.name, "error", result.error)
  elseif result.result == "removed" or result.result == "started" then
    log("info", "listener " .. result.result, "listener", result.name)
  elseif result.result ~= "unchanged" then
    local each = self.deployer.running[result.name]
    log("info", "listener " .. result.result, "listener", result.name, "formerly", result.formerly, "destination",
      each.activation.destinationLookup, "maxSession", each.activation.maxSession,
      "state", each.paused and "paused")
    for _, warning in ipairs(each.warnings) do
      log("warn", warning, "listener", result.name)
    end
  end
end

function Host:warn(warnings)
  local warned = {}
  for _, warning in ipairs(warnings) do
    if not self.warned[warning] then log("warn", warning) end
    warned[warning] = true
  end
  self.warned = warned
end

function Host:deploy(found)
  broker.declare(self.broker, self.config.destinations)
  self.knows_postgres = self.knows_postgres or postgres.names(self.config.connections)[1] ~= nil
  local results, warnings = self.deployer:stage(found, self.config)
  local load_errors, names = {}, {}
  for _, result in ipairs(results) do
    self:log_result(result)
    if result.error then
      load_errors[#load_errors + 1] = { name = result.name, file = result.file, error = result.error }
    end
  end
  local listeners = self.deployer:listeners()
  for _, each in ipairs(listeners) do
    names[each.identity] = each.name
  end
  warnings = tables.joined(warnings, stranded_queues.move(self.broker, listeners))
  local letter_queues = dead_letter_queues.update(self.broker, listeners, self.config)
  self:publish({ loadErrors = load_errors, deadLetterQueues = letter_queues, listenerNames = names,
    waits = self.deployer:waits() })
  self:warn(tables.joined(found.warnings, listener.review(listeners, self.config, self:failed()), warnings))
  return results
end

-- The paths of the scripts that failed to load, by name.
function Host:failed()
  local failed = {}
  for _, entry in ipairs(self.state.loadErrors) do
    failed[entry.name] = entry.file
  end
  return failed
end

function Host:save()
  local ok, problem = self.deployer:save()
  if not ok and not self.save_at_ms then
    log("warn", "cannot store the listeners' pauses and identities, and will keep trying", "error", problem)
  end
  self.save_at_ms = not ok and process.monotonic_ms() + SAVE_AGAIN_MS or nil
end

function Host:release()
  self:save()
  self.deployer:release()
  self.links:apply(self.config.connections, self.deployer:inbound(), self.deployer:listeners())
  self.timetable = schedules.open(self.broker, self.config.schedules)
end

---@return string?
function Host:failed_names()
  local names = {}
  for index, entry in ipairs(self.state.loadErrors) do
    names[index] = entry.name
  end
  return names[1] and table.concat(names, ", ")
end

-- Why the host has yet to be ready, and whether that needs only a moment. A data source in trouble is
-- no reason: it holds its own listeners, and must not turn away everybody's messages.
function Host:hindrance()
  if self.state.ready then return nil end
  local failed, starting = self:failed_names(), {}
  for name, wait in tables.sorted(self.state.waits) do
    starting[#starting + 1] = wait.brief and name or nil
  end
  if failed then return "failed to load: " .. failed, starting[1] ~= nil end
  return starting[1] and "applying the migrations of " .. table.concat(starting, ", "), starting[1] ~= nil
end

function Host:show_readiness()
  local refusing = self.state.refusing
  local reason = refusing and readiness.REFUSING .. refusing or self:hindrance()
  http.set_ready(not reason, reason)
end

function Host:watch_database()
  local refusing = self.readiness:refusal() or false
  if refusing == self.state.refusing then return end
  self:publish({ refusing = refusing })
  self:show_readiness()
end

-- Readiness is never withdrawn by a reload: one bad script must not turn away everybody's messages.
function Host:announce()
  local was_ready, urls, reason, brief = self.state.ready, self.ports.urls, self:hindrance()
  self:publish({ ready = was_ready or not reason })
  self:show_readiness()
  if was_ready or brief then return end
  log(reason and "warn" or "info", reason and "moonbean is not ready" or "moonbean is ready", "reason", reason,
    "version", process.VERSION, "listeners", #self.deployer:listeners(),
    "nng", urls.nng, "stomp", urls.stomp, "http", urls.http, "webhooks", urls.webhooks)
end

-- Starts the listeners whose data sources have become ready. Returns how soon to look again.
function Host:watch_data_sources()
  if not self.knows_postgres then return math.huge end
  local results, busy = self.deployer:advance(0)
  local load_errors, waits = tables.joined(self.state.loadErrors), self.deployer:waits()
  for _, result in ipairs(results) do
    self:log_result(result)
    load_errors[#load_errors + 1] = result.error and { name = result.name, file = result.file, error = result.error }
  end
  if results[1] then self:release() end
  if results[1] or not tables.equal(waits, self.state.waits) then
    self:publish({ loadErrors = load_errors, waits = waits })
    self:announce()
  end
  return busy and LOOK_SOON_MS or math.huge
end

-- HTTP opens first, to answer health checks during a long migration. Messages are taken only once
-- the subscriptions exist, and handled only once every port is known to be free.
function Host:start()
  local settings = self.config
  if settings.watch then
    self.watch = must(watch.open())
    self.watch:look(settings)
  end
  local found = self:scan()
  self.broker = must(broker.open({
    path = settings.db,
    dedupWindowMs = settings.dedupWindow,
    diskReserveBytes = settings.diskReserve,
  }))
  self.ports = ports.new(self.broker)
  ports.secure(settings, true)
  self.pool = must(pool.open(self.broker, { crashFile = settings.db .. "-flight" }))
  self.deployer = deploy.new(self.broker, self.pool)
  self.readiness = readiness.open(self.broker)
  self.links = adapters.open(self.broker, settings.dedupWindow)
  self:publish({})
  self.ports:open_http(settings, self.pool)
  self:deploy(found)
  self.ports:open_messaging(settings)
  self.ports:route_webhooks(settings)
  self.outbox = must(outbox.start(self.broker))
  self:release()
  self:publish({ refusing = self.readiness:refusal() })
  self:announce()
  process.notify("READY=1")
  process.release_memory()
end

-- Returns the keys whose new values must wait for a restart.
function Host:reconfigure()
  local settings, waiting = config.require(self.flags), {}
  for _, key in ipairs(FIXED) do
    if not tables.equal(settings[key], self.config[key]) then waiting[#waiting + 1] = key end
    settings[key] = self.config[key]
  end
  ports.secure(settings)
  process.configure_log(settings.logLevel, settings.logFormat == "json")
  self.config = settings
  return waiting
end

---@return moonbean.ControlReply
function Host:reload()
  local errors = {}
  local function attempt(consequence, step, ...)
    local result, problem = failure.catch(step, ...)
    if problem then
      log("error", consequence, "error", problem)
      errors[#errors + 1] = problem
    end
    return result
  end
  process.notify("RELOADING=1")
  self:publish({ reloading = true })
  local waiting = attempt("the configuration failed to load, so the old one stays", self.reconfigure, self) or {}
  local warnings = {}
  for index, key in ipairs(waiting) do
    warnings[index] = key .. " has changed, which takes a restart"
    log("warn", warnings[index])
  end
  -- The new configuration may name other files to watch.
  if self.watch then self.watch:look_soon() end
  local found = attempt("the listeners stay as they are", self.scan, self)
  local results = found and self:deploy(found) or {}
  attempt("webhooks are off", self.ports.route_webhooks, self.ports, self.config)
  self:release()
  self:publish({ reloading = false, errors = errors })
  self:announce()
  process.release_memory()
  log("info", "reload finished", "errors", #errors + #self.state.loadErrors, "failed", self:failed_names())
  process.notify("READY=1")
  return { listeners = results, errors = errors, warnings = tables.joined(warnings, tables.keys(self.warned)) }
end

---@param request moonbean.ControlRequest
---@return moonbean.ControlReply
function Host:answer(request)
  if request.action == "reload" then return self:reload() end
  if request.action == "forget" then
    local forgotten, problem, code = self.deployer:forget(request.listener, self:failed())
    if forgotten then log("info", "listener forgotten", "listener", request.listener) end
    return { forgotten = forgotten, error = problem, code = code }
  end
  if request.action == "restart" then
    local ok, problem, code = self.deployer:restart(request.listener)
    if ok then log("info", "listener restarted", "listener", request.listener) end
    return { error = problem, code = code }
  end
  local paused = request.action == "pause"
  local ok, problem, code = self.deployer:set_paused(request.listener, paused)
  if ok then log("info", paused and "listener paused" or "listener resumed", "listener", request.listener) end
  return { error = problem, code = code }
end

function Host:serve(signals, requests)
  local watching = self.watch
  while true do
    self:watch_database()
    if process.monotonic_ms() >= (self.save_at_ms or 0) then self:save() end
    local edit_ms = watching and watching:wait_ms() or math.huge
    local wait_ms = math.min(readiness.LOOK_EVERY_MS, self:watch_data_sources(), self.timetable:tick(), edit_ms)
    local timetable = self.timetable:status()
    if not tables.equal(timetable, self.state.schedules) then self:publish({ schedules = timetable }) end
    local _, asked, edited = events.wait(wait_ms, signals, requests, watching and watching.descriptor)
    local caught = events.take_signals(signals)
    if caught.TERM or caught.INT then break end
    if watching and edited then watching:notice() end
    if caught.HUP or watching and watching:changed(self.config) then self:reload() end
    if asked then control.serve(function(request) return self:answer(request) end) end
  end
  log("info", "stopping")
  process.notify("STOPPING=1")
  events.exit_on_interrupt()
end

-- Accepts a host that is half started. The ports stay open while handlers finish, so that their
-- producers get the confirms.
function Host:close()
  if not self.broker then return end
  control.close()
  self:publish({ ready = false })
  self.ports:stop()
  if self.pool then
    self.deployer:abandon_waits()
    self.links:quiesce()
    pool.stop(self.pool)
  end
  -- Only now, since it may be waiting for another program's lock, and pool.stop ends such waits.
  if self.outbox then outbox.stop(self.outbox) end
  self.ports:close()
  if self.pool then
    pool.close(self.pool)
    self.links:close()
  end
  if self.timetable then self.timetable:close() end
  broker.close(self.broker)
end

--- Runs the host until it is told to stop. Raises a failure if the configuration is wrong.
---@param flags table<string, any>
---@return integer status
function host.run(flags)
  local signals, requests = must(events.catch_signals()), control.descriptor()
  local settings = config.require(flags)
  config.apply(settings)
  process.become_host()
  local self = setmetatable({ flags = flags, config = settings, warned = {} }, Host)
  self.state = {
    version = process.VERSION,
    startedAt = process.wall_ms(),
    ready = false,
    refusing = false,
    reloading = false,
    urls = {},
    loadErrors = {},
    errors = {},
    deadLetterQueues = {},
    listenerNames = {},
    schedules = {},
    waits = {},
  }
  local _, problem = failure.catch(self.start, self)
  if not problem then self:serve(signals, requests) end
  self:close()
  log(problem and "error" or "info", problem and "cannot start: " .. problem or "stopped")
  return problem and 1 or 0
end

return host
