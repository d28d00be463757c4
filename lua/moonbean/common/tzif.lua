-- Reads the system's time zone files (RFC 9636). The C library can use only one zone at a time, for
-- the whole process.
local bit = require("bit")
local calendar = require("moonbean.common.calendar")

local tzif = {}

--- How a zone's clocks are set, from one change until the next.
---@class moonbean.ZoneSetting
---@field offset integer seconds east of UTC
---@field abbreviation string
---@field dst boolean

---@class moonbean.ZoneChange
---@field at number epoch seconds
---@field setting moonbean.ZoneSetting

---@class moonbean.ZoneHistory
---@field changes moonbean.ZoneChange[] in order, the first from the beginning of time
---@field yearly (fun(year: integer): moonbean.ZoneChange, moonbean.ZoneChange)? the changes after those

local HEADER_BYTES, SETTING_BYTES, HOUR = 44, 6, 3600

-- Signed and big-endian, at an offset that counts from 0.
local function int32(data, at)
  local a, b, c, d = data:byte(at + 1, at + 4)
  return bit.tobit(((a * 256 + b) * 256 + c) * 256 + d)
end

-- The counts in a header, and where the block that follows it ends.
local function read_header(data, at, time_bytes)
  local flags = int32(data, at + 20) + int32(data, at + 24)
  local leaps, changes, settings = int32(data, at + 28), int32(data, at + 32), int32(data, at + 36)
  local size = changes * (time_bytes + 1) + settings * SETTING_BYTES + int32(data, at + 40)
  return at + HEADER_BYTES + size + leaps * (time_bytes + 4) + flags, changes, settings, leaps
end

local function seconds_of(text)
  local sign, hours, minutes, seconds = assert(text:match("^([+-]?)(%d+):?(%d*):?(%d*)$"))
  return (sign == "-" and -1 or 1) * (hours * HOUR + (tonumber(minutes) or 0) * 60 + (tonumber(seconds) or 0))
end

-- Takes a name and its offset, which counts westwards, off the front of a TZ string.
local function take_setting(text, standard)
  local name, offset, rest = text:match("^<(.-)>([%d:+-]*)(.*)$")
  if not name then name, offset, rest = assert(text:match("^(%a+)([%d:+-]*)(.*)$")) end
  local east = offset == "" and standard.offset + HOUR or 0 - seconds_of(offset)
  return { offset = east, abbreviation = name, dst = standard ~= nil }, rest
end

-- `Mm.w.d` is weekday d of week w in month m, where 5 is the last. `Jn` is day n, never counting
-- 29 February, and `n` counts it, from 0.
local function day_rule(text)
  local month, week, weekday = text:match("^M(%d+)%.(%d)%.(%d)$")
  local julian, number = text:match("^(J?)(%d+)$")
  month, number = tonumber(month) or 0, assert(tonumber(number or week))
  return function(year)
    if julian == "" then return calendar.days(year, 1, number + 1) end
    if julian then return number < 60 and calendar.days(year, 1, number) or calendar.days(year, 3, number - 59) end
    local first = number == 5 and calendar.days(year, month + 1, -6) or calendar.days(year, month, number * 7 - 6)
    return first + (weekday - calendar.weekday(first)) % 7
  end
end

local function change_rule(text, before, after)
  local day_of, time = day_rule(text:match("^[^/]*")), seconds_of(text:match("/(.*)") or "2")
  return function(year) return { at = day_of(year) * calendar.DAY + time - before.offset, setting = after } end
end

-- Such as CET-1CEST,M3.5.0,M10.5.0/3.
local function yearly_rule(footer)
  if not footer:find(",") then return nil end
  local standard, rest = take_setting(footer)
  local summer, dates = take_setting(rest, standard)
  local from, to = assert(dates:match("^,(.*),(.*)$"))
  local start, finish = change_rule(from, standard, summer), change_rule(to, summer, standard)
  return function(year)
    local first, second = start(year), finish(year)
    if first.at > second.at then return second, first end
    return first, second
  end
end

local function read(data)
  local start = read_header(data, 0, 4) -- the first block has only 32-bit times
  local footer_at, change_count, setting_count, leaps = read_header(data, start, 8)
  if leaps > 0 then error("it counts leap seconds, which the host's clock does not", 0) end
  local times_at = start + HEADER_BYTES
  local indexes_at, settings_at = times_at + change_count * 8, times_at + change_count * 9
  local settings = {}
  for index = 0, setting_count - 1 do
    local at = settings_at + index * SETTING_BYTES
    local name_at = settings_at + setting_count * SETTING_BYTES + data:byte(at + 6)
    local abbreviation = data:match("^%Z*", name_at + 1)
    settings[index] = { offset = int32(data, at), dst = data:byte(at + 5) == 1, abbreviation = abbreviation }
  end
  local changes = { { at = -math.huge, setting = assert(settings[0]) } }
  for index = 0, change_count - 1 do
    local at = int32(data, times_at + index * 8) * 2 ^ 32 + int32(data, times_at + index * 8 + 4) % 2 ^ 32
    changes[index + 2] = { at = at, setting = assert(settings[data:byte(indexes_at + index + 1)]) }
  end
  return { changes = changes, yearly = yearly_rule(assert(data:match("^\n(.*)\n$", footer_at + 1))) }
end

---@param data string
---@return boolean
function tzif.is_zone(data)
  return data:sub(1, 4) == "TZif"
end

---@param data string a whole file
---@return moonbean.ZoneHistory?, string?
function tzif.parse(data)
  local sound, history = pcall(read, data)
  if sound then return history end
  return nil, tostring(history):match("^it counts.*") or "its file is damaged"
end

return tzif
