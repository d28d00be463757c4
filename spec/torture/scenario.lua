-- A host with listeners.lua's pipeline and a client on each of some ways.lua, which endures faults.lua and
-- is then judged by oracle.lua.
--
--   local scenario = Scenario.start({ disk = true })
--   scenario:endure({ cut = 10, reload = 3 })
--   scenario:verify("power cuts")
local Client = require("spec.torture.client")
local Host = require("spec.support.host")
local Outside = require("spec.torture.outside")
local Run = require("spec.torture.host_run")
local disk = require("spec.torture.disk")
local faults = require("spec.torture.faults")
local json = require("dkjson")
local listeners = require("spec.torture.listeners")
local oracle = require("spec.torture.oracle")
local scale = require("spec.torture.scale")
local system = require("spec.support.system")
local tablex = require("pl.tablex")
local ways = require("spec.torture.ways")

local Scenario = {}
Scenario.__index = Scenario

local PATIENCE_SECONDS, STANDSTILL_SECONDS = 90, 20

--- The ways with these names; by default, every one that needs no outside broker.
function Scenario.ways(...)
  local names, chosen = { ... }, {}
  if not names[1] then
    names = { "stomp", "stomp_transaction", "nng", "nng_batch", "http", "http_lines", "webhook", "outbox", "command",
      "files", "push" }
  end
  for _, name in ipairs(names) do
    chosen[name] = name == "push" and ways.push() or assert(ways[name], name)
  end
  return chosen
end

local function start_peer()
  local peer = system.spawn({ "/usr/bin/python3", "spec/support/http_peer.py" })
  return "http://127.0.0.1:" .. system.eventually(function() return peer:stdout():match("^(%d+)\n") end)
end

-- A second host, which nothing harms, consumes what the first forwards.
local function start_sink(outlet)
  local sink = Host.new({ config = { connections = { outlet = outlet.receiver or outlet.connection } } })
  listeners.write(sink, { name = "sink", activation = { connectionFactoryLookup = "outlet", maxSession = 1,
    destinationLookup = outlet.destination, subscriptionName = outlet.destination } })
  return sink:restart()
end

--- Options:
---   ways      by name; see Scenario.ways
---   disk      loads faulty_disk.c into the host and the outside program
---   padding   bytes that are added to each body
---   outlet    `connection` and `destination` to forward to. `receiver` is the consumer's connection, if that
---             differs, and `lossy` says that there is no confirm and no dedup id
---   stays_up  no fault will end the host, so the outside program may checkpoint while it also writes
---   prepare   is called with the host and its configuration, before the first start
function Scenario.start(options)
  math.randomseed(scale.seed)
  local wrapper = options.disk and disk.wrapper() or nil
  local host = Host.new({ wrapper = wrapper, files = { tokens = "" } })
  local self = setmetatable({
    host = host, outside = Outside.new(host, wrapper, options.stays_up),
    outlet = options.outlet, padding = options.padding or 0,
    clients = {}, stages = { unpack(listeners.STAGES) }, struck = {}, suspects = {},
    life = 0, version = 0, migrations = 0, unsynced = 0, producing = true,
  }, Scenario)
  local config = {
    destinations = { last = { maxDepth = 200 } },
    connections = { outlet = self.outlet and self.outlet.connection },
    listeners = { blocking = { settings = { peer = start_peer() } },
      last = self.outlet and { settings = { outlet = self.outlet.destination } } },
  }
  for name, way in tablex.sort(options.ways or Scenario.ways()) do
    self.clients[name] = Client.new(self, name, way)
    table.insert(self.clients, self.clients[name])
    if way.entry then table.insert(self.stages, listeners.entry(name, way)) end
    if way.configure then way.configure(config, self) end
  end
  for _, stage in ipairs(self.stages) do
    listeners.write(host, stage)
  end
  if options.prepare then options.prepare(host, config) end
  host:configure(config)
  self.has_adapters = next(config.connections) ~= nil
  self.sink = self.outlet and start_sink(self.outlet)
  system.defer(function() self:disconnect() end)
  self:launch()
  host:await_start()
  return self
end

function Scenario:disconnect()
  for _, client in ipairs(self.clients) do
    client:disconnect()
  end
end

function Scenario:launch()
  if self.run then self.run.log:close() end
  self.run = Run.launch(self.host)
end

