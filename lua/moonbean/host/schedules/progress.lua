-- How far one schedule has got, wherever that is recorded.
local cron = require("moonbean.host.cron")
local process = require("moonbean.native.process")
local tables = require("moonbean.common.tables")

local progress = {}

local RETRY_MS = 1000

--- Times are epoch seconds.
---@class moonbean.ScheduleProgress
---@field name string
---@field schedule moonbean.Schedule
---@field reached number? the time up to which it has run; nil until that is known
---@field due number? when it is next, or math.huge if its years are over
---@field problem string? why it is held up
---@field retry_at_ms number on the monotonic clock: it is left alone until then
local Progress = {}
Progress.__index = Progress

---@param name string
---@param schedule moonbean.Schedule
---@return moonbean.ScheduleProgress
function progress.new(name, schedule)
  return setmetatable({ name = name, schedule = schedule, retry_at_ms = 0 }, Progress)
end

--- Works out when it is due, from the time that it has reached.
---@param reached integer
function Progress:locate(reached)
  if reached == self.reached then return end
  self.reached, self.due = reached, cron.next(self.schedule.times, reached, self.schedule.zone) or math.huge
end

--- The same, when nothing holds it up.
---@param reached integer
function Progress:reach(reached)
  if self.problem then process.log("info", "a schedule goes on", "schedule", self.name) end
  self.problem = nil
  self:locate(reached)
end

---@param problem string?
function Progress:hold(problem)
  if problem ~= self.problem then
    process.log("warn", "a schedule is held up", "schedule", self.name, "error", problem)
  end
  self.problem, self.retry_at_ms = problem, process.monotonic_ms() + RETRY_MS
end

--- Those of the message that is due, by their names in a frame, less the destination.
---@return table<string, string>
function Progress:headers()
  return tables.merged(self.schedule.headers,
    { persistent = "true", schedule = self.name, scheduledTime = ("%d000"):format(self.due) })
end

return progress
