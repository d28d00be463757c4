-- What trials are made of. A trial starts its own processes, checks its result, and returns its
-- figures by name. The processes and their files go when it ends.
local Host = require("spec.support.host")
local json = require("dkjson")
local pretty = require("pl.pretty")
local system = require("spec.support.system")
local tables = require("lua.moonbean.common.tables")
local uv = require("luv")

local trial = { scale = 1, merged = tables.merged }

local DEADLINE_SECONDS = 600
local TOOLS = Host.executable:match("^(.*)/") .. "/bench"

trial.SLOW_DISK = { LD_PRELOAD = TOOLS .. "/libslow_fsync.so" }
trial.ORDERS = 600000

local TABLE = "CREATE TABLE orders (id INTEGER PRIMARY KEY, customer TEXT, amount REAL)"
local INSERT = 'ctx.db:exec("INSERT INTO orders VALUES (?, ?, ?)", order.id, order.customer, order.amount)'

---@param name string as the command line and the progress lines spell it
---@param run fun(...): table<string, number>
function trial.define(name, run, ...)
  local arguments = { ... }
  return { name = name, run = function() return run(unpack(arguments)) end }
end

--- A count, cut down for a quick run.
function trial.size(count)
  return math.ceil(count * trial.scale)
end

function trial.expect(what, expected, actual)
  if actual ~= expected then error(("%s: expected %s, got %s"):format(what, expected, actual), 2) end
end

--- A listener's source: by default the orders listener, with default settings. `before` and
--- `after` are more lines around its INSERT, and `handler` replaces its whole body.
---@param listener { config: table?, before: string?, after: string?, handler: string?, migrations: table? }?
function trial.listener(listener)
  listener = listener or {}
  return ("return { activationConfig = %s, migrations = %s, onMessage = function(message, ctx)\n%s\nend }"):format(
    pretty.write(trial.merged({ destinationLookup = "orders" }, listener.config)),
    pretty.write(listener.migrations or { ["001_orders"] = TABLE }),
    listener.handler or table.concat({ "local order = message:json()", listener.before or "", INSERT,
      listener.after or "" }, "\n"))
end

--- Starts the host with the options of spec/support/host.lua.
function trial.host(options)
  local host = Host.start(options)
  trial.on_host_start(host)
  return host
end

--- trial.host with one listener, called `orders`.
function trial.orders_host(listener, options)
  return trial.host(trial.merged({ listeners = { orders = trial.listener(listener) } }, options))
end

--- Starts a host that is not running. Returns the milliseconds until /readyz answers 200.
function trial.time_start(host)
  local started = system.now()
  host:launch()
  while host:request("GET", "/readyz") ~= 200 do
    assert(host.process:running() and system.now() - started < DEADLINE_SECONDS, host:log())
    system.sleep(0.0005)
  end
  local milliseconds = (system.now() - started) * 1000
  trial.on_host_start(host)
  return milliseconds
end

--- The runner attaches a profiler here.
function trial.on_host_start(_) end

