-- Decides what a deployment will do, and changes nothing. `moonbean check` asks it too.
local identities = require("moonbean.host.identities")
local listener = require("moonbean.host.listener")
local match = require("moonbean.host.identities.match")
local pool = require("moonbean.native.pool")
local tables = require("moonbean.common.tables")

local plan = {}

---@class moonbean.Situation
---@field database string|moonbean.Broker its path, or its broker
---@field records string? see identities.read
---@field running table<string, moonbean.Listener> by name
---@field is_current (fun(old: moonbean.Listener, script: moonbean.ListenerSource): any)? needed if any runs

---@class moonbean.DeployPlan
---@field changed moonbean.Listener[] to deploy, in order
---@field staying moonbean.Listener[] unchanged, or kept because their new versions failed
---@field unchanged moonbean.Listener[]
---@field failures moonbean.DeployResult[]
---@field failed table<string, string> the paths of those that failed, by name
---@field before table<string, moonbean.Listener> by path: what ran when the plan was made
---@field running table<string, moonbean.Listener> the same, by name
---@field known moonbean.Identities
local Plan = {}
Plan.__index = Plan

--- Why the listener cannot run beside those that stay and those that were accepted before it.
---@param check fun(each: moonbean.Listener, others: moonbean.Listener[]): string?
function Plan:clash(check, each, accepted)
  return check(each, self.staying) or check(each, accepted)
end

function Plan:fail(script, new, problem)
  if new then pool.discard(new.loaded) end
  local old = self.before[script.path]
  -- A file that was renamed and broken in one step is still that listener.
  local namesake = not old and self.running[script.name]
  if namesake and not self:clash(listener.name_clash, namesake, self.changed) then old = namesake end
  if old then table.insert(self.staying, old) end
  local name = old and old.name or script.name
  self.failed[name] = script.path
  local result = { name = name, file = script.path, result = "failed", error = problem, kept = old ~= nil }
  table.insert(self.failures, result)
end

-- Loads what has changed. A file that ran before comes first, so that a copy cannot take its name.
function Plan:load(found, config, is_current)
  local edited, added = {}, {}
  for _, script in ipairs(found.scripts) do
    local old = self.before[script.path]
    if old and is_current(old, script) then
      table.insert(self.staying, old)
      table.insert(self.unchanged, old)
    else
      table.insert(old and edited or added, script)
    end
  end
  for _, script in ipairs(tables.joined(edited, added)) do
    local new, problem = listener.load(script, found.libs, config)
    problem = problem or self:clash(listener.name_clash, new, self.changed)
    if problem then self:fail(script, new, problem) else table.insert(self.changed, new) end
  end
end

-- Returns whether all were admitted. If not, an old version may now stay, which concerns the rest.
function Plan:admit()
  local leaving, candidates = {}, self.changed
  for _, old in pairs(self.running) do
    leaving[old.identity] = true
  end
  local cast = { staying = self.staying, failed = self.failed, leaving = leaving }
  local problems = match.assign(self.known, candidates, cast)
  self.changed = {}
  for _, each in ipairs(candidates) do
    local problem = problems[each] or self:clash(listener.clash, each, self.changed)
    if problem then self:fail(each.script, each, problem) else table.insert(self.changed, each) end
  end
  return #self.changed == #candidates
end

--- The caller deploys or discards the scripts of `changed`.
---@param found moonbean.Sources
---@param config moonbean.Config
---@param situation moonbean.Situation
---@return moonbean.DeployPlan
function plan.make(found, config, situation)
  local self = setmetatable({
    changed = {}, staying = {}, unchanged = {}, failures = {}, failed = {}, before = {},
    running = tables.merged(situation.running),
  }, Plan)
  for _, each in pairs(self.running) do
    self.before[each.script.path] = each
  end
  self:load(found, config, situation.is_current)
  self.known = identities.read(situation.database, self.changed, situation.records)
  repeat
    local settled = self:admit()
  until settled
  listener.sort(self.changed)
  return self
end

return plan
