-- Cron expressions, in UTC: minute, hour, day of month, month and day of week, with an optional
-- field for the second before them.
local cron = {}

---@class moonbean.Cron
---@field second table<integer, true>
---@field minute table<integer, true>
---@field hour table<integer, true>
---@field day table<integer, true>
---@field month table<integer, true>
---@field weekday table<integer, true> 0 is Sunday
---@field either boolean both day fields are restricted, so a day needs to match only one

local MACROS = {
  ["@yearly"] = "0 0 1 1 *",
  ["@annually"] = "0 0 1 1 *",
  ["@monthly"] = "0 0 1 * *",
  ["@weekly"] = "0 0 * * 0",
  ["@daily"] = "0 0 * * *",
  ["@midnight"] = "0 0 * * *",
  ["@hourly"] = "0 * * * *",
}

local FIELDS = {
  { key = "second", label = "second", low = 0, high = 59 },
  { key = "minute", label = "minute", low = 0, high = 59 },
  { key = "hour", label = "hour", low = 0, high = 23 },
  { key = "day", label = "day of month", low = 1, high = 31 },
  { key = "month", label = "month", low = 1, high = 12, names = "jan feb mar apr may jun jul aug sep oct nov dec " },
  { key = "weekday", label = "day of week", low = 0, high = 7, names = "sun mon tue wed thu fri sat " },
}

local DAY = 86400
-- The longest wait is for 29 February on one day of the week, across a century year.
local HORIZON = 41 * 366 * DAY

---@return integer?
local function read_value(field, word)
  local at = field.names and word:find("^%a%a%a$") and field.names:find(word .. " ", 1, true)
  local value = at and field.low + (at - 1) / 4 or word:find("^%d+$") and tonumber(word)
  return value and value >= field.low and value <= field.high and math.floor(value) or nil
end

--- One item of a list: `*`, `a` or `a-b`, each with an optional `/step`.
---@return integer? first, integer? last, number? step
local function read_item(field, item)
  local range, step = item:match("^(.-)/(%d+)$")
  range = range or item
  if range == "*" or range == "?" then return field.low, field.high, tonumber(step or 1) end
  local from, to = range:match("^(%w+)%-(%w+)$")
  local first, last = read_value(field, from or range), read_value(field, to or range)
  if step and not to then last = field.high end
  if to and field.key == "weekday" and last == 0 and first ~= 0 then last = 7 end
  return first, last, tonumber(step or 1)
end

---@return table<integer, true>?, string?
local function read_field(field, text)
  local values = {}
  for item in (text .. ","):gmatch("(.-),") do
    local first, last, step = read_item(field, item)
    if not first or not last or first > last or step < 1 or step > field.high then
      return nil, ("'%s' is not a valid %s (%d to %d)"):format(item, field.label, field.low, field.high)
    end
    for value = first, last, step do
      values[field.key == "weekday" and value % 7 or value] = true
    end
  end
  return values
end

local function day_matches(schedule, date)
  local day, weekday = schedule.day[date.day], schedule.weekday[date.wday - 1]
  return schedule.month[date.month] and (day and weekday or schedule.either and (day or weekday))
end

--- The first matching time after `after`. Both are in epoch seconds.
---@param schedule moonbean.Cron
---@param after integer
---@return integer?
function cron.next(schedule, after)
  local time = after + 1
  while time < after + HORIZON do
    local date = os.date("!*t", time) --[[@as osdate]]
    local unit = not day_matches(schedule, date) and DAY
      or not schedule.hour[date.hour] and 3600
      or not schedule.minute[date.min] and 60
      or not schedule.second[date.sec] and 1
    if not unit then return time end
    time = time - time % unit + unit
  end
  return nil
end

---@param text string
---@return moonbean.Cron?, string?
function cron.parse(text)
  local words = {}
  text = text:lower():match("^%s*(.-)%s*$")
  for word in (MACROS[text] or text):gmatch("%S+") do
    words[#words + 1] = word
  end
  if #words == 5 then table.insert(words, 1, "0") end
  if #words ~= 6 then
    return nil, "expected five fields (minute hour day month weekday), or six with the second first"
  end
  ---@type table<string, any>
  local schedule = { either = not words[4]:find("^[*?]") and not words[6]:find("^[*?]") }
  for index, field in ipairs(FIELDS) do
    local values, problem = read_field(field, words[index])
    if not values then return nil, problem end
    schedule[field.key] = values
  end
  if not cron.next(schedule, 0) then return nil, "no date matches it" end
  return schedule
end

return cron
