-- The schedules that hosts share through one PostgreSQL connection. Each host offers every firing,
-- and the server takes the first that is due by its own clock. Nothing here waits for the server.
local json = require("moonbean.json")
local native = require("moonbean.native.shared_schedule")
local process = require("moonbean.native.process")

local shared = {}

-- The server's clock may be set, or another server take its place.
local LOOK_EVERY_MS = 30000
local POLL_MS, CLOSING_MS = 30, 1000

---@class moonbean.SharedSchedules
---@field private connection string
---@field private members moonbean.ScheduleProgress[]
---@field private visit moonbean.ScheduleVisit? the one under way
---@field private asked moonbean.ScheduleProgress[] what it is about
local Shared = {}
Shared.__index = Shared

---@param connection string
---@param members moonbean.ScheduleProgress[]
---@return moonbean.SharedSchedules
function shared.open(connection, members)
  return setmetatable({ connection = connection, members = members, asked = {} }, Shared)
end

---@param each moonbean.ScheduleProgress
---@return moonbean.ScheduleQuestion
local function question(each)
  local schedule = each.schedule
  local asked = { name = each.name, destination = schedule.destination, times = schedule.when, headers = "{}" }
  if each.due and each.due < math.huge then
    asked.known, asked.due = each.reached, each.due
    asked.body, asked.headers = schedule.body, json.encode(each:headers())
  end
  return asked
end

---@private
function Shared:start()
  local questions, problem = {}, nil
  self.asked = {}
  for _, each in ipairs(self.members) do
    if process.monotonic_ms() >= each.retry_at_ms then
      table.insert(self.asked, each)
      table.insert(questions, question(each))
    end
  end
  if questions[1] then self.visit, problem = native.start(self.connection, questions) end
  for _, each in ipairs(problem and self.asked or {}) do
    each:hold(problem)
  end
end

---@private
function Shared:collect()
  for index, answer in ipairs(native.answers(self.visit) or {}) do
    local each = self.asked[index]
    self.visit = nil
    if answer.error then
      each:hold(answer.error)
    else
      each:reach(answer.reached)
      each.retry_at_ms = math.min(each.due * 1000 - answer.clockMs, process.monotonic_ms() + LOOK_EVERY_MS)
    end
  end
end

--- Offers what is due.
---@return number milliseconds until there is more to do
function Shared:tick()
  if not self.visit then self:start() end
  if self.visit then self:collect() end
  if self.visit then return POLL_MS end
  local soonest_ms = math.huge
  for _, each in ipairs(self.members) do
    soonest_ms = math.min(soonest_ms, each.retry_at_ms)
  end
  return soonest_ms - process.monotonic_ms()
end

function Shared:close()
  local until_ms = process.monotonic_ms() + CLOSING_MS
  while self.visit and process.monotonic_ms() < until_ms do
    self:collect()
  end
end

return shared