--- Stops the host, and starts it on a backup.
function Scenario:restore(path)
  self:disconnect()
  self.host:stop()
  self.host.db, self.host.options.wrapper = path, nil
  self.host:write("tokens", "") -- the steps since the backup run again
  self:launch()
end

--- Kills the host and starts another. With a `survival`, it is a power cut: see disk.cut_power.
function Scenario:crash(survival)
  self.host:kill()
  self.run:follow()
  if survival then
    self.outside:kill()
    self.unsynced = self.unsynced + disk.cut_power(self.host, survival)
  end
  self:launch()
end

-- Does what a service manager and an operator would. Only a disk that fails can excuse a start that does.
local function supervise(self)
  local run, state = self.run, self.run.state
  local running = run.process:running()
  run:follow()
  if run.state ~= state or not running then self.life = self.life + 1 end
  if run.state == "not ready" then
    assert(self.disk_fails, "the host is not ready:\n" .. run.process:stderr():sub(-3000))
    self:crash()
  elseif run:count("faulty disk: cut") > 0 and not running then
    self:crash(run.survival or 0)
  elseif not running then
    local status = run.process.status
    local excused = status == 0 and run.stopping or status == 1 and self.disk_fails and (run.stopping or not run.state)
    assert(excused, ("the host exited with %d:\n%s"):format(status, run.process:stderr():sub(-3000)))
    self:launch()
  end
end

--- Some traffic, and a rest of a millisecond by default. In a fault, it lets the other faults and the traffic go on.
function Scenario:step(rest_seconds)
  if self.in_fault then return coroutine.yield() end
  supervise(self)
  for _, client in ipairs(self.clients) do
    client:step(self.producing)
  end
  system.sleep(rest_seconds or 0.001)
end

