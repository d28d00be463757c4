-- The Gregorian calendar, in days since 1 January 1970.
local calendar = {}

local floor = math.floor

calendar.DAY = 86400

--- A month or a day past its end runs on into the next.
---@param year integer
---@param month integer
---@param day integer
---@return integer
function calendar.days(year, month, day)
  -- Years that start in March have their leap day last.
  local years, months = year + floor((month - 3) / 12), (month - 3) % 12
  local leap_days = floor(years / 4) - floor(years / 100) + floor(years / 400)
  return years * 365 + leap_days + floor((months * 153 + 2) / 5) + day - 719469
end

---@param days integer
---@return integer year, integer month, integer day
function calendar.date(days)
  local year = 1970 + floor((days + 2) / 365.2425)
  if calendar.days(year, 1, 1) > days then year = year - 1 end
  local month = math.min(12, floor((days - calendar.days(year, 1, 1)) / 29) + 1)
  if calendar.days(year, month, 1) > days then month = month - 1 end
  return year, month, days - calendar.days(year, month, 0)
end

---@param days integer
---@return integer weekday 1 for Monday to 7 for Sunday
function calendar.weekday(days)
  return (days + 3) % 7 + 1
end

return calendar
