-- Reads scripts. A scan is a snapshot, so later edits change nothing until the next one.
local files = require("moonbean.native.files")
local modules = require("moonbean.host.modules")
local tables = require("moonbean.common.tables")

---@class moonbean.ListenerSource: moonbean.Source
---@field name string the file's, without .lua
---@field error string? why the file could not be read; its source is then empty

---@class moonbean.Sources
---@field scripts moonbean.ListenerSource[] in the order of their names
---@field libs table<string, moonbean.Source> by module name, after any prefix of moonbean.host.modules
---@field warnings string[] about directories of modules that could not be read

local sources = {}

--- Why the text cannot be read as UTF-8, if its first bytes show that.
---@param text string
---@return string?
function sources.wrong_encoding(text)
  if text:find("^\255\254") or text:find("^\254\255") or text:find("^%Z%z%Z%z") or text:find("^%z%Z%z%Z") then
    return "is saved as UTF-16; save it as UTF-8"
  end
  return nil
end

--- Without the mark that some editors put at the start of a UTF-8 file.
---@param text string
---@return string
function sources.without_mark(text)
  return text:sub(1, 3) == "\239\187\191" and text:sub(4) or text
end

local function read_bytes(path)
  local file, problem = io.open(path, "rb")
  if not file then return nil, "cannot read " .. problem end
  local content
  content, problem = file:read("*a")
  file:close()
  if not content then return nil, ("cannot read %s: %s"):format(path, problem) end
  return content
end

--- A text file's content.
---@param path string
---@return string?, string?
function sources.read(path)
  local text, problem = read_bytes(path)
  if not text then return nil, problem end
  problem = sources.wrong_encoding(text)
  if problem then return nil, path .. " " .. problem end
  return sources.without_mark(text)
end

--- The directory that holds a path.
---@param path string
---@return string
function sources.parent(path)
  return path:match("^(.*[^/])/+[^/]+/*$") or path:match("^/") or "."
end

local function stem_of(name)
  local stem = name:match("^(.+)%.[Ll][Uu][Aa]$")
  return stem and not stem:lower():find("_spec$") and not stem:find("^[#~]") and stem
end

-- Calls `found` with the path and the name of each entry, and whether it is a directory.
local function walk(directory, visit, found)
  visit(directory)
  local names, problem, number = files.list(directory)
  if not names then return nil, problem, number end
  table.sort(names)
  for _, name in ipairs(names) do
    local path = directory .. "/" .. name
    found(path, name, files.kind(path) == "directory")
  end
  return true
end

local function read_entry(path, visit, read)
  if files.kind(path) == "other" then return nil, path .. " is not a regular file" end
  visit(sources.parent(files.resolve(path) or path))
  return read(path)
end

local function add_module(libs, path, name, prefix, visit, version)
  local library = name:match("^(.+)%.so$")
  local stem = library or stem_of(name)
  if not stem then return end
  local key, source, problem = "", version, nil
  if version ~= "5.1" then
    key = modules.FOR_OTHER_LUA
  else
    source, problem = read_entry(path, visit, library and read_bytes or sources.read)
    if library and source then key = modules.C end
  end
  -- A module that cannot be read fails only the listeners that require it.
  local file = { path = path, source = source or ("error(%q, 0)"):format(problem) }
  libs[key .. prefix .. stem] = file
  if stem == "init" and prefix ~= "" and not library then libs[key .. prefix:sub(1, -2)] = file end
end

-- In a LuaRocks tree, names start again below each lua/VERSION. Its modules give way to those outside it.
local function add_libs(found, root, visit)
  local rocks, above = {}, {}
  local function add_directory(libs, directory, prefix, version)
    -- A symbolic link may lead back to a directory above this one.
    local real = files.resolve(directory) or directory
    if above[real] then return end
    above[real] = true
    local listed, why = walk(directory, visit, function(path, name, is_directory)
      if not is_directory then
        add_module(libs, path, name, prefix, visit, version)
      elseif path:find("/lua/5%.%d$") then
        add_directory(rocks, path, "", name)
      elseif not path:find("/luarocks/rocks%-5%.%d$") then
        add_directory(libs, path, prefix .. name .. ".", version)
      end
    end)
    if not listed then table.insert(found.warnings, "cannot read the modules in " .. why) end
    above[real] = nil
  end
  add_directory(found.libs, root, "", "5.1")
  found.libs = tables.merged(rocks, found.libs)
end

--- Reads the listeners in a directory, and the modules in its lib/.
---@param directory string
---@param visit fun(directory: string)? told of each directory before anything in it is read
---@return moonbean.Sources?
---@return string? problem
---@return boolean? missing the directory does not exist
function sources.scan(directory, visit)
  visit = visit or function() end
  local scripts = {}
  local found = { scripts = scripts, libs = {}, warnings = {} }
  local ok, problem, number = walk(directory:match("^(.*[^/])") or "/", visit, function(path, name, is_directory)
    if is_directory then
      if name == "lib" then add_libs(found, path, visit) end
    elseif stem_of(name) then
      local source, why = read_entry(path, visit, sources.read)
      scripts[#scripts + 1] = { name = stem_of(name), path = path, source = source or "", error = why }
    end
  end)
  if not ok then return nil, "cannot read the listeners directory " .. problem, number == files.MISSING end
  return found
end

--- Lets this state's own `require` find the modules of a listeners directory, if there is one.
---@param directory string
function sources.share_libs(directory)
  local libs = (sources.scan(directory) or { libs = {} }).libs
  modules.install(function(key)
    local file = libs[key] or {}
    return file.source, file.path
  end)
end

return sources
