-- Messages on a timetable. A firing and the time up to which its schedule has run commit together,
-- so each happens once whatever restarts come between.
local broker = require("moonbean.native.broker")
local cron = require("moonbean.host.cron")
local crypto = require("moonbean.crypto")
local failure = require("moonbean.common.failure")
local json = require("moonbean.json")
local naming = require("moonbean.native.naming")
local process = require("moonbean.native.process")
local rules = require("moonbean.common.rules")
local selector = require("moonbean.native.selector")
local tables = require("moonbean.common.tables")

local schedules = {}

---@class moonbean.Schedule
---@field cron string
---@field times moonbean.Cron
---@field destination string
---@field body string
---@field headers table<string, string>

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

---@class moonbean.Timetable
---@field private broker moonbean.Broker
---@field private plan table<string, moonbean.Schedule>
---@field private due table<string, integer?> epoch seconds
---@field private retry_at_ms number when those that are held up may try again
local Timetable = {}
Timetable.__index = Timetable

---@param handle moonbean.Broker
---@param plan table<string, moonbean.Schedule>
---@return moonbean.Timetable
function schedules.open(handle, plan)
  return setmetatable({ broker = handle, plan = plan, due = {}, retry_at_ms = 0 }, Timetable)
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

-- Names a schedule by what it sends and when, which a rename leaves alone.
local function content_key(schedule)
  local content = table.concat({ schedule.cron, schedule.destination, schedule.body }, "\n")
  return "schedule-contents/" .. crypto.hex(crypto.sha256(content))
end

--- The time up to which the schedule has run, under this name or one that is gone; nil if it is new or
--- its times were edited. Raises if the database cannot be read.
---@private
---@return number?
function Timetable:reached(name, schedule)
  local own, expression = (broker.read(self.broker, "schedules/" .. name) or ""):match("^(%d+) (.*)$")
  local earlier, former = (broker.read(self.broker, content_key(schedule)) or ""):match("^(%d+) (.*)$")
  own = expression == schedule.cron and tonumber(own) or nil
  if not former or self.plan[former] and content_key(self.plan[former]) == content_key(schedule) then return own end
  return math.max(own or 0, assert(tonumber(earlier)))
end

--- Fires the schedule if it is due, once for however many times were missed.
---@private
---@return integer? due when it is next
---@return string? problem
function Timetable:advance(name, schedule, now)
  local read, reached = pcall(self.reached, self, name, schedule)
  if not read then return nil, tostring(reached) end
  local messages = {}
  -- One that has reached no time counts from now.
  if reached and reached <= now + WRONG_CLOCK_SECONDS then
    local due = assert(cron.next(schedule.times, math.floor(reached)))
    if due > now then return due end
    messages[1] = firing(name, schedule, due)
  end
  local done, problem = broker.commit(self.broker, messages, {
    ["schedules/" .. name] = ("%d %s"):format(now, schedule.cron),
    [content_key(schedule)] = ("%d %s"):format(now, name),
  })
  return done and cron.next(schedule.times, now), problem
end

--- Fires what is due.
---@return number milliseconds until the next is due. Call it far more often, as the clock may be set
function Timetable:tick()
  local wait, may_retry = math.huge, process.monotonic_ms() >= self.retry_at_ms
  for name, schedule in tables.sorted(self.plan) do
    local now, due = math.floor(process.wall_ms() / 1000), self.due[name]
    if not due and may_retry or due and (due <= now or due > now + WRONG_CLOCK_SECONDS) then
      local problem
      due, problem = self:advance(name, schedule, now)
      if problem then
        process.log("warn", "a schedule is held up", "schedule", name, "error", problem)
        self.retry_at_ms = process.monotonic_ms() + RETRY_MS
      end
    end
    self.due[name] = due
    wait = math.min(wait, due and math.max(0, due * 1000 - process.wall_ms()) or RETRY_MS)
  end
  return wait
end

return schedules
