-- Durations and sizes as people write them.
local units = {}

units.DURATION = 'a duration, such as "250ms", "5s", "10m", "24h" or "7d"'

local MILLISECONDS = { ms = 1, s = 1e3, m = 6e4, h = 36e5, d = 864e5 }
local BYTES = { b = 1, kib = 2 ^ 10, mib = 2 ^ 20, gib = 2 ^ 30, tib = 2 ^ 40, kb = 1e3, mb = 1e6, gb = 1e9, tb = 1e12 }

-- A number, or text that is a decimal number and perhaps one of the units.
local function quantity(value, factors)
  if type(value) == "number" then return value == value and value or nil end
  if type(value) ~= "string" or #value > 64 then return nil end
  local digits, unit = value:match("^%s*(%d+%.?%d*) ?(%a*)%s*$")
  local factor = digits and (unit == "" and 1 or factors[unit:lower()])
  return factor and tonumber(digits) * factor
end

local function whole(number)
  return number and math.floor(number + 0.5)
end

---@param value any
---@return number?
function units.number(value)
  return quantity(value, {})
end

--- In milliseconds, which is also what a bare number counts.
---@param value any
---@return number?, string?
function units.duration(value)
  local milliseconds = whole(quantity(value, MILLISECONDS))
  return milliseconds, not milliseconds and "expected " .. units.DURATION or nil
end

--- In bytes.
---@param value any
---@return number?
function units.size(value)
  return whole(quantity(value, BYTES))
end

--- In the largest unit that fits: "90s" is shown as "1m".
---@param milliseconds number
---@return string
function units.show_duration(milliseconds)
  for _, unit in ipairs({ "d", "h", "m", "s" }) do
    if milliseconds >= MILLISECONDS[unit] then return math.floor(milliseconds / MILLISECONDS[unit]) .. unit end
  end
  return math.floor(milliseconds) .. "ms"
end

---@param bytes number
---@return string
function units.show_size(bytes)
  for _, unit in ipairs({ "TiB", "GiB", "MiB", "KiB" }) do
    local count = bytes / BYTES[unit:lower()]
    if count >= 1 then return ("%.1f"):format(count):gsub("%.0$", "") .. " " .. unit end
  end
  return bytes .. " B"
end

return units
