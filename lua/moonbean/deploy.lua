-- Keeps the pool in step with the listeners directory.
local adapters = require("moonbean.adapters")
local broker = require("moonbean.native.broker")
local links = require("moonbean.native.adapters")
local listener = require("moonbean.listener")
local pool = require("moonbean.native.pool")
local spelling = require("moonbean.spelling")
local tables = require("moonbean.tables")

local deploy = {}

---@class moonbean.Deployer
---@field broker moonbean.Broker
---@field pool moonbean.Pool
---@field running table<string, moonbean.Listener> by name
---@field inputs table<string, table> by name: all that the running version was made from
---@field held string[] deployed, and waiting for `release`
local Deployer = {}
Deployer.__index = Deployer

---@param broker_handle moonbean.Broker
---@param pool_handle moonbean.Pool
---@return moonbean.Deployer
function deploy.new(broker_handle, pool_handle)
  return setmetatable({ broker = broker_handle, pool = pool_handle, running = {}, inputs = {}, held = {} }, Deployer)
end

local function pause_key(name)
  return "paused/" .. name
end

---@param each moonbean.Listener
---@return boolean
function Deployer:is_paused(each)
  local stored = broker.recall(self.broker, pause_key(each.name))
  if stored then return stored == "true" end
  return not each.activation.deliveryActive
end

--- Pauses or resumes a listener, in a way that lasts through reloads and restarts.
---@param name string
---@param paused boolean
---@return true?, string?, moonbean.FaultCode?
function Deployer:set_paused(name, paused)
  local each = self.running[name]
  if not each then
    return nil, ("no listener named %s is deployed%s"):format(name, spelling.hint(name, tables.keys(self.running))),
      "not_found"
  end
  -- Resuming an active listener leaves no record, so that a later deliveryActive = false counts.
  local record = (paused or not each.activation.deliveryActive) and tostring(paused)
  -- It takes effect first, as a slow or full disk may be the very reason for it.
  local switch = paused and pool.pause or pool.resume
  switch(self.pool, name)
  links.pause(name, paused)
  local ok, problem, code = broker.commit(self.broker, {}, { [pause_key(name)] = record })
  return ok, problem and "done, but a reload or a restart may undo it: " .. problem, code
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

local function inputs_of(name, script, libs, config)
  return { script, libs, config.listeners[name] or false, adapters.senders(config.connections) }
end

-- A connection's settings concern only its link, for as long as the listener can use them.
local function is_current(self, old, script, libs, config)
  local inbound = listener.inbound(old)
  return tables.equal(self.inputs[old.name], inputs_of(old.name, script, libs, config))
    and (not inbound or adapters.check(config.connections, inbound))
end

local function result_of(each, result)
  local warnings = result ~= "removed" and each.warnings[1] and each.warnings or nil
  return { name = each.name, file = each.script.path, result = result, warnings = warnings }
end

---@class moonbean.DeployPlan
---@field results moonbean.DeployResult[]
---@field changed moonbean.Listener[] to deploy
---@field before table<string, moonbean.Listener> by path: what ran when the plan was made
---@field staying table<string, boolean> names that are not to be removed

local function fail(plan, script, name, problem, kept)
  table.insert(plan.results, { name = name, file = script.path, result = "failed", error = problem, kept = kept })
end

-- Loads what has changed. A file that ran before comes first, so that a copy cannot take its name.
---@return moonbean.DeployPlan
local function make_plan(self, found, config)
  local plan, accepted = { results = {}, changed = {}, before = {}, staying = {} }, {}
  for _, each in pairs(self.running) do
    plan.before[each.script.path] = each
  end
  local function accept(each)
    accepted[#accepted + 1], plan.staying[each.name] = each, true
  end
  local edited, added = {}, {}
  for _, script in ipairs(found.scripts) do
    local old = plan.before[script.path]
    if old and is_current(self, old, script, found.libs, config) then
      accept(old)
      table.insert(plan.results, result_of(old, "unchanged"))
    else
      table.insert(old and edited or added, script)
    end
  end
  for _, script in ipairs(tables.joined(edited, added)) do
    local old = plan.before[script.path]
    local new, problem = listener.load(script, found.libs, config)
    problem = problem or new and listener.clash(new, accepted)
    if new and not problem then
      accept(new)
      table.insert(plan.changed, new)
    else
      if new then pool.discard(new.loaded) end
      -- A file that was renamed and broken in one step is still that listener.
      old = old or not plan.staying[script.name] and self.running[script.name] or nil
      if old then accept(old) end
      fail(plan, script, old and old.name or script.name, problem, old ~= nil)
    end
  end
  listener.sort(plan.changed)
  return plan
end

local function start(self, each, hold)
  local paused, loaded = self:is_paused(each), assert(each.loaded)
  each.loaded = nil
  local ok, problem = pool.deploy(self.pool, loaded, tables.merged(each.deployment, { paused = paused or hold }))
  if not ok then return nil, listener.blame(each, assert(problem)) end
  self.running[each.name] = each
  if hold and not paused then table.insert(self.held, each.name) end
  return true
end

-- Brings back a listener that was removed to make way for its own file under another name.
local function restore(self, old)
  local script = old.script
  old.loaded = pool.load({ path = script.path, source = script.source, libs = old.libs })
  return old.loaded and start(self, old, true)
end

--- Adds, replaces and removes listeners. If any is added, those that were deployed take no message
--- until `release`: one may publish to a topic, or use a table, that the next has yet to set up.
---@param found moonbean.Sources
---@param config moonbean.Config
---@return moonbean.DeployResult[] in the order of their names
function Deployer:stage(found, config)
  local plan, removed, hold = make_plan(self, found, config), {}, false
  for name, old in tables.sorted(self.running) do
    if not plan.staying[name] then
      pool.undeploy(self.pool, name)
      removed[name], self.running[name] = old, nil
    end
  end
  for _, new in ipairs(plan.changed) do
    hold = hold or not self.running[new.name]
  end
  for _, new in ipairs(plan.changed) do
    local existed, old = self.running[new.name] ~= nil, plan.before[new.script.path]
    local ok, problem = start(self, new, hold)
    if ok then
      self.inputs[new.name] = inputs_of(new.name, new.script, found.libs, config)
      table.insert(plan.results, result_of(new, existed and "replaced" or "added"))
    elseif old and removed[old.name] and restore(self, old) then
      removed[old.name] = nil
      fail(plan, new.script, old.name, problem, true)
    else
      fail(plan, new.script, new.name, problem, existed)
    end
  end
  for name, old in pairs(removed) do
    self.inputs[name] = nil
    table.insert(plan.results, result_of(old, "removed"))
  end
  table.sort(plan.results, function(a, b) return a.name .. "\0" .. a.file < b.name .. "\0" .. b.file end)
  return plan.results
end

function Deployer:release()
  for _, name in ipairs(self.held) do
    pool.resume(self.pool, name)
  end
  self.held = {}
end

--- The listeners on outside connections, as moonbean.adapters takes them.
---@return table[]
function Deployer:inbound()
  local list = {}
  for _, each in ipairs(self:listeners()) do
    if each.activation.connectionFactoryLookup then list[#list + 1] = listener.inbound(each, self:is_paused(each)) end
  end
  return list
end

return deploy
