-- How `require` finds a module in a snapshot of lib/.

-- A script may replace any global.
local error, load, loadlib, require = error, load, package.loadlib, require

local modules = {}

--- What a snapshot's keys start with, unless they are those of Lua modules.
modules.C, modules.FOR_OTHER_LUA = "c:", "other:"

-- What later versions of Lua added, and a syntax error at one does not explain.
local LATER_SYNTAX = { "//", "<const>", "<close>", "<<", ">>", "&", "|" }

---@param source string
---@param problem string
---@return string
local function hint(source, problem)
  local wanted, number = tonumber(problem:match(":(%d+): ")), 0
  for line in source:gmatch("([^\n]*)\n?") do
    number = number + 1
    local code = number == wanted and line:gsub("([\"']).-%1", ""):gsub("%-%-.*", "") or ""
    for _, syntax in ipairs(LATER_SYNTAX) do
      if code:find(syntax, 1, true) then return " (the language is Lua 5.1, which has no " .. syntax .. ")" end
    end
  end
  return ""
end

--- Raises a syntax error.
---@param source string
---@param path string
---@return function
function modules.compile(source, path)
  if source:byte() == 27 then error(path .. " is compiled bytecode; use its source", 0) end
  local chunk, problem = load(source, "@" .. path, "t")
  return chunk or error(problem .. hint(source, problem --[[@as string]]), 0)
end

--- Raises if the library cannot be loaded, and returns why if it only lacks this module.
---@param module string
---@param content string
---@param path string
---@return function?, string?
local function open_c(module, content, path)
  local copy, problem = require("moonbean.native.c_module").place(content)
  if not copy then error(path .. " " .. problem, 0) end
  -- Lua 5.1 takes what is before a hyphen for a version.
  local entry = "luaopen_" .. module:gsub("^.-%-", ""):gsub("%.", "_")
  local open, why, stage = loadlib(copy, entry)
  if open then return open end
  if stage == "init" then return nil, ("%s has no function %s"):format(path, entry) end
  error(("cannot load %s: %s"):format(path, (tostring(why):gsub(copy .. ": ", ""))), 0)
end

--- Makes `require` look in a snapshot after package.preload and the host's own modules.
---@param find fun(key: string): string?, string the content and the path of one of its files
function modules.install(find)
  table.insert(package.loaders, 3, function(module)
    local content, path = find(module)
    if content then return modules.compile(content, path) end
    content, path = find(modules.C .. module)
    if content then
      local open, problem = open_c(module, content, path)
      return open or error(problem, 0)
    end
    -- One library may hold several modules, as cjson.so holds cjson.safe.
    content, path = find(modules.C .. module:match("^[^.]*"))
    local open = content and open_c(module, content, path)
    if open then return open end
    local version, misplaced = find(modules.FOR_OTHER_LUA .. module)
    if version then
      return ("\n\t%s is for Lua %s: install it with luarocks --lua-version 5.1"):format(misplaced, version)
    end
    return "\n\tno module '" .. module .. "' in the listeners' lib directory"
  end)
end

return modules
