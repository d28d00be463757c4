-- Runs first in each of a listener's states: it adjusts the standard library and loads the script.
local encode = require("string.buffer").encode
local modules = require("moonbean.host.modules")

-- The script may replace any global.
local next, type = next, type

local DEEPEST = 64

local instance = {}

--- A copy of `value` that is plain data, with the markers that native/pool.lua lists.
---@param value any
---@param open table<table, true> the tables that enclose it
---@param depth integer
---@return any
local function describe(value, open, depth)
  local kind = type(value)
  if kind == "nil" or kind == "string" or kind == "number" or kind == "boolean" then return value end
  if kind ~= "table" then return "\0" .. kind end
  if open[value] or depth > DEEPEST then return "\0cycle" end
  open[value] = true
  local copy = {}
  for key, member in next, value do
    copy[describe(key, open, depth + 1)] = describe(member, open, depth + 1)
  end
  open[value] = nil
  return copy
end

---@param source string
---@param path string
---@param find_lib fun(key: string): string?, string see modules.install
---@param seed number
---@param described boolean
---@return any handler, any onStart, any onStop, string? description
function instance.load(source, path, find_lib, seed, described)
  rawset(os, "exit", nil)
  math.randomseed(seed) -- or every instance would draw the same numbers
  modules.install(find_lib)
  local listener = modules.compile(source, path)()
  local description = described and encode(describe(listener, {}, 1)) or nil
  if type(listener) ~= "table" then return nil, nil, nil, description end
  return listener.onMessage or listener.onMessages, listener.onStart, listener.onStop, description
end

return instance
