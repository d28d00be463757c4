-- A broker and a pool with no way in but this one, under moonbean.testing. Failures return nil and text.
local broker = require("moonbean.native.broker")
local config = require("moonbean.host.config")
local failure = require("moonbean.common.failure")
local ffi = require("ffi")
local files = require("moonbean.native.files")
local json = require("moonbean.json")
local listener = require("moonbean.host.listener")
local native_postgres = require("moonbean.native.postgres")
local pool = require("moonbean.native.pool")
local process = require("moonbean.native.process")
local relay = require("moonbean.native.relay")
local rules = require("moonbean.common.rules")
local schedules = require("moonbean.host.schedules")
local sources = require("moonbean.host.sources")
local spelling = require("moonbean.common.spelling")
local tables = require("moonbean.common.tables")
local test_kit = require("moonbean.native.test_kit")
local throwaway = require("moonbean.testing.throwaway")

ffi.cdef("char *mkdtemp(char *);")

local must = failure.must

local SETTLE_MS = 60000
-- While time passes, nothing runs later than this share of the time since something last ran.
local CLOCK_SLACK = 0.02
local RELAY_QUEUE, RELAY_FAILURES = "/queue/moonbean.testing", "/queue/moonbean.testing.failures"

-- Two listeners of the kit's own. Only a handler can send typed properties, so one relays sends;
-- the other is never run, so its subscription keeps all that is published.
local RELAY = [[return {
  activationConfig = { destinationLookup = "moonbean.testing", maxDeliveries = 1,
    deadLetterQueue = "moonbean.testing.failures" },
  onMessage = function(message, ctx)
    local send = require("moonbean.json").decode(message.properties.send)
    ctx:send(send.destination, send.json and message:json() or message.body, send.options)
  end,
}]]
local RECORDER = [[return {
  activationConfig = { destinationLookup = "/topic/#", deliveryActive = false },
  onMessage = function() end,
}]]

-- Without a subscription, PostgreSQL would drop what is published there.
local KEEP_TOPICS = "INSERT INTO moonbean.queues (name, topic, pattern) VALUES ('/subscription/all', '/topic/#', '')"

local engine = {
  TOPICS = "/subscription/moonbean.testing.topics",
  --- The configuration's PostgreSQL connections, on whose servers throwaway databases are made.
  ---@type table<string, table>
  data_sources = {},
}

---@class moonbean.TestEngine
---@field directory string
---@field broker moonbean.Broker
---@field pool moonbean.Pool
---@field surroundings userdata
---@field http moonbean.FakeHttp?
---@field requests moonbean.OutgoingRequest[]
---@field raised any what the fake raised, until `settle` passes it on
---@field stand_ins table<string, string> local queues, by the outside destinations that they stand for
---@field dead_letter_queues table<string, boolean> those that listeners name
---@field throwaways table<string, moonbean.Throwaway> by connection
---@field data_source string? that of the first listener to be named
---@field timetable moonbean.Timetable
---@field next_timer_ms number how long until one on PostgreSQL is due
local Engine = {}
Engine.__index = Engine

