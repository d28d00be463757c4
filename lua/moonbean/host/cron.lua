-- Cron expressions as Unix, Spring and Quartz write them: minute, hour, day of month, month and day
-- of week, perhaps with the second before them and the year after. Where those dialects would read
-- an expression differently, it is refused.
local cron = {}

--- Each field is a set of numbers. The days' also hold text: "L-0" for the last day of the month,
--- "15W" for the weekday nearest to the 15th, "5L" for the last Friday and "5#3" for the third.
---@class moonbean.Cron
---@field second table<integer, true>
---@field minute table<integer, true>
---@field hour table<integer, true>
---@field day table<integer|string, true>
---@field month table<integer, true>
---@field weekday table<integer|string, true> 0 is Sunday
---@field year table<integer, true>? nil for every year
---@field either boolean both day fields are restricted, so a day needs to match only one
---@field hourly boolean it fires in every hour, so it has no time of day to keep

local MACROS = {
  ["@yearly"] = "0 0 1 1 *",
  ["@annually"] = "0 0 1 1 *",
  ["@monthly"] = "0 0 1 * *",
  ["@weekly"] = "0 0 * * 0",
  ["@daily"] = "0 0 * * *",
  ["@midnight"] = "0 0 * * *",
  ["@hourly"] = "0 * * * *",
  ["@minutely"] = "* * * * *",
  ["@every_minute"] = "* * * * *",
  ["@every_second"] = "* * * * * *",
}

local NO_INTERVALS = "a schedule keeps to the clock, and has no interval: write */5 * * * * for every five minutes"
local NO_CHANCE = "H and ~ leave the time to chance, and are not supported: choose one"
-- Other dialects' spellings that have no meaning here.
local FOREIGN = {
  { "^@reboot", "@reboot is not a time: do that work in a listener's onStart" },
  { "^@every ", NO_INTERVALS },
  { "^rate ?%(", NO_INTERVALS },
  { "^@", "expected @hourly, @daily, @weekly, @monthly or @yearly, alone" },
  { "^[%a_]*tz=", "give the zone in the schedule's timezone" },
  { " %a%a%a%a+/%a%S*$", "expected no command or zone after the fields: a zone goes in the schedule's timezone" },
  { "%f[%w]h%f[%W]", NO_CHANCE },
  { "~", NO_CHANCE },
}

local MONTHS = { "january", "february", "march", "april", "may", "june", "july", "august", "september", "october",
  "november", "december" }
local WEEKDAYS = { "sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday" }

local UNIX_WEEKDAY = { key = "weekday", label = "day of week", low = 0, high = 7, names = WEEKDAYS }
local QUARTZ_WEEKDAY = { key = "weekday", label = "day of week", low = 1, high = 7, names = WEEKDAYS }
local FIELDS = {
  { key = "second", label = "second", low = 0, high = 59 },
  { key = "minute", label = "minute", low = 0, high = 59 },
  { key = "hour", label = "hour", low = 0, high = 23 },
  { key = "day", label = "day of month", low = 1, high = 31 },
  { key = "month", label = "month", low = 1, high = 12, names = MONTHS },
  UNIX_WEEKDAY,
  { key = "year", label = "year", low = 1970, high = 2199 },
}
local HOUR_AT, DAY_AT, MONTH_AT, WEEKDAY_AT, YEAR_AT = 3, 4, 5, 6, 7

local DAY = 86400
-- The longest wait is for 29 February on one day of the week, across a century year.
local HORIZON_YEARS = 41

