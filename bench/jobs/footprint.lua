-- What a host costs while it has nothing to do.
local Host = require("spec.support.host")
local system = require("spec.support.system")
local trial = require("bench.trial")
local uv = require("luv")

-- The scheduler counts in nanoseconds, where /proc/PID/stat counts in hundredths of a second.
local function cpu_milliseconds(host)
  local tasks, nanoseconds = "/proc/" .. host.process.pid .. "/task", 0
  for task in uv.fs_scandir_next, assert(uv.fs_scandir(tasks)) do
    nanoseconds = nanoseconds + system.read(("%s/%s/schedstat"):format(tasks, task)):match("%d+")
  end
  return nanoseconds / 1e6
end

local function write_listeners(host, count, version)
  for index = 1, count do
    local source = trial.listener({ config = { destinationLookup = "orders" .. index } })
    host:write_listener("orders" .. index, ("-- version %d\n%s"):format(version, source))
  end
end

local function reload_milliseconds(host, count, result)
  local started = system.now()
  local body, finished = trial.call(host, "POST", "/api/reload")
  trial.expect(result .. " listeners", count, select(2, body:gsub('"' .. result .. '"', "")))
  return (finished - started) * 1000
end

local function idle(count)
  local host = Host.new()
  write_listeners(host, count, 1)
  local figures = { first_start = trial.time_start(host) }
  host:stop()
  figures.start = trial.time_start(host)
  local seconds = 2 * trial.scale
  system.sleep(seconds / 4)
  local before = cpu_milliseconds(host)
  system.sleep(seconds)
  figures.busy = (cpu_milliseconds(host) - before) / seconds
  figures.memory = trial.megabytes(host, "VmRSS")
  figures.unchanged = reload_milliseconds(host, count, "unchanged")
  write_listeners(host, count, 2)
  figures.replaced = reload_milliseconds(host, count, "replaced")
  return figures
end

local one = trial.define("idle-1", idle, 1)
local many = trial.define("idle-200", idle, 200)
local ONE = { "one", one }

return {
  {
    name = "footprint",
    title = "Starting, idling and reloading",
    { "Start to ready, making the database", one, "first_start", "ms", must = 50 },
    { "Start to ready", one, "start", "ms", must = 50 },
    { "Idle memory", one, "memory", "MB", must = 15 },
    { "Idle processor time in each second", one, "busy", "ms" },
    { "200 listeners: start to ready", many, "start", "ms", against = ONE },
    { "200 listeners: idle memory", many, "memory", "MB", must = 100 },
    { "200 listeners: idle processor time in each second", many, "busy", "ms" },
    { "200 listeners: reload, none changed", many, "unchanged", "ms", against = ONE },
    { "200 listeners: reload, all changed", many, "replaced", "ms", against = ONE },
  },
}
