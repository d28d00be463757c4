-- Reads dates and times in ISO 8601, and its everyday variants.
local calendar = require("moonbean.common.calendar")
local zones = require("moonbean.common.zones")

local iso8601 = {}

---@class moonbean.WrittenTime
---@field wall integer seconds, as zones.lua counts a wall time
---@field millisecond integer
---@field offset integer? seconds east of UTC
---@field zone string? the name in brackets, as Java writes it

local LONGEST = 128
local EXPECTED = "expected ISO 8601, such as 2031-03-30T14:05:00Z"

local function month_day(year, month, day)
  local days = calendar.days(year, month, day)
  return month >= 1 and month <= 12 and day >= 1 and days < calendar.days(year, month + 1, 1) and days
end

local function year_day(year, day)
  return day >= 1 and calendar.days(year, 1, day) < calendar.days(year + 1, 1, 1) and calendar.days(year, 1, day)
end

-- A week belongs to the year of its Thursday.
local function week_day(year, week, weekday)
  local fourth = calendar.days(year, 1, 4)
  local before = fourth - calendar.weekday(fourth) + (week - 1) * 7
  return weekday >= 1 and weekday <= 7 and calendar.date(before + 4) == year and before + weekday
end

local DATES = {
  { "^(%d%d%d%d)%-(%d%d)%-(%d%d)$", month_day },
  { "^(%d%d%d%d)(%d%d)(%d%d)$", month_day },
  { "^(%d%d%d%d)%-?(%d%d%d)$", year_day },
  { "^(%d%d%d%d)%-?[Ww](%d%d)%-?(%d)$", week_day },
}

local function read_date(text)
  for _, form in ipairs(DATES) do
    local year, second, third = text:match(form[1])
    if year then return form[2](tonumber(year), tonumber(second), tonumber(third)), "there is no such date" end
  end
  return nil, EXPECTED
end

-- Each with the milliseconds in its last unit, which a fraction divides.
local CLOCKS = { { "^(%d%d):?(%d%d):?(%d%d)$", 1000 }, { "^(%d%d):?(%d%d)$", 60000 }, { "^(%d%d)$", 3600000 } }

-- In milliseconds. The host's clock has no leap second, so that is the second before it.
local function read_clock(text, fraction)
  for _, form in ipairs(CLOCKS) do
    local hour, minute, second = text:match(form[1])
    if hour then
      hour, minute, second = tonumber(hour), tonumber(minute) or 0, tonumber(second) or 0
      local part = math.floor(tonumber((fraction .. "000000000"):sub(1, 9)) * form[2] / 1e9)
      local whole = (hour * 3600 + minute * 60 + math.min(second, 59)) * 1000 + part
      return minute < 60 and second <= 60 and whole <= calendar.DAY * 1000 and whole, "there is no such time of day"
    end
  end
  return nil, EXPECTED
end

---@param text string
---@return moonbean.WrittenTime?, string?
function iso8601.read(text)
  if #text > LONGEST then return nil, EXPECTED end
  local date, rest = text:match("^%s*([%dWw-]*)(.-)%s*$")
  local clock, point, fraction, offset, zone = "00", "", "", "", ""
  if rest ~= "" then clock, point, fraction, offset, zone = rest:match("^[Tt ]([%d:]+)([.,]?)(%d*) ?([^[]*)(.*)$") end
  if not clock or (point == "") ~= (fraction == "") then return nil, EXPECTED end
  local days, problem = read_date(date)
  if not days then return nil, problem end
  local milliseconds
  milliseconds, problem = read_clock(clock, fraction)
  if not milliseconds then return nil, problem end
  local written = {
    wall = days * calendar.DAY + math.floor(milliseconds / 1000),
    millisecond = milliseconds % 1000,
    offset = offset ~= "" and zones.read_offset(offset) or nil,
    zone = zone:match("^%[!?([^%]]+)%]$"),
  }
  if offset ~= "" and not written.offset then return nil, "expected Z or an offset such as +02:00 after the time" end
  if zone ~= "" and not written.zone then return nil, EXPECTED end
  return written
end

return iso8601