local function temporary_directory()
  local template = (os.getenv("TMPDIR") or "/tmp") .. "/moonbean-test-XXXXXX"
  local path = ffi.new("char[?]", #template + 1, template)
  if ffi.C.mkdtemp(path) == nil then failure.raise("cannot make the directory %s", template) end
  return ffi.string(path)
end

local function any(value)
  return value
end

local OPTIONS = rules.record({
  settings = { any }, activationConfig = { any }, destinations = { any }, connections = { any },
  schedules = { any }, realTime = { rules.boolean }, http = { rules.callable },
})

local function configuration_of(options)
  OPTIONS(options, "options")
  local result = must(config.validate({
    destinations = options.destinations,
    connections = options.connections,
    listeners = { test = { settings = options.settings, activationConfig = options.activationConfig } },
  }))
  local overrides = result.listeners.test
  result.connections = tables.merged(engine.data_sources, result.connections)
  result.listeners = setmetatable({}, { __index = function() return overrides end })
  return result
end

-- The script, and the modules beside it.
local function find_script(directory, name)
  local path = (name:find("^/") and name or directory .. "/" .. name):gsub("%.lua$", "")
  local found, names = must(sources.scan(sources.parent(path))), {}
  for index, script in ipairs(found.scripts) do
    if script.name == path:match("[^/]*$") then return script, found.libs end
    names[index] = script.name
  end
  failure.raise("there is no listener %s.lua%s", path, spelling.hint(name, names))
end

function Engine:answer(request)
  table.insert(self.requests, request)
  if not self.http then return nil, "tests have no network: answer requests with fakeHttp" end
  local ok, reply, problem = pcall(self.http, request)
  if not ok then
    self.raised = self.raised or reply
    return nil, "the fake raised an error"
  end
  if type(reply) ~= "table" then return nil, tostring(problem or "the fake gave no reply") end
  local headers = {}
  for name, value in pairs(reply.headers or {}) do
    headers[name:lower()] = value
  end
  return { status = reply.status or 200, headers = headers, body = reply.body or "" }
end

-- A listener on an outside connection reads a local queue instead.
function Engine:deployment_of(each)
  local deployment = tables.merged(each.deployment, { paused = true })
  if each.activation.connectionFactoryLookup then
    local outside = each.activation.destinationLookup
    self.stand_ins[outside] = self.stand_ins[outside] or ("/queue/inbound." .. #tables.keys(self.stand_ins))
    deployment.destination, deployment.selector = self.stand_ins[outside], each.activation.messageSelector
  end
  return deployment
end

function Engine:prepare_data_source(each, connections)
  local name = each.deployment.dataSource
  if not name then return end
  local fresh = not self.throwaways[name]
  self.throwaways[name] = self.throwaways[name] or throwaway.open(name, connections[name])
  local problem = self.throwaways[name]:migrate(each.deployment)
  if problem then failure.raise("%s", listener.blame(each, problem)) end
  if fresh then must(native_postgres.execute(name, KEEP_TOPICS)) end
end

function Engine:deploy(listeners, connections)
  for _, each in ipairs(listeners) do
    self:prepare_data_source(each, connections)
    local loaded = each.loaded
    each.loaded = nil
    local ok, problem = pool.deploy(self.pool, loaded, self:deployment_of(each))
    if not ok then failure.raise("%s", listener.blame(each, problem --[[@as string]])) end
  end
  for _, each in ipairs(listeners) do
    if each.activation.deliveryActive then pool.resume(self.pool, each.name) end
  end
end

-- `loaded` collects the listeners, so that the caller can free them after a failure.
function Engine:start(directory, names, options, loaded)
  local settings, defaults = configuration_of(options), must(config.validate({}))
  self.directory = temporary_directory()
  test_kit.stop_clock(options.realTime == false)
  self.broker = must(broker.open({
    path = self.directory .. "/test.db", dedupWindowMs = settings.dedupWindow, diskReserveBytes = 0,
  }))
  broker.declare(self.broker, settings.destinations)
  self.surroundings = test_kit.simulate(self.broker, function(request) return self:answer(request) end)
  self.pool = must(pool.open(self.broker, { surroundings = self.surroundings }))
  for _, name in ipairs(rules.list(rules.text)(type(names) == "table" and names or { names }, "names")) do
    local script, libs = find_script(directory, name)
    local each = must(listener.load(script, libs, settings))
    local clash = listener.clash(each, loaded)
    table.insert(loaded, each)
    if clash then failure.raise("%s", clash) end
    self.dead_letter_queues[each.deployment.deadLetterQueue or ""] = true
  end
  self.data_source = loaded[1] and loaded[1].deployment.dataSource
  listener.sort(loaded)
  for name, source in pairs({ ["moonbean.testing"] = RELAY, ["moonbean.testing.topics"] = RECORDER }) do
    local script = { name = name, path = name, source = source }
    table.insert(loaded, 1, (must(listener.load(script, {}, defaults))))
  end
  self:deploy(loaded, settings.connections)
  self.timetable = schedules.simulate(self.broker, options.schedules, self.stand_ins)
  self.timetable:tick()
  return must(self:settle())
end

---@param directory string where the names are looked for
---@param names string|string[]
---@param options moonbean.TestOptions
---@return moonbean.TestEngine?, string?
function engine.open(directory, names, options)
  local self = setmetatable({ http = options.http, requests = {}, stand_ins = {}, dead_letter_queues = {} }, Engine)
  self.throwaways = {}
  local loaded = {}
  local ran, started, problem = pcall(failure.catch, self.start, self, directory, names, options, loaded)
  if ran and started then return self end
  for _, each in ipairs(loaded) do
    if each.loaded then pool.discard(each.loaded) end
  end
  self:close()
  return nil, ran and problem or started
end

function Engine:close()
  if self.pool then pool.close(self.pool) end
  if self.broker then broker.close(self.broker) end
  test_kit.stop_clock(false)
  for _, each in pairs(self.throwaways) do
    local problem = each:close()
    if problem then io.stderr:write(problem, "\n") end
  end
  if not self.directory then return end
  for _, name in ipairs(files.list(self.directory) or {}) do
    os.remove(self.directory .. "/" .. name)
  end
  os.remove(self.directory)
end

-- Returns whether the data sources had anything to deliver.
---@return boolean?, string?
function Engine:relay()
  local any_moved = false
  self.next_timer_ms = math.huge
  for name in tables.sorted(self.throwaways) do
    local moved, next_timer_ms = relay.collect(self.broker, name)
    if not moved then return nil, next_timer_ms end
    any_moved, self.next_timer_ms = any_moved or moved > 0, math.min(self.next_timer_ms, next_timer_ms)
  end
  return any_moved
end

---@param quiet_calls number? if there have been just so many calls, the data sources have nothing new
---@return true?, any
function Engine:settle(quiet_calls)
  local until_ms = process.monotonic_ms() + SETTLE_MS
  repeat
    local idle, raised = pool.await_idle(self.pool, math.max(0, until_ms - process.monotonic_ms())), self.raised
    self.raised = nil
    if raised then return nil, raised end
    if not idle or process.monotonic_ms() > until_ms then
      return nil, "the listeners are still busy after a minute; do they send to each other for ever?"
    end
    if quiet_calls and quiet_calls == self:calls() then return true end
    local moved, problem = self:relay()
    if problem then return nil, problem end
  until not moved
  return true
end

---@param queue string canonical
---@param action "remove"? in place of listing them
---@return moonbean.StoredMessage[]
function Engine:browse(queue, action)
  local messages, cursor = {}, nil
  repeat
    local scan = { queue = queue, action = action or "browse", cursor = cursor }
    local step, problem, code = broker.walk(self.broker, scan)
    if code == "not_found" then break end
    step = assert(step, problem)
    cursor = step.cursor
    table.move(step.messages, 1, #step.messages, #messages + 1, messages)
  until not cursor
  return messages
end

---@return moonbean.StoredMessage[]
function Engine:dead_letters()
  local queues = {}
  for _, queue in ipairs(broker.status(self.broker).destinations) do
    if queue.name:find("^/queue/DLQ%.") or self.dead_letter_queues[queue.name] then queues[queue.name] = true end
  end
  local letters = {}
  for name in tables.sorted(queues) do
    letters = tables.joined(letters, self:browse(name))
  end
  return letters
end

---@return true?, any
function Engine:produce(destination, body, headers)
  local all = { ["content-type"] = type(body) == "table" and "application/json" or nil }
  for name, value in pairs(headers or {}) do
    all[name] = type(value) == "string" and value or json.encode(value)
  end
  all.destination = self.stand_ins[destination] or destination
  local message = { headers = all, body = type(body) == "table" and json.encode(body) or body or "" }
  local ok, problem = broker.commit(self.broker, { message })
  if not ok then return nil, problem end
  return self:settle()
end

---@return true?, any
function Engine:send(destination, body, options)
  local send = { destination = self.stand_ins[destination] or destination, options = options }
  send.json = type(body) == "table"
  -- The relay, like any handler, could send past a maxDepth.
  local given = type(options) == "table" and options or {}
  local headers = tables.merged(type(given.properties) == "table" and given.properties or {},
    { destination = send.destination, ["dedup-id"] = given.dedupId })
  if not test_kit.has_room(self.broker, headers) then return nil, destination .. " is full" end
  local ok, problem = self:produce(RELAY_QUEUE, body, { send = json.encode(send) })
  if not ok then return nil, problem end
  local failed = self:browse(RELAY_FAILURES)[1]
  if not failed then return true end
  self:browse(RELAY_FAILURES, "remove")
  return nil, (failed.properties.deadLetterReason:gsub("^moonbean%.testing:%d+: ", ""))
end

function Engine:calls()
  local count = 0
  for _, status in ipairs(pool.status(self.pool)) do
    count = count + status.acknowledged + status.failed + status.deadLettered + status.snoozed
  end
  return count
end

-- In steps, because what runs on the way may set timers of its own, as a retry does.
---@return true?, any
function Engine:advance(duration)
  local left, problem = failure.catch(rules.duration(0), duration, "duration")
  if not left then return nil, problem end
  local quiet_ms, calls = 0, self:calls()
  while left > 0 do
    local step = math.min(left, math.max(10, math.floor(quiet_ms * CLOCK_SLACK)))
    step = math.min(step, math.max(1, broker.due_in(self.broker)), self.next_timer_ms)
    step = math.min(step, math.max(1, math.ceil(self.timetable:tick())))
    broker.advance(self.broker, step)
    self.timetable:tick()
    self.next_timer_ms = self.next_timer_ms - step
    local ok, raised = self:settle(self.next_timer_ms > 0 and step < left and calls or nil)
    if not ok then return nil, raised end
    local calls_now = self:calls()
    left, quiet_ms, calls = left - step, calls_now == calls and quiet_ms + step or 0, calls_now
  end
  return true
end

return engine
