-- Amounts, which payment providers count in a currency's smallest unit.
local money = {}

-- Add those that you take: not every currency has hundredths.
local DECIMALS = { EUR = 2, GBP = 2, JPY = 0, USD = 2 }

--- Such as "12.50 EUR".
---@param units integer
---@param currency string
---@return string
function money.text(units, currency)
  currency = currency:upper()
  local decimals = DECIMALS[currency] or error("lib/money.lua does not know the currency " .. currency)
  return ("%." .. decimals .. "f %s"):format(units / 10 ^ decimals, currency)
end

return money