function trial.spawn_load(mode, options, env)
  local argv = { TOOLS .. "/bench-load", mode }
  for name, value in pairs(options) do
    argv[#argv + 1] = name .. "=" .. (type(value) == "number" and ("%d"):format(value) or value)
  end
  return system.spawn(argv, { env = env })
end

--- Waits for a process to succeed, without polling.
function trial.await_exit(process)
  local timer = uv.new_timer()
  uv.update_time()
  timer:start(DEADLINE_SECONDS * 1000, 0, function() process:signal("KILL") end)
  while not process.status do
    uv.run("once")
  end
  timer:close()
  assert(process.status == 0, ("%s exited with %d: %s"):format(process.command, process.status, process:stderr()))
  return process
end

--- Runs bench/load. Returns its report, with `rate` added.
function trial.load(mode, options, env)
  local report = json.decode(trial.await_exit(trial.spawn_load(mode, options, env)):stdout())
  report.rate = options.count / (report.finished - report.started)
  return report
end

--- trial.load, aimed at the way into the host that the mode uses.
function trial.send(host, mode, options)
  return trial.load(mode, trial.merged({ port = host[mode .. "_port"] or host.stomp_port, path = host.db }, options))
end

--- Returns the reply's body, and the time at which it came.
function trial.call(host, method, path)
  local status, body = host:request(method, path, method == "POST" and "" or nil)
  local now = system.now()
  assert(status == 200, ("%s: %s %s"):format(path, status, body))
  return body, now
end

--- Returns the time at which the status first passed the check. The status is asked rather than
--- the database, because the host makes room for any other process that has the file open.
function trial.await_status(host, check)
  local started = system.now()
  while true do
    local body, now = trial.call(host, "GET", "/api/status")
    local status = json.decode(body)
    if check(status) then return now end
    for _, listener in ipairs(status.listeners) do
      assert((listener.deadLettered or 0) == 0, listener.lastError)
      assert((listener.failed or 0) <= (host.failures or 0), listener.lastError)
    end
    assert(now - started < DEADLINE_SECONDS, "the host did not finish:\n" .. host:log():sub(-2000))
    system.sleep(math.max(0.002, (now - started) / 100))
  end
end

local function total(list, field, prefix)
  local sum = 0
  for _, entry in ipairs(list) do
    if entry.name:sub(1, #prefix) == prefix then sum = sum + entry[field] end
  end
  return sum
end

--- Returns the time at which the listeners whose names start with `prefix` had handled `count`.
--- A listener counts a message as its handler returns, but a destination only after the commit.
function trial.await_handled(host, count, prefix)
  return trial.await_status(host, function(status)
    local committed = 0
    for _, destination in ipairs(status.destinations) do
      local consumer = destination.consumers[1]
      if consumer and not destination.connection and consumer:find(prefix or "", 1, true) == 1 then
        committed = committed + destination.acknowledged
      end
    end
    return committed >= count
  end)
end

--- The orders table must hold orders 1 to `count`, each with the values that load/order.c sent.
function trial.verify_orders(path, count)
  local result = system.run({ "sqlite3", path, [[
    SELECT count(*), min(id), max(id),
           sum(customer = 'customer-' || (id % 9973) AND amount = id % 1000 + 0.25) FROM orders]] })
  trial.expect("rows|first|last|correct", ("%d|1|%d|%d\n"):format(count, count, count), result.stdout .. result.stderr)
end

function trial.megabytes(host, figure)
  return host.process:figure(figure) * 1024 / 1e6
end

--- The figures of a host that took so long over `count` messages, none of which may have failed
--- but for `host.failures`.
function trial.figures(host, count, seconds)
  local listeners = host:status().listeners
  trial.expect("failed attempts", host.failures or 0, total(listeners, "failed", ""))
  trial.expect("dead letters", 0, total(listeners, "deadLettered", ""))
  return { rate = count / seconds, peak = trial.megabytes(host, "VmHWM"), cpu = host.process:cpu_seconds() }
end

--- Sends orders to a running host, from the first send to the last row committed.
function trial.time_orders(host, mode, load)
  load = trial.merged({ count = trial.ORDERS }, load)
  load.count = trial.size(load.count)
  local started = trial.send(host, mode or "stomp", load).started
  local figures = trial.figures(host, load.count, trial.await_handled(host, load.count, "orders") - started)
  trial.verify_orders(host.db, load.count)
  return figures
end

--- The orders job, or a variation of it.
---@param job { listener: table?, host: table?, mode: string?, load: table? }
function trial.orders(job)
  return trial.time_orders(trial.orders_host(job.listener, job.host), job.mode, job.load)
end

--- What most other trials are compared with.
trial.plain = trial.define("stomp", trial.orders, {})

--- Resumes a listener that was deployed paused. Returns the time just before.
function trial.resume(host, name)
  local started = system.now()
  trial.call(host, "POST", "/api/resume?listener=" .. name)
  return started
end

return trial
