-- Keeps the pool in step with the listeners directory.
local adapters = require("moonbean.host.adapters")
local broker = require("moonbean.native.broker")
local identities = require("moonbean.host.identities")
local links = require("moonbean.native.adapters")
local listener = require("moonbean.host.listener")
local naming = require("moonbean.native.naming")
local native_identity = require("moonbean.native.identity")
local native_postgres = require("moonbean.native.postgres")
local planner = require("moonbean.host.deploy.plan")
local pool = require("moonbean.native.pool")
local postgres = require("moonbean.host.postgres")
local process = require("moonbean.native.process")
local spelling = require("moonbean.common.spelling")
local tables = require("moonbean.common.tables")
local waiting = require("moonbean.host.deploy.waiting")

local deploy = {}

-- How long a reload waits for data sources, so as to report on their migrations. A start does not.
local RELOAD_PATIENCE_MS = 3000
-- How long readiness waits for a first answer from a data source.
local START_PATIENCE_MS = 5000

---@class moonbean.Deployer
---@field broker moonbean.Broker
---@field pool moonbean.Pool
---@field running table<string, moonbean.Listener> by name
---@field inputs table<string, table> by name: all that the running version was made from
---@field held string[] deployed, and waiting for `release`
---@field records string? of moonbean.host.identities, as of the last deployment
---@field unsaved table<string, string|false> values that are in force, and that the database has yet to take
---@field waiting moonbean.Waiting
---@field silent_from_ms number when a data source that has never answered counts as silent
---@field started moonbean.Listener[] on data sources, and held until the others there have had their turn
---@field fallbacks table<moonbean.Listener, table> for one that waits: the version that it replaced, and its inputs
local Deployer = {}
Deployer.__index = Deployer

---@param broker_handle moonbean.Broker
---@param pool_handle moonbean.Pool
---@return moonbean.Deployer
function deploy.new(broker_handle, pool_handle)
  local self = { broker = broker_handle, pool = pool_handle, running = {}, inputs = {}, held = {}, unsaved = {} }
  self.waiting, self.started, self.fallbacks = waiting.new(), {}, setmetatable({}, { __mode = "k" })
  return setmetatable(self, Deployer)
end

--- Stores the pauses and identities that are not stored yet. After a failure, call it again later.
---@return true?, string?, moonbean.FaultCode?
function Deployer:save()
  if not next(self.unsaved) then return true end
  local ok, problem, code = broker.commit(self.broker, {}, self.unsaved)
  if ok then self.unsaved = {} end
  return ok, problem, code
end

-- Whether the listener is to start paused, or nil and why that is not known.
local function read_pause(self, each)
  local key, read = identities.pause_key(each.identity), true
  local stored = self.unsaved[key]
  if stored == nil then read, stored = pcall(broker.read, self.broker, key) end
  if not read then return nil, "cannot read whether it is paused: " .. tostring(stored) end
  if stored then return stored == "true" end
  return not each.activation.deliveryActive
end

local function not_deployed(self, name)
  return nil, ("no listener named %s is deployed%s"):format(name, spelling.hint(name, tables.keys(self.running))),
    "not_found"
end

--- Pauses or resumes a listener, in a way that lasts through reloads and restarts.
---@param name string
---@param paused boolean
---@return true?, string?, moonbean.FaultCode?
function Deployer:set_paused(name, paused)
  local each = self.running[name]
  if not each then return not_deployed(self, name) end
  -- Resuming an active listener leaves no record, so that a later deliveryActive = false counts.
  local record = (paused or not each.activation.deliveryActive) and tostring(paused)
  -- It takes effect first, as a slow or full disk may be the very reason for it.
  local switch = (paused or each.waiting) and pool.pause or pool.resume
  each.paused = paused
  assert(switch(self.pool, name))
  links.pause(each.identity, paused or each.waiting ~= nil)
  self.unsaved[identities.pause_key(each.identity)] = record
  local ok, problem, code = self:save()
  return ok, problem and "done, but until the database works again a restart would undo it: " .. problem, code
end