-- A name is three letters or more of its start.
---@return integer?
local function read_value(field, word)
  local value = word:find("^%d+$") and tonumber(word)
  for index, name in ipairs(#word >= 3 and field.names or {}) do
    if name:sub(1, #word) == word then value = field.low + index - 1 end
  end
  return value and value >= field.low and value <= field.high and math.floor(value) or nil
end

local function member(field, value)
  return field.key == "weekday" and (value - field.low) % 7 or value
end

--- An item with L, W or #, as a member of its field's set.
---@return string?
local function read_special(field, item)
  if field.key == "day" then
    local before, nearest = item:gsub("^l(w?)$", "l-0%1"):match("^l%-(%d+)(w?)$")
    if before then return tonumber(before) < field.high and "L-" .. tonumber(before) .. nearest:upper() or nil end
    local day = read_value(field, item:match("^(%d+)w$") or "")
    return day and day .. "W"
  end
  local word, which = item:match("^(%w+)(#[1-5])$")
  local weekday = field.key == "weekday" and read_value(field, word or item:match("^(%w+)l$") or "")
  return weekday and member(field, weekday) .. (which or "L") or nil
end

--- Adds one item of a list: `*`, `a` or `a-b`, each with an optional `/step`.
---@param wraps boolean a range of numbers may run past the field's end and start again
---@return boolean
local function add_range(values, field, item, wraps)
  local range, step = item:match("^(.-)/(%d+)$")
  range = range or item
  local from, to = range:match("^(%w+)%-(%w+)$")
  local first, last = read_value(field, from or range), read_value(field, to or range)
  if range == "*" or range == "?" or range == "" and step then first, last = field.low, field.high end
  if step and not to then last = field.high end
  step = tonumber(step or 1)
  if not first or not last or step < 1 or step > field.high then return false end
  local cycle = field.key == "weekday" and 7 or field.high - field.low + 1
  if first > last then
    local ends_on_sunday = field == UNIX_WEEKDAY and last == 0
    if field.key == "year" or not (wraps or ends_on_sunday or range:find("%a")) then return false end
    last = last + cycle
  end
  for value = first, last, step do
    values[member(field, (value - field.low) % cycle + field.low)] = true
  end
  return true
end

---@return table<integer|string, true>?, string?
local function read_field(field, text, wraps)
  local values = {}
  for item in (text .. ","):gmatch("(.-),") do
    local special = read_special(field, item)
    if special then
      values[special] = true
    elseif not add_range(values, field, item, wraps) then
      local hint = field.key == "weekday" and item == "l" and "; write SAT, or FRIL for a month's last Friday" or ""
      return nil, ("'%s' is not a valid %s (%d to %d)%s"):format(item, field.label, field.low, field.high, hint)
    end
  end
  return values
end

local function weekday_names(values)
  local members = {}
  for value in pairs(values) do
    members[#members + 1] = tostring(value)
  end
  table.sort(members)
  for index, text in ipairs(members) do
    members[index] = WEEKDAYS[text:sub(1, 1) + 1]:sub(1, 3):upper() .. text:sub(2)
  end
  return table.concat(members, ",")
end

-- Quartz counts the week from Sunday as 1, and Spring, which has its syntax too, from Monday.
local function weekday_doubt(text, unix)
  local quartz = read_field(QUARTZ_WEEKDAY, text, true)
  if not quartz or weekday_names(quartz) == weekday_names(unix) then return nil end
  return ("the day of week '%s' is %s in Quartz, but %s in Unix cron and Spring: write the names that you mean")
    :format(text:upper(), weekday_names(quartz), weekday_names(unix))
end

local function days_in(year, month)
  local leap = year % 4 == 0 and (year % 100 ~= 0 or year % 400 == 0)
  return month == 2 and (leap and 29 or 28) or 30 + (month + math.floor(month / 8)) % 2
end

-- A day that falls at a weekend goes to the nearest weekday of its own month.
local function is_nearest_weekday(days, date, length)
  local weekday = date.wday - 1
  local function asked(day)
    return day >= 1 and day <= length and (days[day .. "W"] or days["L-" .. length - day .. "W"])
  end
  if weekday == 0 or weekday == 6 then return false end
  return asked(date.day)
    or weekday == 1 and (asked(date.day - 1) or date.day == 3 and asked(1))
    or weekday == 5 and (asked(date.day + 1) or date.day == length - 2 and asked(length))
end

local function day_matches(schedule, date)
  local length, days, weekdays, number = days_in(date.year, date.month), schedule.day, schedule.weekday, date.wday - 1
  local day = days[date.day] or days["L-" .. length - date.day] or is_nearest_weekday(days, date, length)
  local weekday = weekdays[number] or weekdays[number .. "#" .. math.ceil(date.day / 7)]
    or date.day + 7 > length and weekdays[number .. "L"]
  return day and weekday or schedule.either and (day or weekday)
end

--- The first match from this time on, both as a clock in UTC would show them.
---@return integer?
local function first_match(schedule, time)
  local date = os.date("!*t", time) --[[@as osdate]]
  local last_year = schedule.year and FIELDS[YEAR_AT].high or date.year + HORIZON_YEARS
  while date.year <= last_year do
    local month_matches = schedule.month[date.month] and (not schedule.year or schedule.year[date.year])
    local unit = not (month_matches and day_matches(schedule, date)) and DAY
      or not schedule.hour[date.hour] and 3600
      or not schedule.minute[date.min] and 60
      or not schedule.second[date.sec] and 1
    if not unit then return time end
    time = time - time % unit + unit + (month_matches and 0 or days_in(date.year, date.month) - date.day) * DAY
    date = os.date("!*t", time) --[[@as osdate]]
  end
  return nil
end

--- The first matching time after `after`, or nil if its years are over. Both are in epoch seconds.
--- A time of day that the zone's clocks skip matches as they change, and one that they repeat
--- matches the first time.
---@param schedule moonbean.Cron
---@param after integer
---@param zone moonbean.Zone? UTC by default
---@return integer?
function cron.next(schedule, after, zone)
  local time = after + 1
  if not zone then return first_match(schedule, time) end
  while true do
    local period = zone:period(time)
    local wall = time + period.offset
    if not schedule.hourly and time - period.from < DAY then
      local reached = period.from + zone:period(period.from - 1).offset
      if reached > wall or time == period.from then wall = reached end
    end
    local match = first_match(schedule, wall)
    if not match then return nil end
    if match - period.offset < period.till then return math.max(time, match - period.offset) end
    time = math.max(period.till, match - 2 * DAY)
  end
end

--- The fields, from the second on, and how many were written.
---@return string[]?, integer|string
local function split(text)
  for _, foreign in ipairs(MACROS[text] and {} or FOREIGN) do
    if text:find(foreign[1]) then return nil, foreign[2] end
  end
  local words = {}
  for word in (MACROS[text] or text):gmatch("%S+") do
    words[#words + 1] = word
  end
  local count = #words
  if count == 5 then table.insert(words, 1, "0") end
  if count < 5 or count > 7 then
    return nil, "expected five fields (minute hour day month weekday), six with the second first, or seven with"
      .. " the year last"
  elseif count == 6 and (words[HOUR_AT] == "?" or words[MONTH_AT] == "?") then
    return nil, ("six fields start with the second, so ? is not on a day here. If this is from AWS, write cron(%s)")
      :format(text:upper())
  end
  return words, count
end

---@param text string
---@return moonbean.Cron?, string?
function cron.parse(text)
  text = text:lower():match("^%s*(.-)%s*$")
  -- AWS writes Quartz's fields less the second.
  local aws = text:match("^cron%((.*)%)$")
  local words, count = split(aws and "0 " .. aws or text)
  if aws and count ~= 7 then return nil, "expected six fields in cron(...), from the minute to the year" end
  if not words then return nil, count --[[@as string]] end
  local like_quartz = count == 7 or words[DAY_AT] == "?" or words[WEEKDAY_AT] == "?"
  ---@type table<string, any>
  local schedule = { either = not words[DAY_AT]:find("^[*?]") and not words[WEEKDAY_AT]:find("^[*?]") }
  for index, word in ipairs(words) do
    local field = aws and index == WEEKDAY_AT and QUARTZ_WEEKDAY or FIELDS[index]
    local values, problem = read_field(field, word, like_quartz)
    if values and like_quartz and field == UNIX_WEEKDAY then problem = weekday_doubt(word, values) end
    if problem then return nil, problem end
    schedule[field.key] = (index ~= YEAR_AT or word ~= "*") and values or nil
  end
  if schedule.either and count > 5 then
    return nil, "with both days given, Spring fires when both match, and Unix cron when either does: write MON#1"
      .. " for a month's first Monday, or make two schedules"
  end
  schedule.hourly = true
  for hour = 0, 23 do
    schedule.hourly = schedule.hourly and schedule.hour[hour] or false
  end
  if not first_match(schedule, 0) then return nil, "no date matches it" end
  return schedule
end

return cron
