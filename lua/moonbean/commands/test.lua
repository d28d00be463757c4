local config = require("moonbean.host.config")
local engine = require("moonbean.testing.engine")
local failure = require("moonbean.common.failure")
local files = require("moonbean.native.files")
local postgres = require("moonbean.host.postgres")
local process = require("moonbean.native.process")
local sources = require("moonbean.host.sources")
local tables = require("moonbean.common.tables")
local terminal = require("moonbean.cli.terminal")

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

-- Those of busted's options that this command passes on. A .busted file can set the rest.
local PASSED = {
  { name = "filter", value = "PATTERN", help = "run only the specs whose names match a Lua pattern" },
  { name = "tags", value = "TAGS", help = "run only the specs with one of these #tags" },
  { name = "exclude-tags", value = "TAGS", help = "skip the specs with one of these #tags" },
  { name = "output", value = "FORMAT", help = "TAP, junit, json or another of busted's formats" },
  { name = "verbose", short = "v", help = "show tracebacks" },
}

local function busted_arguments(directory, options, paths)
  local words = {
    "--ignore-lua", "-e", "require('moonbean.testing.hooks')", "--pattern=_spec%.lua$", "--lpath=./?.lua",
  }
  for _, option in ipairs(PASSED) do
    local value = options[option.name]
    words[#words + 1] = value and "--" .. option.name .. (option.value and "=" .. value or "")
  end
  for _, path in ipairs(paths) do
    failure.must(files.kind(path))
  end
  if not paths[1] and files.kind(directory) ~= "directory" then
    failure.raise("there is no directory %s; moonbean new NAME makes a listener and its spec", directory)
  end
  return tables.joined(words, paths[1] and paths or { directory })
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
directory.]],
  arguments = { "[PATH...]" },
  options = tables.joined(PASSED, config.options("conf", "listeners"), {
    { name = "log-level", value = "LEVEL", help = "show the log from debug, info, warn or error up" },
  }),
  run = function(options, given)
    local settings = config.require(options)
    config.apply(settings)
    -- Specs make handlers fail on purpose, so the log is quiet unless it is asked for.
    if not options["log-level"] then process.configure_log("off", false) end
    if not package.searchpath("busted.runner", package.path) then
      failure.raise("busted is not installed for Lua 5.1; on Debian, install lua-busted")
    end
    local testing = load_kit()
    for _, name in ipairs(postgres.names(settings.connections)) do
      engine.data_sources[name] = settings.connections[name]
    end
    sources.share_libs(settings.listenersDirectory)
    rawset(_G, "arg", busted_arguments(settings.listenersDirectory, options, given))
    local passed, problem = xpcall(function() require("busted.runner")({ standalone = false }) end, keep_nil)
    testing.stop()
    if problem then failure.raise("%s", problem) end
    return passed and 0 or 1
  end,
}
