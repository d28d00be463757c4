-- The validator of everything that users write as data. A rule takes a value and its key, such as
-- "limits.body", and returns the value in normal form. It refuses by raising a failure whose text
-- starts with the key.
local broker = require("moonbean.native.broker")
local failure = require("moonbean.common.failure")
local naming = require("moonbean.native.naming")
local spelling = require("moonbean.common.spelling")
local tables = require("moonbean.common.tables")
local units = require("moonbean.common.units")

---@alias moonbean.Rule fun(value: any, key: string): any

local rules = {}

local EXACT = 2 ^ 53

-- pool.load describes what is not plain data as a NUL and the name of its type.
local function kind_of(value)
  if type(value) ~= "string" then return type(value) end
  local opaque = { ["\0function"] = true, ["\0userdata"] = true, ["\0thread"] = true, ["\0cdata"] = true }
  return (opaque[value] or value == "\0cycle") and value:sub(2) or "string"
end

local function shown(value)
  local kind = kind_of(value)
  if kind == "string" then return '"' .. value:sub(1, 60) .. '"' end
  if kind == "number" or kind == "boolean" or kind == "nil" then return tostring(value) end
  return kind == "cycle" and "a table that contains itself" or "a " .. kind
end

---@param key string
---@param format string
---@param ... any
function rules.refuse(key, format, ...)
  failure.raise("%s%s", key ~= "" and key .. ": " or "", format:format(...))
end

local function expected(key, what, value)
  rules.refuse(key, "expected %s, got %s", what, shown(value))
end

local function below(key, name)
  return key == "" and tostring(name) or key .. "." .. tostring(name)
end

local function trimmed(value)
  return kind_of(value) == "string" and value:match("^%s*(.*%S)") or ""
end

--- Passes on the result of a check that returns nil and text.
---@generic T
---@param key string
---@param value T?
---@param problem string?
---@return T
function rules.checked(key, value, problem)
  if value == nil then rules.refuse(key, "%s", problem) end
  return value
end

---@type moonbean.Rule
function rules.string(value, key)
  if kind_of(value) ~= "string" then expected(key, "text", value) end
  if value:find("%z") then rules.refuse(key, "holds a NUL byte") end
  return value
end

--- A string that is not empty.
---@type moonbean.Rule
function rules.text(value, key)
  if rules.string(value, key) == "" then rules.refuse(key, "is empty") end
  return value
end

--- Never quoted in an error. Spaces around it are dropped, as a file's last newline must be.
---@type moonbean.Rule
function rules.token(value, key)
  if not trimmed(value):find("^[!-~]+$") then
    rules.refuse(key, "expected a token of printable ASCII characters with no spaces")
  end
  return trimmed(value)
end

---@type moonbean.Rule
function rules.callable(value, key)
  if kind_of(value) ~= "function" then expected(key, "a function", value) end
  return true
end

--- Tables of strings, numbers and booleans.
---@type moonbean.Rule
function rules.data(value, key)
  local kind = kind_of(value)
  if kind == "table" then
    for name, item in pairs(value) do
      rules.data(item, below(key, name))
    end
  elseif kind ~= "string" and kind ~= "number" and kind ~= "boolean" then
    expected(key, "text, a number, a boolean or a table", value)
  end
  return value
end

--- Text in a table's place is not quoted, as it is often a token or a URL with a password.
---@type moonbean.Rule
function rules.table(value, key)
  if kind_of(value) == "string" then rules.refuse(key, "expected a table, got text") end
  if type(value) ~= "table" then expected(key, "a table", value) end
  return value
end

local BOOLEANS = { ["true"] = true, yes = true, on = true, ["1"] = true }
for _, word in ipairs({ "false", "no", "off", "0" }) do
  BOOLEANS[word] = false
end

---@type moonbean.Rule
function rules.boolean(value, key)
  if type(value) == "boolean" then return value end
  local boolean = BOOLEANS[trimmed(value):lower()]
  if boolean == nil then expected(key, "true or false", value) end
  return boolean
end

local function bounded(what, read)
  return function(least, most)
    return function(value, key)
      local number = read(value)
      if not number then expected(key, what, value) end
      if number < read(least) then expected(key, "at least " .. least, value) end
      if number > read(most or EXACT) then expected(key, most and "at most " .. most or "a smaller number", value) end
      return number
    end
  end
end

--- Each of these four takes the least and, optionally, the greatest value, and returns a rule.
---@alias moonbean.RangeRule fun(least: number|string, most: number|string|nil): moonbean.Rule

---@type moonbean.RangeRule
rules.number = bounded("a number", units.number)

---@type moonbean.RangeRule
rules.integer = bounded("a whole number", function(value)
  local number = units.number(value)
  return number and number % 1 == 0 and number
end)