local function stuck(self)
  local lines = { "stuck" }
  for _, client in ipairs(self.clients) do
    lines[#lines + 1] = ("%s: %d confirmed, %d unanswered, last refusal: %s"):format(client.name, client.confirmed,
      #client.unanswered, client.refusal)
  end
  return debug.traceback(table.concat(lines, "\n") .. "\n" .. self.host.process:stderr():sub(-3000))
end

--- Goes on until `check` returns a true value, which is passed on.
function Scenario:await(check)
  local deadline = system.now() + PATIENCE_SECONDS
  while true do
    local result = check()
    if result then return result end
    if system.now() > deadline then error(stuck(self), 0) end
    self:step()
  end
end

function Scenario:wait(seconds)
  local deadline = system.now() + seconds
  self:await(function() return system.now() >= deadline end)
end

function Scenario:await_ready()
  return self:await(function() return self.run.state == "ready" and not self.run.stopping and self.run end)
end

--- Waits until each client has had this many more messages confirmed.
function Scenario:confirm(count)
  for _, client in ipairs(self.clients) do
    local goal = client.confirmed + count
    self:await(function() return client.confirmed >= goal end)
  end
end

--- Waits until the host has taken more from a client. What an adapter takes, only the host can tell.
function Scenario:await_progress(client)
  local before = client.confirmed
  if not client.way.adapter then return self:await(function() return client.confirmed > before end) end
  self:await(function()
    self:wait(0.01)
    local answered, status = pcall(self.host.listener, self.host, client.name)
    return answered and status and status.acknowledged > 0
  end)
end

-- `shares` has the part of its count that each fault has struck. None runs far ahead of the others.
local function repeat_fault(self, name, count, pause, shares)
  local fault, struck = faults[name], 0
  local function least() return math.min(unpack(tablex.values(shares))) end
  while (fault.pause and least() or shares[name]) < 1 do
    if not fault.pause then
      while shares[name] > least() + 1 / count + 0.02 do self:step() end
      self:await_progress(self.clients[math.random(#self.clients)])
    end
    self:wait(math.random() * 2 * (fault.pause or pause))
    if fault.strike(self) ~= false then
      struck, self.struck[name] = struck + 1, (self.struck[name] or 0) + 1
      shares[name] = struck / count
    end
  end
end

--- Runs faults side by side, until each has struck as many times as `counts` has by its name. `pause` is
--- the mean time between a fault's strikes, in seconds, beyond its wait for progress.
function Scenario:endure(counts, pause)
  local shares, threads = {}, {}
  for name, count in tablex.sort(counts) do
    shares[name], self.disk_fails = 0, self.disk_fails or faults[name].fails_disk
    threads[#threads + 1] = coroutine.create(function() repeat_fault(self, name, count, pause or 0.04, shares) end)
  end
  while threads[1] do
    for index = #threads, 1, -1 do
      self.in_fault = true
      local ok, problem = coroutine.resume(threads[index])
      self.in_fault = false
      if not ok then error(problem, 0) end
      if coroutine.status(threads[index]) == "dead" then table.remove(threads, index) end
    end
    self:step()
  end
end

--- Has every way work once more, and then gets an answer for everything that was ever sent.
function Scenario:settle()
  self:await_ready()
  for _, client in ipairs(self.clients) do
    if self.producing then self:await_progress(client) end
  end
  self.producing = false
  for _, client in ipairs(self.clients) do
    self:await(function() return client:settled() end)
  end
end

local function is_empty(host)
  local status = host:status()
  for _, destination in ipairs(status.destinations) do
    if destination.depth > 0 then return false end
  end
  return status.timers.waiting == 0 and host:value("SELECT count(*) FROM moonbean_outbox") == 0
    and host:depth("last") == 0
end

-- An adapter's message that was running at two deaths is dead-lettered as their cause, and so leaves the
-- order. An operator would retry it.
local function retry_suspects(self, client)
  local queue = "DLQ." .. client.way.entry.destinationLookup
  if self.host:depth(queue) == 0 then return end
  for _, letter in ipairs(self.host:json({ "dlq", "show", "--queue", queue }).messages) do
    assert(letter.properties.deadLetterReason:find("the host died twice"), letter.properties.deadLetterReason)
    table.insert(self.suspects, (json.decode(letter.body)))
    self.host:json({ "dlq", "retry", letter.letterId })
  end
end

--- Waits until no message is left in the host. Returns false if some are, and have stopped moving.
function Scenario:drain()
  local hops, moved_at, deadline = nil, system.now(), system.now() + PATIENCE_SECONDS
  while system.now() < math.min(deadline, moved_at + STANDSTILL_SECONDS) do
    for _, client in ipairs(self.clients) do
      if client.way.adapter then retry_suspects(self, client) end
    end
    local empty, before = is_empty(self.host), hops
    hops = self.host:value("SELECT count(*) FROM hops")
    if hops ~= before then moved_at = system.now() elseif empty then return true end
    self:wait(0.02)
  end
  return false
end

-- A message may yet be on its way through an adapter, so it is lost only once nothing has moved for a while.
local function judge(self)
  local moved_at, before, deadline = system.now(), nil, system.now() + PATIENCE_SECONDS
  while true do
    local drained = self:drain()
    local findings = oracle.judge(self)
    if not drained then return findings .. "left in the host: " .. json.encode(self.host:status().destinations) end
    if findings ~= before then moved_at, before = system.now(), findings end
    local waiting = self.has_adapters and system.now() < math.min(deadline, moved_at + STANDSTILL_SECONDS)
    if not (waiting and findings:find("^lost")) then return findings end
    self:wait(0.1)
  end
end

local function report(self, title)
  local sizes, confirmed, refused, doubted = {}, 0, 0, 0
  for name, count in tablex.sort(self.struck) do
    sizes[#sizes + 1] = scale.figure(count) .. " " .. faults[name].noun
  end
  for _, client in ipairs(self.clients) do
    confirmed = confirmed + client.confirmed
    for _, unit in ipairs(client.units) do
      local count = unit.last - unit.first + 1
      refused, doubted = refused + (unit.fate == "refused" and count or 0), doubted + (unit.doubted and count or 0)
    end
  end
  sizes[#sizes + 1] = ("%s messages confirmed, %s of them after a doubt, and %s refused or taken back")
    :format(scale.figure(confirmed), scale.figure(doubted), scale.figure(refused))
  scale.report("| %s | %s | none lost, repeated or out of order%s |", title, table.concat(sizes, ", "),
    self.suspects[1] and ("; %d dead-lettered as the cause of two deaths, and retried"):format(#self.suspects) or "")
end

--- Lets the host finish, and raises unless it kept every promise. A `title` heads its row of figures.
function Scenario:verify(title)
  self:settle()
  local findings = judge(self)
  if findings ~= "" then error(findings, 0) end
  if self.migrations > 0 then
    self.host:reload()
    self.host:eventually(function() return self.host:value("SELECT count(*) FROM migrated") == self.migrations end)
  end
  if title then report(self, title) end
end

return Scenario
