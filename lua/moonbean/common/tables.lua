-- Helpers for plain data.
local tables = {}

--- The keys, in the order of their text.
---@param map table
---@return any[]
function tables.keys(map)
  local keys = {}
  for key in pairs(map) do
    keys[#keys + 1] = key
  end
  table.sort(keys, function(a, b) return tostring(a) < tostring(b) end)
  return keys
end

--- `pairs`, in the order of the keys.
---@generic K, V
---@param map table<K, V>
---@return fun(): K, V
function tables.sorted(map)
  local keys, index = tables.keys(map), 0
  return function()
    index = index + 1
    return keys[index], map[keys[index]]
  end
end

--- A new table with the fields of each in turn, so that later ones win.
---@param ... table?
---@return table
function tables.merged(...)
  local all = {}
  for index = 1, select("#", ...) do
    for key, value in pairs(select(index, ...) or {}) do
      all[key] = value
    end
  end
  return all
end

--- A new list with the items of each in turn.
---@param ... any[]
---@return any[]
function tables.joined(...)
  local all = {}
  for _, list in ipairs({ ... }) do
    for _, item in ipairs(list) do
      all[#all + 1] = item
    end
  end
  return all
end

--- Compares tables by what they hold.
---@return boolean
function tables.equal(a, b)
  if a == b then return true end
  if type(a) ~= "table" or type(b) ~= "table" then return false end
  for key, value in pairs(a) do
    if not tables.equal(value, b[key]) then return false end
  end
  for key in pairs(b) do
    if a[key] == nil then return false end
  end
  return true
end

return tables
