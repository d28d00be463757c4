-- Notices edits. An event only prompts a look: a reload is due when what would be read has changed.
local events = require("moonbean.native.events")
local files = require("moonbean.native.files")
local process = require("moonbean.native.process")
local sources = require("moonbean.host.sources")
local tables = require("moonbean.common.tables")

local watch = {}

-- Editors and deployments change files in several steps, so wait for a lull, but not for ever.
local LULL_MS, PATIENCE_MS = 100, 2000

---@class moonbean.Watch
---@field descriptor integer readable when `notice` should be called
---@field seen table?
---@field first_ms number?
---@field due_ms number?
local Watch = {}
Watch.__index = Watch

---@return moonbean.Watch?, string?
function watch.open()
  local descriptor, problem = events.open_watcher()
  if not descriptor then return nil, "cannot watch for changes: " .. problem end
  return (setmetatable({ descriptor = descriptor }, Watch))
end

--- Reads all that a reload would, watching its directories, and says whether it has changed.
---@param config moonbean.Config
---@return boolean
function Watch:look(config)
  local function visit(directory)
    local ok, problem, number = events.watch(self.descriptor, directory)
    if not ok and number ~= files.MISSING then process.log("warn", "cannot watch " .. problem) end
  end
  -- The directory may be a symbolic link that is swapped, or may not exist yet.
  visit(sources.parent(config.listenersDirectory))
  local found, tls = sources.scan(config.listenersDirectory, visit), config.tls or {}
  local state = { listeners = found, files = {} }
  for _, path in pairs({ config.file, config.tokenFile, tls.certificate, tls.key }) do
    visit(sources.parent(path))
    visit(sources.parent(files.resolve(path) or path))
    state.files[path] = sources.read(path)
  end
  local changed = not tables.equal(state, self.seen)
  self.seen = state
  return changed
end

function Watch:look_soon()
  local now_ms = process.monotonic_ms()
  self.first_ms = self.first_ms or now_ms
  self.due_ms = math.min(now_ms + LULL_MS, self.first_ms + PATIENCE_MS)
end

function Watch:notice()
  files.read(self.descriptor)
  self:look_soon()
end

--- How long until `changed` is worth calling; nil if nothing has happened.
---@return number?
function Watch:wait_ms()
  return self.due_ms and math.max(0, math.ceil(self.due_ms - process.monotonic_ms()))
end

---@param config moonbean.Config
---@return boolean
function Watch:changed(config)
  if self:wait_ms() ~= 0 then return false end
  self.first_ms, self.due_ms = nil, nil
  return self:look(config)
end

return watch
