local config = require("moonbean.host.config")
local embedded = require("moonbean.native.embedded")
local failure = require("moonbean.common.failure")
local files = require("moonbean.native.files")
local json = require("moonbean.json")
local sources = require("moonbean.host.sources")
local terminal = require("moonbean.cli.terminal")

local must = failure.must

local LISTENER = [[
---@type moonbean.MessageListener
return {
  activationConfig = {
    destinationLookup = "$NAME",
  },

  -- Each runs once. To change the schema later, add another.
  migrations = {
    ["001_$NAME"] = "CREATE TABLE $TABLE (id INTEGER PRIMARY KEY, body TEXT NOT NULL)",
  },

  -- Its SQL, its sends and the acknowledgement commit together. An error undoes them, and the
  -- message comes again later. message:json() decodes a JSON body.
  onMessage = function(message, ctx)
    if message.body == "" then return ctx:reject("the message is empty") end
    ctx.db:exec("INSERT INTO $TABLE (body) VALUES (?)", message.body)
    ctx.log:info("handled a message", { bytes = #message.body })
  end,
}
]]

local SPEC = [[
local testing = require("moonbean.testing")

describe("the $NAME listener", function()
  local host

  before_each(function()
    host = testing.start("$NAME")
  end)

  it("stores a message", function()
    host:send("$NAME", "hello")
    assert.same({ { body = "hello" } }, host:query("SELECT body FROM $TABLE"))
  end)

  it("rejects an empty one", function()
    host:send("$NAME", "")
    assert.matches("empty", host:deadLetters()[1].reason)
  end)
end)
]]

local function write(path, text)
  local file, problem = io.open(path, "wb")
  if not file then return failure.raise("cannot write %s", problem) end
  local written, why = file:write(text)
  local closed, why_not = file:close()
  if written and closed then return end
  os.remove(path)
  failure.raise("cannot write %s: %s", path, why or why_not)
end

local function make_directories(path)
  if files.kind(path) then return end
  make_directories(sources.parent(path))
  must(files.make_directory(path))
end

-- The host skips a directory whose name starts with a dot, and the language server is pointed at it.
local function set_up_editor(directory)
  local types = directory .. "/.moonbean"
  make_directories(types)
  for _, name in ipairs({ "annotations", "crypto", "json", "testing" }) do
    local source = assert(embedded.read("moonbean/" .. name .. ".lua"))
    local text = ("---@meta moonbean.%s\n%s"):format(name, source:gsub("^%-%-%-@meta\n", ""))
    write(("%s/%s.lua"):format(types, name), text)
  end
  -- An editor is opened on the current directory, unless the listeners are somewhere else.
  local elsewhere = directory:find("^/") or directory:find("^%.%.")
  local path, prefix = elsewhere and directory .. "/.luarc.json" or ".luarc.json", elsewhere and "" or directory .. "/"
  if files.kind(path) then return nil end
  write(path, json.encode({
    ["runtime.version"] = "LuaJIT",
    ["runtime.path"] = { "?.lua", "?/init.lua", prefix .. "lib/?.lua" },
    ["workspace.library"] = { prefix .. ".moonbean", "${3rd}/busted/library", "${3rd}/luassert/library" },
  }, { pretty = true }) .. "\n")
  return path
end

local function checked_name(given)
  local name = given:gsub("%.lua$", "")
  if not name:find("^[%w_][%w_.-]*$") or name:find("%.%.") or name:find("%.$") or #name > 100 then
    failure.usage("NAME is a file's and a queue's: up to 100 letters, digits, hyphens, underscores and dots")
  end
  if name:lower():find("_spec$") then failure.usage("a NAME that ends in _spec would be taken for a spec") end
  return name
end

---@type moonbean.Command
return {
  summary = "Make a working listener and its spec.",
  description = [[
The listener takes messages from the queue NAME. No file of yours is overwritten. This also writes
what the Lua language server needs to complete message and ctx in your editor.]],
  arguments = { "NAME" },
  options = config.options("conf", "listeners"),
  run = function(options, given)
    local name, directory = checked_name(given[1]), config.require(options).listenersDirectory:gsub("(.)/+$", "%1")
    local stem = directory .. "/" .. name
    local made = { { stem .. ".lua", LISTENER }, { stem .. "_spec.lua", SPEC } }
    for _, file in ipairs(made) do
      if files.kind(file[1]) then failure.raise("%s exists already", file[1]) end
    end
    make_directories(directory)
    local words = { NAME = name, TABLE = "received_" .. name:gsub("[.-]", "_") }
    for _, file in ipairs(made) do
      write(file[1], (file[2]:gsub("%$(%u+)", words)))
      terminal.print("made %s", file[1])
    end
    local settings = set_up_editor(directory)
    if settings then terminal.print("made %s", settings) end
    terminal.write("\nTry it:\n  moonbean test\n  moonbean run\n")
    terminal.print("  moonbean send %s hello    # in another terminal", name)
  end,
}
