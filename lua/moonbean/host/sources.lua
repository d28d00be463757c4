-- Reads scripts. A scan is a snapshot, so later edits change nothing until the next one.
local files = require("moonbean.native.files")

---@class moonbean.ListenerSource: moonbean.Source
---@field name string the file's, without .lua
---@field error string? why the file could not be read; its source is then empty

---@class moonbean.Sources
---@field scripts moonbean.ListenerSource[] in the order of their names
---@field libs table<string, moonbean.Source> by module name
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

--- A text file's content.
---@param path string
---@return string?, string?
function sources.read(path)
  local file, problem = io.open(path, "rb")
  if not file then return nil, "cannot read " .. problem end
  local text
  text, problem = file:read("*a")
  file:close()
  if not text then return nil, ("cannot read %s: %s"):format(path, problem) end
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

-- Calls `found` for each script and each other directory.
local function walk(directory, visit, found)
  visit(directory)
  local names, problem, number = files.list(directory)
  if not names then return nil, problem, number end
  table.sort(names)
  for _, name in ipairs(names) do
    local path, stem = directory .. "/" .. name, stem_of(name)
    local kind = files.kind(path)
    if kind == "directory" then
      found(path, name, "directory")
    elseif stem and kind == "other" then
      found(path, stem, "script", nil, path .. " is not a regular file")
    elseif stem then
      visit(sources.parent(files.resolve(path) or path))
      found(path, stem, "script", sources.read(path))
    end
  end
  return true
end

-- `inside` holds the directories above this one, which a symbolic link may lead back to.
local function add_libs(found, directory, prefix, visit, inside)
  local libs = found.libs
  local real = files.resolve(directory) or directory
  if inside[real] then return end
  inside[real] = true
  local listed, why = walk(directory, visit, function(path, name, kind, source, problem)
    if kind == "directory" then return add_libs(found, path, prefix .. name .. ".", visit, inside) end
    -- A module that cannot be read fails only the listeners that require it.
    libs[prefix .. name] = { path = path, source = source or ("error(%q, 0)"):format(problem) }
    if name == "init" and prefix ~= "" then libs[prefix:sub(1, -2)] = libs[prefix .. name] end
  end)
  if not listed then table.insert(found.warnings, "cannot read the modules in " .. why) end
  inside[real] = nil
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
  local ok, problem, number = walk(directory:match("^(.*[^/])") or "/", visit, function(path, name, kind, source, why)
    if kind == "script" then
      scripts[#scripts + 1] = { name = name, path = path, source = source or "", error = why }
    elseif name == "lib" then
      add_libs(found, path, "", visit, {})
    end
  end)
  if not ok then return nil, "cannot read the listeners directory " .. problem, number == files.MISSING end
  return found
end

return sources
