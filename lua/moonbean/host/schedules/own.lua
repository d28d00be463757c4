-- The schedules that a host fires by itself. A firing and the time up to which its schedule has run
-- commit together, so each happens once whatever restarts come between.
local broker = require("moonbean.native.broker")
local crypto = require("moonbean.crypto")
local process = require("moonbean.native.process")
local tables = require("moonbean.common.tables")

local own = {}

-- A schedule that has run further ahead of the clock than this did so while the clock was wrong.
local WRONG_CLOCK_SECONDS = 2 * 86400

---@class moonbean.OwnSchedules
---@field private broker moonbean.Broker
---@field private members moonbean.ScheduleProgress[]
---@field private contents table<string, string> each one's content_key, by its name
local Own = {}
Own.__index = Own

-- Names a schedule by what it sends and when, which a rename leaves alone.
local function content_key(schedule)
  local content = table.concat({ schedule.when, schedule.destination, schedule.body }, "\n")
  return "schedule-contents/" .. crypto.hex(crypto.sha256(content))
end

---@param handle moonbean.Broker
---@param members moonbean.ScheduleProgress[]
---@return moonbean.OwnSchedules
function own.open(handle, members)
  local contents = {}
  for _, each in ipairs(members) do
    contents[each.name] = content_key(each.schedule)
  end
  return setmetatable({ broker = handle, members = members, contents = contents }, Own)
end

--- The time up to which the schedule has run, under this name or one that is gone; nil if it is new or
--- its times were edited. Raises if the database cannot be read.
---@private
---@return number?
function Own:read_reached(each)
  local content = self.contents[each.name]
  local reached, when = (broker.read(self.broker, "schedules/" .. each.name) or ""):match("^(%d+) (.*)$")
  local earlier, former = (broker.read(self.broker, content) or ""):match("^(%d+) (.*)$")
  reached = when == each.schedule.when and tonumber(reached) or nil
  if not former or self.contents[former] == content then return reached end
  return math.max(reached or 0, assert(tonumber(earlier)))
end

--- Fires the schedule if it is due, once for however many times were missed.
---@private
---@param each moonbean.ScheduleProgress
---@param now integer
function Own:advance(each, now)
  local read, reached = pcall(self.read_reached, self, each)
  if not read then return each:hold(tostring(reached)) end
  local messages = {}
  -- One that has reached no time counts from now.
  if reached and reached <= now + WRONG_CLOCK_SECONDS then
    each:locate(reached)
    if each.due > now then return each:reach(reached) end
    local headers = tables.merged(each:headers(), { destination = each.schedule.destination })
    messages[1] = { headers = headers, body = each.schedule.body }
  end
  local done, problem = broker.commit(self.broker, messages, {
    ["schedules/" .. each.name] = ("%d %s"):format(now, each.schedule.when),
    [self.contents[each.name]] = ("%d %s"):format(now, each.name),
  })
  if done then each:reach(now) else each:hold(problem) end
end

--- Fires what is due.
---@return number milliseconds until there is more to do
function Own:tick()
  local wait = math.huge
  for _, each in ipairs(self.members) do
    local now = math.floor(process.wall_ms() / 1000)
    local wanted = not each.due or each.problem or each.due <= now or each.reached > now + WRONG_CLOCK_SECONDS
    if wanted and process.monotonic_ms() >= each.retry_at_ms then self:advance(each, now) end
    local left = each.problem and each.retry_at_ms - process.monotonic_ms() or each.due * 1000 - process.wall_ms()
    wait = math.min(wait, left)
  end
  return wait
end

return own
