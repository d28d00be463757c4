-- Messages on a timetable. A firing and the time up to which its schedule has run commit together,
-- so each happens once whatever restarts come between.
local broker = require("moonbean.native.broker")
local cron = require("moonbean.cron")
local failure = require("moonbean.failure")
local json = require("moonbean.json")
local process = require("moonbean.native.process")
local rules = require("moonbean.rules")
local selector = require("moonbean.native.selector")
local tables = require("moonbean.tables")

local schedules = {}

---@class moonbean.Schedule
---@field cron string
---@field times moonbean.Cron
---@field destination string
---@field body string
---@field headers table<string, string>

-- The wall clock may be set meanwhile.
local LONGEST_WAIT_MS = 60000
local RETRY_MS = 1000
-- A schedule that has run further ahead of the clock than this did so while the clock was wrong.
local WRONG_CLOCK_SECONDS = 2 * 86400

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

local SCHEDULE = rules.record({
  cron = { rules.text, required = true },
  destination = { rules.destination, required = true },
  body = { body, default = "" },
  headers = { rules.map(header), default = {} },
})

local function schedule_rule(value, key)
  local schedule = SCHEDULE(value, key)
  schedule.times = rules.checked(key .. ".cron", cron.parse(schedule.cron))
  -- Trying a selector makes a message of the headers, which checks them.
  rules.checked(key .. ".headers", selector.matches("", { headers = schedule.headers }))
  if type(value.body) == "table" then
    schedule.headers = tables.merged({ ["content-type"] = "application/json" }, schedule.headers)
  end
  return schedule
end

--- Checks the `schedules` section.
---@param section any
---@return table<string, moonbean.Schedule>?, string?
function schedules.validate(section)
  return failure.catch(rules.map(schedule_rule), section or {}, "schedules")
end

---@class moonbean.Timetable
---@field private broker moonbean.Broker
---@field private plan table<string, moonbean.Schedule>
---@field private due table<string, integer?> epoch seconds
local Timetable = {}
Timetable.__index = Timetable

---@param handle moonbean.Broker
---@param plan table<string, moonbean.Schedule>
---@return moonbean.Timetable
function schedules.open(handle, plan)
  return setmetatable({ broker = handle, plan = plan, due = {} }, Timetable)
end

local function firing(name, schedule, due)
  local headers = tables.merged(schedule.headers, {
    destination = schedule.destination,
    persistent = "true",
    schedule = name,
    scheduledTime = ("%d000"):format(due),
  })
  return { headers = headers, body = schedule.body }
end

--- Fires the schedule if it is due, once for however many times were missed.
---@private
---@return integer? due when it is next; nil if the commit failed
function Timetable:advance(name, schedule, now)
  local key, messages = "schedules/" .. name, {}
  local reached, expression = (broker.recall(self.broker, key) or ""):match("^(%d+) (.*)$")
  -- A new or edited schedule counts from now.
  if expression == schedule.cron and tonumber(reached) <= now + WRONG_CLOCK_SECONDS then
    local due = assert(cron.next(schedule.times, math.floor(tonumber(reached) or now)))
    if due > now then return due end
    messages[1] = firing(name, schedule, due)
  end
  local done, problem = broker.commit(self.broker, messages, { [key] = ("%d %s"):format(now, schedule.cron) })
  if not done then process.log("warn", "a schedule is held up", "schedule", name, "error", problem) end
  return done and cron.next(schedule.times, now)
end

--- Fires what is due.
---@return number? milliseconds until the next call is wanted; nil if there are no schedules
function Timetable:tick()
  if not next(self.plan) then return nil end
  local wait = LONGEST_WAIT_MS
  for name, schedule in tables.sorted(self.plan) do
    local now, due = math.floor(process.wall_ms() / 1000), self.due[name]
    if not due or due <= now or due > now + WRONG_CLOCK_SECONDS then due = self:advance(name, schedule, now) end
    self.due[name] = due
    wait = math.min(wait, due and math.max(0, due * 1000 - process.wall_ms()) or RETRY_MS)
  end
  return wait
end

return schedules
