-- Messages on a timetable.
local broker = require("moonbean.native.broker")
local cron = require("moonbean.host.cron")
local failure = require("moonbean.common.failure")
local json = require("moonbean.json")
local naming = require("moonbean.native.naming")
local own = require("moonbean.host.schedules.own")
local postgres = require("moonbean.host.postgres")
local process = require("moonbean.native.process")
local progress = require("moonbean.host.schedules.progress")
local rules = require("moonbean.common.rules")
local selector = require("moonbean.native.selector")
local shared = require("moonbean.host.schedules.shared")
local spelling = require("moonbean.common.spelling")
local tables = require("moonbean.common.tables")
local zones = require("moonbean.common.zones")

local schedules = {}

---@class moonbean.Schedule
---@field cron string
---@field timezone string?
---@field times moonbean.Cron
---@field zone moonbean.Zone?
---@field when string its cron and its zone: if this changes, it counts from then
---@field connection string? the PostgreSQL connection on which hosts share it
---@field destination string
---@field body string
---@field headers table<string, string>

-- The time zone database has these, with no summer time. Few who write them mean that.
local FIXED_ZONES = { EST = "America/New_York", MST = "America/Denver" }

local function as_json(value, key)
  local encoded, text = pcall(json.encode, rules.data(value, key))
  return rules.checked(key, encoded and text or nil, text)
end

local function body(value, key)
  return type(value) == "table" and as_json(value, key) or rules.string(value, key)
end

local function header(value, key)
  return (type(value) == "number" or type(value) == "boolean") and as_json(value, key) or rules.string(value, key)
end

local function load_zone(name, key)
  local place = FIXED_ZONES[name:upper():match("%S+")]
  if place then rules.refuse(key, "%s has no summer time: write %s, or an offset such as -05:00", name, place) end
  return rules.checked(key, zones.load(name))
end

local SCHEDULE = rules.record({
  cron = { rules.text, required = true },
  timezone = { rules.text },
  connection = { rules.text },
  destination = { rules.destination, required = true },
  body = { body, default = "" },
  headers = { rules.map(header), default = {} },
})

local function schedule_rule(value, key)
  local schedule = SCHEDULE(value, key)
  schedule.times = rules.checked(key .. ".cron", cron.parse(schedule.cron))
  schedule.zone = schedule.timezone and load_zone(schedule.timezone, key .. ".timezone")
  schedule.when = schedule.cron .. (schedule.zone and schedule.zone.name ~= "UTC" and " " .. schedule.zone.name or "")
  -- PostgreSQL takes these as text.
  if schedule.connection then as_json({ key, schedule.destination, schedule.headers }, key) end
  -- Trying a selector makes a message of the headers, which checks them.
  rules.checked(key .. ".headers", selector.matches("", { headers = schedule.headers }))
  if type(value.body) == "table" then
    schedule.headers = tables.merged({ [naming.HEADER.contentType] = "application/json" }, schedule.headers)
  end
  return schedule
end

--- Checks the `schedules` section.
---@param section any
---@return table<string, moonbean.Schedule>?, string?
function schedules.validate(section)
  return failure.catch(rules.map(schedule_rule), section or {}, "schedules")
end

--- Raises a failure unless each schedule's connection, if it has one, is one that can share it.
---@param config moonbean.Config
function schedules.check(config)
  for name, schedule in tables.sorted(config.schedules) do
    local key, connection = "schedules." .. name .. ".connection", config.connections[schedule.connection]
    if schedule.connection and not connection then
      rules.refuse(key, "the configuration has no connection %s%s", schedule.connection,
        spelling.hint(schedule.connection, postgres.names(config.connections)))
    elseif connection and connection.adapter ~= "postgres" then
      rules.refuse(key, "%s is a %s connection, and only a postgres one can make a schedule fire once among hosts",
        schedule.connection, connection.adapter)
    end
  end
end