--- The running listeners, in the order of their names.
---@return moonbean.Listener[]
function Deployer:listeners()
  local list = {}
  for _, each in tables.sorted(self.running) do
    list[#list + 1] = each
  end
  return list
end

--- Drops the once keys, the pause and the record of a listener that is gone. Messages stay.
---@param name string its identity, or its last name
---@param failed table<string, string> see identities.awaits
---@return { listener: string, onceKeys: number, subscription: string? }?, string?, moonbean.FaultCode?
function Deployer:forget(name, failed)
  local known, record, names = identities.read(self.broker, {}, self.records), nil, {}
  for _, each in ipairs(known:absent(self:listeners(), failed)) do
    if each.identity == name or each.name == name and not known.records[name] then record = each end
    names[#names + 1] = each.identity
  end
  if not record and (self.running[name] or failed[name] or known.records[name]) then
    return nil, ("the listener %s is not gone: remove its file and reload first"):format(name), "conflict"
  elseif not record then
    return nil, ("nothing is kept for a listener named %s%s"):format(name, spelling.hint(name, names)), "not_found"
  end
  local count = 0
  repeat
    local dropped, problem, code = native_identity.drop_once_keys(self.broker, record.identity)
    if not dropped then return nil, problem, code end
    count = count + dropped
  until dropped == 0
  known.records[record.identity] = nil
  self.records = known:encode()
  self.unsaved[identities.KEY], self.unsaved[identities.pause_key(record.identity)] = self.records, false
  local ok, problem, code = self:save()
  local subscription = record.subscription and known.state.queues[naming.PREFIX.subscription .. record.subscription]
  if not ok then return nil, problem, code end
  return { listener = name, onceKeys = count, subscription = subscription and record.subscription }
end

local function inputs_of(each, script, libs, config)
  return { script, libs, config.listeners[each.name] or false, adapters.senders(config.connections),
    data_source = config.connections[each.deployment.dataSource or false] }
end

-- But for a data source's, a connection's settings concern only its link,
-- for as long as the listener can use them.
local function is_current(self, old, script, libs, config)
  local inbound = listener.inbound(old)
  return tables.equal(self.inputs[old.name], inputs_of(old, script, libs, config))
    and (not inbound or adapters.check(config.connections, inbound))
end

local function result_of(each, result)
  local warnings = result ~= "removed" and each.warnings[1] and each.warnings or nil
  local formerly = (result == "added" or result == "replaced") and each.formerly or nil
  return { name = each.name, file = each.script.path, result = result, warnings = warnings, formerly = formerly }
end

local function running_as(self, identity)
  for _, each in pairs(self.running) do
    if each.identity == identity then return each end
  end
  return nil
end

---@return true?, string?, moonbean.FaultCode?
local function start(self, each, hold)
  local loaded, waits, ok, code = assert(each.loaded), each.waiting ~= nil, nil, nil
  local paused, problem = read_pause(self, each)
  each.loaded, each.paused = nil, paused
  if problem then
    pool.discard(loaded)
  else
    local deployment = tables.merged(each.deployment, { paused = paused or hold or waits, waiting = waits })
    ok, problem, code = pool.deploy(self.pool, loaded, deployment)
  end
  if not ok then return nil, listener.blame(each, assert(problem)), code end
  local replaced = running_as(self, each.identity)
  if replaced then self.running[replaced.name] = nil end
  self.running[each.name] = each
  if hold and not paused then table.insert(self.held, each.name) end
  return true
end

-- From the source that it was deployed with, whatever its file says now.
local function start_again(self, old, hold)
  local loaded, problem = pool.load({ path = old.script.path, source = old.script.source, libs = old.libs })
  if not loaded then return nil, problem end
  old.loaded = loaded
  return start(self, old, hold)
end

--- Gives a listener fresh instances, once its running calls have ended. After a failure the old ones go on.
---@param name string
---@return true?, string?, moonbean.FaultCode?
function Deployer:restart(name)
  if not self.running[name] then return not_deployed(self, name) end
  return start_again(self, self.running[name], false)
end

-- Brings back a listener that was removed to make way for a version that then failed.
local function restore(self, old)
  return not listener.clash(old, self:listeners()) and start_again(self, old, true)
end

-- Removes the listeners that the pool cannot simply replace: those with no successor, and those whose
-- name goes to another identity or whose identity goes to a name in use. Returns them by identity.
local function remove_departed(self, plan)
  local identity_of, name_of, removed = {}, {}, {}
  for _, each in ipairs(tables.joined(plan.staying, plan.changed)) do
    identity_of[each.name], name_of[each.identity] = each.identity, each.name
  end
  for name, old in tables.sorted(plan.running) do
    local next_name = name_of[old.identity]
    if next_name ~= name and (not next_name or identity_of[name] or plan.running[next_name]) then
      assert(pool.undeploy(self.pool, name))
      removed[old.identity], self.running[name] = old, nil
      if old.waiting then self.waiting:reset(old.deployment.dataSource) end
    end
  end
  return removed
end

local function any_waits(self, name)
  for _, each in pairs(self.running) do
    if each.waiting and each.deployment.dataSource == name then return true end
  end
  return false
end

-- A listener with a data source only holds its place at first, so that its subscription keeps what
-- is published, and the old version meets no new table. It starts once the server is ready for it.
local function start_new(self, new, inputs, hold)
  local name, old = new.deployment.dataSource, running_as(self, new.identity)
  local old_inputs = old and self.inputs[old.name]
  if old and old.deployment.dataSource then self.waiting:reset(old.deployment.dataSource) end
  if not name then return start(self, new, hold) end
  self.waiting:reset(name)
  if old and old_inputs and not any_waits(self, name) and tables.equal(old_inputs.data_source, inputs.data_source)
    and tables.equal(old.deployment.migrations, new.deployment.migrations) then
    local ok, problem, code = start(self, new, hold)
    if code ~= "unavailable" then return ok, problem end
  end
  new.waiting = waiting.PREPARING
  self.fallbacks[new] = old and (old.waiting and self.fallbacks[old] or not old.waiting and { old, old_inputs }) or nil
  return (new.loaded and start or start_again)(self, new, hold)
end

-- Returns the results, and the listeners that failed with their problems.
local function start_changed(self, plan, libs, config)
  local results, failures, hold = {}, {}, false
  for _, new in ipairs(plan.changed) do
    hold = hold or not self.running[new.name]
  end
  for _, new in ipairs(plan.changed) do
    local inputs = inputs_of(new, new.script, libs, config)
    local ok, problem = start_new(self, new, inputs, hold)
    if ok then
      self.inputs[new.name] = inputs
      table.insert(results, result_of(new, plan.running[new.name] and "replaced" or "added"))
    else
      table.insert(failures, { listener = new, problem = problem })
    end
  end
  return results, failures
end

-- Puts back the version that a listener replaced before it failed, and returns that if it can run.
local function fall_back(self, each)
  local old, inputs = unpack(self.fallbacks[each] or {})
  if old and (old.name == each.name or not self.running[old.name]) then
    old.waiting = old.deployment.dataSource and waiting.PREPARING
    if start_again(self, old, true) then
      self.inputs[old.name] = inputs
      return old
    end
  end
  assert(pool.undeploy(self.pool, each.name))
  self.running[each.name], self.inputs[each.name] = nil, nil
  return nil
end

--- Starts the listeners whose data sources have become ready for them. Follow any result with `release`.
---@param patience_ms number how long to wait for them
---@return moonbean.DeployResult[] each "started" or "failed"
---@return boolean busy whether more may follow soon
function Deployer:advance(patience_ms)
  local results = {}
  local busy = self.waiting:advance(self:listeners(), patience_ms, function(each, problem)
    local reason, code = each.waiting, nil
    each.waiting = nil
    if self.running[each.name] ~= each then return end
    if problem then
      problem = listener.blame(each, problem)
    else
      problem, code = select(2, start_again(self, each, true))
    end
    if code == "unavailable" then
      each.waiting = reason
      return self.waiting:defer(each, assert(problem))
    end
    local kept = problem and fall_back(self, each)
    self.fallbacks[each] = nil
    if not problem then return table.insert(self.started, each) end
    table.insert(results, { name = (kept or each).name, file = each.script.path, result = "failed", error = problem,
      kept = kept ~= nil })
  end)
  local started = self.started
  self.started = {}
  for _, each in ipairs(started) do
    if self.waiting:is_busy(each.deployment.dataSource) then
      table.insert(self.started, each)
    elseif self.running[each.name] == each then
      table.insert(results, { name = each.name, file = each.script.path, result = "started" })
    end
  end
  return results, busy
end

-- Corrects the results of those that fail meanwhile, or must go on waiting.
local function await_data_sources(self, plan, results)
  local until_ms, outcomes = process.monotonic_ms() + RELOAD_PATIENCE_MS, {}
  repeat
    local news = self:advance(until_ms - process.monotonic_ms())
    for _, result in ipairs(news) do
      if result.error then outcomes[result.file], plan.failed[result.name] = result, result.file end
    end
  until not news[1]
  for index, result in ipairs(results) do
    local each = self.running[result.name]
    results[index] = outcomes[result.file] or result
    results[index].waiting = each and each.waiting
  end
end

local function record_identities(self, plan)
  local known, listeners = plan.known, self:listeners()
  known:record(listeners)
  local lately = tables.joined(listeners)
  for _, old in pairs(plan.running) do
    lately[#lately + 1] = old
  end
  known:prune(lately, plan.failed)
  self.records = known:encode()
  self.unsaved[identities.KEY] = self.records ~= known.stored and self.records or nil
  return known:warnings(listeners, plan.failed)
end

--- Adds, replaces and removes listeners. If any is added, those that were deployed take no message
--- until `release`: one may publish to a topic, or use a table, that the next has yet to set up.
--- Call `save` before that.
---@param found moonbean.Sources
---@param config moonbean.Config
---@return moonbean.DeployResult[] in the order of their names
---@return string[] warnings about listeners that are gone
function Deployer:stage(found, config)
  local plan = planner.make(found, config, {
    database = self.broker,
    records = self.records,
    running = self.running,
    is_current = function(old, script) return is_current(self, old, script, found.libs, config) end,
  })
  local removed = remove_departed(self, plan)
  local results, failures = start_changed(self, plan, found.libs, config)
  -- Only now has every listener whose server changes stopped using it.
  postgres.apply(config.connections)
  for _, failure in ipairs(failures) do
    local new = failure.listener
    local old = removed[new.identity] or plan.before[new.script.path]
    local kept = running_as(self, new.identity) or old and removed[old.identity] and restore(self, old) and old
    local name = (kept or new).name
    plan.failed[name] = new.script.path
    table.insert(results, { name = name, file = new.script.path, result = "failed", error = failure.problem,
      kept = kept and true or false })
  end
  for _, each in ipairs(plan.unchanged) do
    table.insert(results, result_of(each, "unchanged"))
  end
  if self.records then
    await_data_sources(self, plan, results)
  else
    self.silent_from_ms = process.monotonic_ms() + START_PATIENCE_MS
  end
  for _, old in pairs(plan.running) do
    if not self.running[old.name] then
      self.inputs[old.name] = nil
      table.insert(results, result_of(old, "removed"))
    end
  end
  results = tables.joined(results, plan.failures)
  table.sort(results, function(a, b) return a.name .. "\0" .. a.file < b.name .. "\0" .. b.file end)
  return results, record_identities(self, plan)
end

function Deployer:release()
  local held, early = self.held, {}
  for _, each in ipairs(self.started) do
    early[each] = true
  end
  self.held = {}
  for _, name in ipairs(held) do
    local each = self.running[name]
    if early[each] then
      table.insert(self.held, name)
    elseif each and not each.waiting and not each.paused then
      assert(pool.resume(self.pool, name))
    end
  end
end

--- Why listeners cannot use their data sources, by their names.
---@return table<string, moonbean.Wait>
function Deployer:waits()
  local waits = {}
  for name, each in pairs(self.running) do
    local server = each.deployment.dataSource and native_postgres.status(each.deployment.dataSource)
    local cause = server and (server.error or each.waiting)
    if server and cause then
      local brief = cause == waiting.PREPARING and (server.reached or process.monotonic_ms() < self.silent_from_ms)
      waits[name] = { cause = cause, paused = each.paused, brief = brief }
    end
  end
  return waits
end

--- For shutdown: no migration goes on, and no silent server is waited for.
function Deployer:abandon_waits()
  self.waiting:close()
  native_postgres.stop_waiting()
end

--- The listeners on outside connections, as moonbean.host.adapters takes them.
---@return table[]
function Deployer:inbound()
  local list = {}
  for _, each in ipairs(self:listeners()) do
    list[#list + 1] = listener.inbound(each, each.paused or each.waiting ~= nil)
  end
  return list
end

return deploy
