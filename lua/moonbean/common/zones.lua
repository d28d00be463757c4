-- Time zones by name. Times are epoch seconds, and a wall time is what they would be if the zone's
-- clock were in UTC.
local calendar = require("moonbean.common.calendar")
local spelling = require("moonbean.common.spelling")
local tzif = require("moonbean.common.tzif")

local zones = {}

---@class moonbean.ZonePeriod: moonbean.ZoneSetting
---@field from number
---@field till number when the next one starts

---@class moonbean.Zone
---@field name string as the time zone database spells it
---@field package history moonbean.ZoneHistory
---@field package recent moonbean.ZonePeriod?
local Zone = {}
Zone.__index = Zone

local LONGEST_NAME, MOST_OFFSET = 64, 18 * 3600

-- The changes of the years around a time that is past the listed ones.
local function changes_around(history, time)
  local last, year = history.changes[#history.changes], calendar.date(math.floor(time / calendar.DAY))
  local changes = { last }
  for each = year - 2, year + 2 do
    for _, change in ipairs({ history.yearly(each) }) do
      if change.at > last.at then changes[#changes + 1] = change end
    end
  end
  return changes
end

--- The stretch between two changes that holds this time.
---@param time number
---@return moonbean.ZonePeriod
function Zone:period(time)
  local recent, changes = self.recent, self.history.changes
  if recent and time >= recent.from and time < recent.till then return recent end
  if self.history.yearly and time >= changes[#changes].at then changes = changes_around(self.history, time) end
  local low, high = 1, #changes
  while low < high do
    local middle = math.ceil((low + high) / 2)
    if changes[middle].at <= time then low = middle else high = middle - 1 end
  end
  local setting, following = changes[low].setting, changes[low + 1]
  self.recent = {
    offset = setting.offset,
    abbreviation = setting.abbreviation,
    dst = setting.dst,
    from = changes[low].at,
    till = following and following.at or math.huge,
  }
  return self.recent
end

--- When the clocks show this wall time. If they show it twice, that is the first time, unless
--- `offset` is the second's. If they skip it, it is as long after the change as it would have been.
---@param wall number
---@param offset number?
---@return number
function Zone:time_of(wall, offset)
  if offset and self:period(wall - offset).offset == offset then return wall - offset end
  local period = self:period(wall - calendar.DAY)
  while wall - period.offset >= period.till do
    local following = self:period(period.till)
    if wall - following.offset < following.from then break end
    period = following
  end
  return wall - period.offset
end

--- Such as "+05:30", with seconds only if it has some.
---@param offset integer
---@return string
function zones.show_offset(offset)
  local size = math.abs(offset)
  local text = ("%s%02d:%02d"):format(offset < 0 and "-" or "+", size / 3600, size / 60 % 60)
  return size % 60 == 0 and text or ("%s:%02d"):format(text, size % 60)
end

--- Seconds east of UTC, from Z, UTC, +02, -0330, +05:30 or GMT+2.
---@param text string
---@return integer?
function zones.read_offset(text)
  text = text:upper()
  if text == "Z" or text == "UTC" or text == "GMT" then return 0 end
  local sign, digits = (text:match("^UTC(.*)") or text:match("^GMT(.*)") or text):match("^([+-])([%d:]+)$")
  for _, shape in ipairs({ "^(%d%d?)$", "^(%d%d?):?([0-5]%d)$", "^(%d%d):([0-5]%d):([0-5]%d)$" }) do
    local hours, minutes, seconds = (digits or ""):match(shape)
    local size = hours and hours * 3600 + (minutes or 0) * 60 + (seconds or 0)
    if size and size <= MOST_OFFSET then return sign == "-" and 0 - size or size end
  end
  return nil
end

local function directory()
  return os.getenv("TZDIR") or "/usr/share/zoneinfo"
end

local function read_file(name)
  local file, problem = io.open(directory() .. "/" .. name, "rb")
  if not file then return nil, problem end
  local data = file:read("*a")
  file:close()
  return data or ""
end

-- The database's source has every name, with the former ones for which Debian installs no file.
local function look_up(name)
  local source, problem = read_file("tzdata.zi")
  if not source then return nil, ("cannot read the time zones (%s); is tzdata installed?"):format(problem) end
  local names, wanted = {}, name:lower():gsub(" ", "_")
  for kind, first, second in source:gmatch("\n([ZL]) (%S+) (%S+)") do
    names[#names + 1] = kind == "Z" and first or second
    if names[#names]:lower() == wanted then return first end
  end
  local hint = name:find("^%u%u%u?%u?$") and "; an abbreviation is ambiguous, so name a place, such as Europe/Paris"
  return nil, ("'%s' is not a time zone%s"):format(name, hint or spelling.hint(wanted, names))
end

--- Reads a zone afresh. The name is one such as Europe/Paris, in any letter case, or an offset.
---@param name string
---@return moonbean.Zone?, string?
function zones.load(name)
  name = name:sub(1, LONGEST_NAME):match("^%s*(.-)%s*$")
  local offset = zones.read_offset(name)
  if offset then
    name = offset == 0 and "UTC" or zones.show_offset(offset)
    local only = { at = -math.huge, setting = { offset = offset, abbreviation = name, dst = false } }
    return (setmetatable({ name = name, history = { changes = { only } } }, Zone))
  end
  local data, problem = name:find("^%w[%w_/+-]*$") and read_file(name), nil
  if not data or not tzif.is_zone(data) then
    local found
    found, problem = look_up(name)
    if not found then return nil, problem end
    name = found
    data, problem = read_file(name)
  end
  local history
  if data then history, problem = tzif.parse(data) end
  if not history then return nil, ("cannot use the time zone %s: %s"):format(name, problem) end
  return (setmetatable({ name = name, history = history }, Zone))
end

return zones
