-- Reads a route's arguments from the query and the JSON body, and checks them.
local json = require("moonbean.json")
local reply = require("moonbean.host.api.reply")

local arguments = {}

local function text(value)
  if type(value) == "string" and value:find("%S") and not value:find("%z") then return value end
end

local function boolean(value)
  if value == true or value == "true" then return true end
  if value == false or value == "false" then return false end
end

local function whole_number(least)
  return function(value)
    local number = type(value) == "string" and tonumber(value:match("^%d+$") or "") or value
    if type(number) == "number" and number >= least and number % 1 == 0 and number < 2 ^ 53 then return number end
  end
end

-- An empty list is refused, as it could be taken to mean every message or none.
local function texts(value)
  if type(value) ~= "table" or #value == 0 then return nil end
  for _, item in ipairs(value) do
    if not text(item) then return nil end
  end
  return value
end

local function objects(value)
  if type(value) ~= "table" or #value == 0 then return nil end
  for _, item in ipairs(value) do
    if type(item) ~= "table" then return nil end
  end
  return value
end

local TEXT = { read = text, expected = "text that is not blank" }
local BOOLEAN = { read = boolean, expected = "true or false" }
local KINDS = {
  all = BOOLEAN,
  dryRun = BOOLEAN,
  ["local"] = BOOLEAN,
  purge = BOOLEAN,
  unused = BOOLEAN,
  destinations = { read = texts, expected = "a list of one or more queues or topics" },
  ids = { read = texts, expected = "a list of one or more message ids or letter ids" },
  messages = { read = objects, expected = "a list of one or more objects" },
  limit = { read = whole_number(1), expected = "a whole number above 0" },
  bodyLimit = { read = whole_number(0), expected = "a whole number" },
}

---@param request moonbean.ApiRequest
---@return table<string, any>
local function gather(request)
  local given = {}
  if request.body:find("%S") then
    local decoded, problem = json.decode(request.body)
    if problem then reply.refuse("invalid", "the body is not JSON: %s", problem) end
    if not request.body:find("}%s*$") then reply.refuse("invalid", "the body is not a JSON object") end
    -- Taken for absent, a null ids or selector would choose every message.
    local null = next((getmetatable(decoded) or {}).__nulls or {})
    if null then reply.refuse("invalid", "%s: is null; leave it out, or give it a value", null) end
    given = decoded
  end
  local ids = {}
  for _, parameter in ipairs(request.query) do
    if parameter.name == "id" then
      ids[#ids + 1] = parameter.value
    elseif given[parameter.name] ~= nil then
      reply.refuse("invalid", "%s: given twice", parameter.name)
    else
      given[parameter.name] = parameter.value
    end
  end
  if #ids > 0 then
    if given.ids ~= nil then reply.refuse("invalid", "ids: given twice") end
    given.ids = ids
  end
  return given
end

---@param request moonbean.ApiRequest
---@param names string[] the arguments that the route takes
---@param required string?
---@return table<string, any>
function arguments.read(request, names, required)
  local given, args = gather(request), {}
  for _, name in ipairs(names) do
    if given[name] ~= nil then
      local kind = KINDS[name] or TEXT
      args[name] = kind.read(given[name])
      if args[name] == nil then reply.refuse("invalid", "%s: expected %s", name, kind.expected) end
    end
  end
  for name in pairs(given) do
    if args[name] == nil then
      local known = #names > 0 and table.concat(names, ", ") or "none"
      reply.refuse("invalid", "%s: unknown argument; %s takes %s", name, request.path, known)
    end
  end
  if required and not args[required] then reply.refuse("invalid", "%s: required", required) end
  return args
end

return arguments