-- A local listener on its destination, unless another there reads from its connection.
local function misplaced_listener(schedule, listeners)
  local found
  for _, each in ipairs(listeners) do
    local from = each.activation.connectionFactoryLookup
    if broker.destination(each.activation.destinationLookup) == schedule.destination then
      if from == schedule.connection then return nil end
      found = found or not from and each.name
    end
  end
  return found
end

--- Warnings about schedules that will do nothing, or nothing that the listeners will see.
---@param listeners moonbean.Listener[]
---@param config moonbean.Config
---@return string[]
function schedules.review(listeners, config)
  local warnings = {}
  for name, schedule in tables.sorted(config.schedules) do
    if not cron.next(schedule.times, math.floor(process.wall_ms() / 1000), schedule.zone) then
      warnings[#warnings + 1] = ("the schedule %s has no time left to fire at"):format(name)
    end
    local listener = schedule.connection and misplaced_listener(schedule, listeners)
    if listener then
      warnings[#warnings + 1] = ("the schedule %s sends to %s in PostgreSQL, but %s reads this host's own; give it"
        .. " connectionFactoryLookup = %q"):format(name, schedule.destination, listener, schedule.connection)
    end
  end
  return warnings
end

---@class moonbean.ScheduleStatus
---@field name string
---@field cron string
---@field timezone string
---@field connection string?
---@field destination string
---@field nextTime number? epoch milliseconds; nil if that is not known yet, or its years are over
---@field lastError string? why it is held up

---@class moonbean.Timetable
---@field private members moonbean.ScheduleProgress[]
---@field private groups (moonbean.OwnSchedules|moonbean.SharedSchedules)[]
local Timetable = {}
Timetable.__index = Timetable

---@param handle moonbean.Broker
---@param plan table<string, moonbean.Schedule>
---@return moonbean.Timetable
function schedules.open(handle, plan)
  local members, by_connection, groups = {}, {}, {}
  for name, schedule in tables.sorted(plan) do
    local connection = schedule.connection or ""
    members[#members + 1] = progress.new(name, schedule)
    by_connection[connection] = by_connection[connection] or {}
    table.insert(by_connection[connection], members[#members])
  end
  for connection, some in tables.sorted(by_connection) do
    groups[#groups + 1] = connection == "" and own.open(handle, some) or shared.open(connection, some)
  end
  return setmetatable({ members = members, groups = groups }, Timetable)
end

--- For the test kit: a timetable whose schedules are all the host's own.
---@param handle moonbean.Broker
---@param section any as in the configuration
---@param stand_ins table<string, string> local queues, by the outside destinations that they stand for
---@return moonbean.Timetable
function schedules.simulate(handle, section, stand_ins)
  local plan, queues = failure.must(schedules.validate(section)), {}
  for outside, queue in pairs(stand_ins) do
    queues[broker.destination(outside) or outside] = queue
  end
  for _, schedule in pairs(plan) do
    schedule.destination = schedule.connection and queues[schedule.destination] or schedule.destination
    schedule.connection = nil
  end
  return schedules.open(handle, plan)
end

--- Fires what is due.
---@return number milliseconds until there is more to do. Call it far more often, as the clock may be set
function Timetable:tick()
  local soonest_ms = math.huge
  for _, group in ipairs(self.groups) do
    soonest_ms = math.min(soonest_ms, group:tick() + process.monotonic_ms())
  end
  return math.max(0, soonest_ms - process.monotonic_ms())
end

--- Gives a firing that is on its way to PostgreSQL a moment to end, before the process does.
function Timetable:close()
  for _, group in ipairs(self.groups) do
    if group.close then group:close() end
  end
end

---@return moonbean.ScheduleStatus[] in the order of their names
function Timetable:status()
  local list = {}
  for index, each in ipairs(self.members) do
    local schedule = each.schedule
    list[index] = {
      name = each.name,
      cron = schedule.cron,
      timezone = schedule.zone and schedule.zone.name or "UTC",
      connection = schedule.connection,
      destination = schedule.destination,
      nextTime = each.due and each.due < math.huge and each.due * 1000 or nil,
      lastError = each.problem,
    }
  end
  return list
end

return schedules
