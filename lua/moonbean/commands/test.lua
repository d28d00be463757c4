local config = require("moonbean.config")
local failure = require("moonbean.failure")
local files = require("moonbean.native.files")
local terminal = require("moonbean.terminal")

-- Loaded before busted, which would otherwise give each spec file a copy of its own.
local function load_kit()
  local testing = require("moonbean.testing")
  package.preload["moonbean.testing.hooks"] = function()
    require("busted").subscribe({ "test", "end" }, function(test, _, status)
      local errors = (status == "failure" or status == "error") and testing.errors() or {}
      if errors[1] then terminal.complain(("\nIn '%s', %s"):format(test.name, table.concat(errors, "\n"))) end
      return nil, true
    end)
  end
  return testing
end

local function busted_arguments(directory, given)
  local words = { [0] = "moonbean test", "--ignore-lua", "-e", "require('moonbean.testing.hooks')" }
  table.insert(words, ("--lpath=./?.lua;%s/lib/?.lua;%s/lib/?/init.lua"):format(directory, directory))
  table.insert(words, "--pattern=_spec%.lua$")
  local has_path = false
  for index, word in ipairs(given) do
    table.insert(words, word)
    -- A word after an option may be that option's value.
    local after_option = (given[index - 1] or ""):find("^%-[^=]*$")
    has_path = has_path or not word:find("^%-") and (not after_option or word:find("%.lua$") ~= nil)
  end
  if has_path then return words end
  if files.kind(directory) ~= "directory" then
    failure.raise("there is no directory %s; moonbean new NAME makes a listener and its spec", directory)
  end
  table.insert(words, directory)
  return words
end

-- Busted raises nil when a spec has failed.
local function keep_nil(problem)
  return problem and debug.traceback(tostring(problem), 2)
end

---@type moonbean.Command
return {
  summary = "Run the listeners' specs on the real engine, with a temporary database.",
  description = [[
Runs the given files and directories with busted, or else every *_spec.lua in the listeners
directory. Other options go to busted, such as --filter=PATTERN, --tags=TAGS and --output=junit.]],
  arguments = { "[PATH...]" },
  options = config.options("conf", "listeners", "log-level"),
  passthrough = true,
  run = function(options, given)
    local settings = config.require(options)
    -- Specs make handlers fail on purpose, so the log is quiet unless it is asked for.
    settings.logLevel = config.given(options, "log-level") and settings.logLevel or "error"
    config.apply(settings)
    if not package.searchpath("busted.runner", package.path) then
      failure.raise("busted is not installed for Lua 5.1; on Debian, install lua-busted")
    end
    local testing = load_kit()
    rawset(_G, "arg", busted_arguments(settings.listenersDirectory, given))
    local passed, problem = xpcall(function() require("busted.runner")({ standalone = false }) end, keep_nil)
    testing.stop()
    if problem then failure.raise("%s", problem) end
    return passed and 0 or 1
  end,
}