---@type moonbean.RangeRule
rules.duration = bounded(units.DURATION, units.duration)

---@type moonbean.RangeRule
rules.size = bounded('a size, such as 4096, "64KiB" or "16MiB"', units.size)

local function plain(word)
  return (word:lower():gsub("[-_]", ""))
end

--- One of the choices, in any letter case and with or without its hyphens and underscores.
---@param choices string[]
---@param aliases table<string, string>? other spellings of the choices
---@return moonbean.Rule
function rules.enum(choices, aliases)
  return function(value, key)
    local word = plain(trimmed(value))
    for _, choice in ipairs(choices) do
      if plain(choice) == word then return choice end
    end
    for alias, choice in pairs(aliases or {}) do
      if plain(alias) == word then return choice end
    end
    expected(key, table.concat(choices, ", ", 1, #choices - 1) .. " or " .. choices[#choices], value)
  end
end

--- A queue or a topic, made canonical.
---@type moonbean.Rule
function rules.destination(value, key)
  local name = rules.checked(key, broker.destination(rules.string(value, key)))
  if name:find("^/temp%-queue/") then expected(key, "a queue or a topic", value) end
  return name
end

---@type moonbean.Rule
function rules.queue(value, key)
  local name = rules.destination(value, key)
  if naming.split(name) ~= "queue" then expected(key, "a queue", value) end
  return name
end

---@param rule moonbean.Rule for each item
---@return moonbean.Rule
function rules.list(rule)
  return function(value, key)
    local items = {}
    for index in ipairs(tables.keys(rules.table(value, key))) do
      if value[index] == nil then rules.refuse(key, "expected a list, with no names and no gaps") end
      items[index] = rule(value[index], below(key, index))
    end
    return items
  end
end

--- A table whose keys the user chooses.
---@param rule moonbean.Rule for each value
---@return moonbean.Rule
function rules.map(rule)
  return function(value, key)
    local map = {}
    for name, item in tables.sorted(rules.table(value, key)) do
      if type(name) ~= "string" then rules.refuse(key, "expected entries such as name = ..., got a list") end
      map[name] = rule(item, below(key, rules.text(name, key)))
    end
    return map
  end
end

---@class moonbean.Field
---@field [1] moonbean.Rule
---@field default any as a user would write it
---@field required boolean?

--- A table with known keys.
---@param fields table<string, moonbean.Field>
---@return moonbean.Rule
function rules.record(fields)
  return function(value, key)
    for name in tables.sorted(rules.table(value, key)) do
      if type(name) ~= "string" then rules.refuse(key, "expected entries such as name = ..., got a list") end
      if not fields[name] then
        rules.refuse(below(key, name), "unknown key%s", spelling.hint(name, tables.keys(fields)))
      end
    end
    local record = {}
    for name, field in tables.sorted(fields) do
      local item = value[name]
      if item == nil then item = field.default end
      if item ~= nil then
        record[name] = field[1](item, below(key, name))
      elseif field.required then
        rules.refuse(below(key, name), "is required")
      end
    end
    return record
  end
end

local function blank(text)
  return (text:gsub("[^\n]", " "))
end

-- Where `name =` or `["name"] =` is first written after `from`.
local function find_key(source, name, from)
  local quoted = name:gsub("%p", "%%%0")
  local bare = source:find("%f[%w_]" .. quoted .. "%s*=[^=]", from)
  local bracketed = source:find("%[%s*['\"]" .. quoted .. "['\"]%s*%]%s*=", from)
  return bare and bracketed and math.min(bare, bracketed) or bare or bracketed
end

--- Puts the file before a refusal's text, and the line too if its key is written out there.
---@param script moonbean.Source
---@param text string
---@return string
function rules.locate(script, text)
  local source = script.source:gsub("%-%-%[(=*)%[(.-)%]%1%]", function(_, comment) return blank(comment) end)
  source = source:gsub("%-%-[^\n]*", "")
  local at, name = nil, nil
  -- A name may hold dots itself, so words are joined until they are found.
  for word in (text:match("^(.-): ") or ""):gmatch("[^.]+") do
    name = name and name .. "." .. word or word
    local found = find_key(source, name, at) or find_key(source, word, at)
    if found then at, name = found, nil end
  end
  if not at then return ("%s: %s"):format(script.path, text) end
  local _, breaks = source:sub(1, at):gsub("\n", "")
  return ("%s:%d: %s"):format(script.path, breaks + 1, text)
end

--- Calls `check`, whose refusals are about what the script holds.
---@generic T
---@param script moonbean.Source?
---@param check fun(...): T
---@param ... any
---@return T
function rules.within(script, check, ...)
  local result, problem = failure.catch(check, ...)
  if problem then failure.raise("%s", script and rules.locate(script, problem) or problem) end
  return result
end

return rules
