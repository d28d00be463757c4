-- ISO 8601 in and out, in named zones. A time is epoch milliseconds, as `message.timestamp` is.
local calendar = require("moonbean.common.calendar")
local iso8601 = require("moonbean.common.iso8601")
local process = require("moonbean.native.process")
local spelling = require("moonbean.common.spelling")
local tables = require("moonbean.common.tables")
local zones = require("moonbean.common.zones")

local time = {}

---@class moonbean.TimeFields
---@field year integer
---@field month integer 1 to 12
---@field day integer
---@field hour integer?
---@field minute integer?
---@field second integer?
---@field millisecond integer?
---@field weekday integer? 1 for Monday to 7 for Sunday
---@field offset integer? seconds east of UTC
---@field abbreviation string? such as CEST
---@field dst boolean?

local DAY, floor = calendar.DAY, math.floor
local EARLIEST_MS, END_MS = calendar.days(0, 1, 1) * DAY * 1000, calendar.days(10000, 1, 1) * DAY * 1000
local IS_FIELD = { year = true, month = true, day = true, hour = true, minute = true, second = true,
  millisecond = true, offset = true, weekday = true, abbreviation = true, dst = true }
-- Names may come from messages, in any spelling.
local MOST_CACHED = 100

local cache, cached = {}, 0

local function find_zone(name)
  if cache[name] then return cache[name] end
  local zone, problem = zones.load(name)
  if not zone then return nil, problem end
  if cached == MOST_CACHED then cache, cached = {}, 0 end
  cache[name], cached = zone, cached + 1
  return zone
end

-- This and the next two blame the caller of the function that calls them.
local function check_zone(name)
  if name ~= nil and type(name) ~= "string" then error("expected a time zone's name, got " .. type(name), 3) end
  local zone, problem = find_zone(name or "UTC")
  return zone or error(problem, 3)
end

-- Text is taken, as a property such as scheduledTime is text.
local function check_time(value)
  local milliseconds = tonumber(value)
  if not milliseconds then error("expected a time in epoch milliseconds, got " .. type(value), 3) end
  if not (milliseconds >= EARLIEST_MS and milliseconds < END_MS) then
    error(("%s is not within the years 0 to 9999; is it in epoch milliseconds?"):format(value), 3)
  end
  return floor(milliseconds)
end

local function check_field(fields, name, default)
  local value = fields[name] == nil and default or tonumber(fields[name])
  if not value or value % 1 ~= 0 or math.abs(value) > END_MS then
    error(("%s: expected a whole number, got %s"):format(name, fields[name]), 3)
  end
  return value
end

local function fields_of(milliseconds, zone)
  local seconds = floor(milliseconds / 1000)
  local period = zone:period(seconds)
  local days, clock = floor((seconds + period.offset) / DAY), (seconds + period.offset) % DAY
  local year, month, day = calendar.date(days)
  return {
    year = year, month = month, day = day, weekday = calendar.weekday(days),
    hour = floor(clock / 3600), minute = floor(clock / 60) % 60, second = clock % 60, millisecond = milliseconds % 1000,
    offset = period.offset, abbreviation = period.abbreviation, dst = period.dst,
  }
end

--- The host's clock, which the test kit can move.
---@return number
function time.now()
  return process.wall_ms()
end

--- Returns the time, or nil and what is wrong with the text.
---@param text string
---@param zone string? for text that has no offset, which is refused without it
---@return number?, string?
function time.parse(text, zone)
  local place = zone ~= nil and check_zone(zone) or nil
  if type(text) ~= "string" then return nil, "expected a time as text, got " .. type(text) end
  local written, problem = iso8601.read(text)
  if written and written.zone and not written.offset then
    place, problem = find_zone(written.zone)
  elseif written and not written.offset and not place then
    problem = 'it has no offset, so give its zone, such as "UTC"'
  end
  if not written or problem then return nil, ("cannot read the time '%s': %s"):format(text:sub(1, 64), problem) end
  local seconds = written.offset and written.wall - written.offset or assert(place):time_of(written.wall)
  return seconds * 1000 + written.millisecond
end

--- Such as 2031-03-30T16:05:00.000+02:00, or with Z in UTC.
---@param milliseconds number|string
---@param zone string? UTC by default
---@param pattern string? as for os.date, in place of ISO 8601
---@return string
function time.format(milliseconds, zone, pattern)
  milliseconds = check_time(milliseconds)
  local place = check_zone(zone)
  local at = fields_of(milliseconds, place)
  local offset = place.name == "UTC" and not pattern and "Z" or zones.show_offset(at.offset)
  if not pattern then
    return ("%04d-%02d-%02dT%02d:%02d:%02d.%03d%s")
      :format(at.year, at.month, at.day, at.hour, at.minute, at.second, at.millisecond, offset)
  end
  local seconds = floor(milliseconds / 1000)
  -- The C library knows no zone but the process's.
  local zoned = pattern:gsub("%%(.)", { z = offset:gsub(":", ""), Z = at.abbreviation, s = tostring(seconds) })
  -- The space keeps a pattern of "*t" from making a table.
  return tostring(os.date("! " .. zoned, seconds + at.offset)):sub(2)
end

--- The date and the time of day that the zone's clocks show.
---@param milliseconds number|string
---@param zone string? UTC by default
---@return moonbean.TimeFields
function time.fields(milliseconds, zone)
  return (fields_of(check_time(milliseconds), check_zone(zone)))
end

--- When the zone's clocks show these fields. One that is past its range runs on into the next.
---@param fields moonbean.TimeFields
---@param zone string? UTC by default
---@return number
function time.fromFields(fields, zone)
  if type(fields) ~= "table" then error("expected a table of fields, got " .. type(fields), 2) end
  for name in pairs(fields) do
    if not IS_FIELD[name] then
      error(("unknown field '%s'%s"):format(name, spelling.hint(tostring(name), tables.keys(IS_FIELD))), 2)
    end
  end
  local days = calendar.days(check_field(fields, "year"), check_field(fields, "month"), check_field(fields, "day"))
  local minutes = (days * 24 + check_field(fields, "hour", 0)) * 60 + check_field(fields, "minute", 0)
  local wall_ms = (minutes * 60 + check_field(fields, "second", 0)) * 1000 + check_field(fields, "millisecond", 0)
  local offset = fields.offset and check_field(fields, "offset")
  return check_zone(zone):time_of(floor(check_time(wall_ms) / 1000), offset) * 1000 + wall_ms % 1000
end

return time
