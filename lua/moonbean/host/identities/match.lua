-- Works out which of the recorded listeners each script is. What is plain is taken for granted, and
-- where a wrong guess would lose state or hand it to a stranger, the script is refused.
local identities = require("moonbean.host.identities")
local listener = require("moonbean.host.listener")
local native = require("moonbean.native.identity")
local rules = require("moonbean.common.rules")
local tables = require("moonbean.common.tables")
local unrecorded = require("moonbean.host.identities.unrecorded")

local match = {}

---@class moonbean.Matching
---@field known moonbean.Identities
---@field open table<string, moonbean.Listener> by name: those that have neither an identity nor a problem yet
---@field facts table<moonbean.Listener, table> as a record would have them
---@field free table<string, moonbean.IdentityRecord> by identity
---@field named table<string, moonbean.IdentityRecord> every record that has a name, by that
---@field taken table<string, string> the path of each identity's script
---@field problems table<moonbean.Listener, string>
---@field alone boolean there is only one listener
local Matching = {}
Matching.__index = Matching

local function filter(collection, wanted)
  local list = {}
  for _, item in pairs(collection) do
    if wanted(item) then list[#list + 1] = item end
  end
  return list
end

local function same_source(a, b)
  return a.connection == b.connection and a.destination == b.destination
end

local function same_script(a, b)
  return a.digest == b.digest and same_source(a, b)
end

function Matching:give(each, identity)
  local record = self.known.records[identity]
  listener.identify(each, identity, record and record.holder)
  each.formerly = record and record.name ~= each.name and record.name or nil
  self.taken[identity], self.free[identity], self.open[each.name] = each.script.path, nil, nil
end

function Matching:refuse(each, problem)
  self.problems[each], self.open[each.name] = problem, nil
end

--- Pairs off the listeners and the free records that suit each other and no other.
---@param suits fun(self: moonbean.Matching, facts: table, record: moonbean.IdentityRecord): any
function Matching:pair(suits)
  local choices, suitors = {}, {}
  for _, each in pairs(self.open) do
    choices[each] = {}
    for identity, record in pairs(self.free) do
      if suits(self, self.facts[each], record) then
        table.insert(choices[each], identity)
        suitors[identity] = (suitors[identity] or 0) + 1
      end
    end
  end
  for each, choice in pairs(choices) do
    if #choice == 1 and suitors[choice[1]] == 1 then self:give(each, choice[1]) end
  end
end

-- The facts of the open listener that has this name.
function Matching:open_named(name)
  return self.facts[self.open[name]]
end

function Matching:free_named(name)
  return self.named[name] and self.free[self.named[name].identity]
end

-- The free records that were made from this very script, under another name.
function Matching:twins(facts)
  return filter(self.free, function(record) return record.name ~= facts.name and same_script(facts, record) end)
end

local function unchanged(_, facts, record)
  return facts.name == record.name and facts.digest == record.digest
end

local function moved(self, facts, record)
  if not same_script(facts, record) then return false end
  -- The original has been edited, and this is a copy of what it was.
  local namesake = self:open_named(record.name)
  if namesake and same_source(namesake, record) and not self:twins(namesake)[1] then return false end
  -- It was moved over another listener, which has not moved on.
  local own = self:free_named(facts.name)
  return not (own and self.known:holdings(own))
    or filter(self.open, function(other) return same_script(self.facts[other], own) end)[1]
end

local function edited(self, facts, record)
  return facts.name == record.name and (not record.destination or same_source(facts, record))
    and not filter(self:twins(facts), function(twin) return self.known:holdings(twin) end)[1]
end

local function respelled(self, facts, record)
  local alike = record.name and record.name:lower() == facts.name:lower()
    or same_source(facts, record) and (facts.file == record.file or facts.chosen and facts.chosen == record.chosen)
  return alike and not self:open_named(record.name) and not self:free_named(facts.name)
end

local function redirected(_, facts, record)
  return facts.name == record.name
end

--- The listener's name, or something like it that no listener has had.
function Matching:unused(each)
  local identity, number = each.name, 1
  while self.known.records[identity] or self.taken[identity] or number > 1 and self:open_named(identity) do
    number = number + 1
    identity = ("%s-%d"):format(each.name, number)
  end
  return identity
end

function Matching:refuse_as_heir(each, records)
  local who, keep, drop = {}, {}, {}
  for index, record in ipairs(records) do
    who[index] = ("%s, which has left %s"):format(record.name or record.identity, self.known:holdings(record))
    keep[index], drop[index] = ("identity = %q"):format(record.identity), "moonbean forget " .. record.identity
  end
  self:refuse(each, ("%s: this may be the listener %s. If it is, add %s to the table that the script returns, and all"
    .. " that carries over. If it is not, add identity = %q to start afresh, or drop that state with: %s"):format(
      each.script.path, table.concat(who, "; or "), table.concat(keep, " or "), self:unused(each),
      table.concat(drop, "; ")))
end

-- The records with state that an open listener may be heir to, besides the one of its own name.
function Matching:rivals(each)
  local facts = self.facts[each]
  return filter(self.free, function(record)
    if record.name == each.name or not self.known:holdings(record) then return false end
    if record.destination then return same_source(facts, record) end
    return not self:free_named(each.name) and unrecorded.may_be(each, record, self.known.state, self.alone)
  end)
end

function Matching:refuse_doubtful()
  local rivals, contested = {}, {}
  for _, each in pairs(self.open) do
    rivals[each] = self:rivals(each)
    for _, record in ipairs(rivals[each]) do
      contested[record] = true
    end
  end
  for each, records in pairs(rivals) do
    table.sort(records, function(a, b) return a.identity < b.identity end)
    local own = self:free_named(each.name)
    if own and (records[1] or contested[own]) and self.known:holdings(own) then table.insert(records, own) end
    if records[1] then self:refuse_as_heir(each, records) end
  end
end

-- Beside its original, a copy would repeat the effects that once keys or a pause hold back.
function Matching:refuse_copy(each)
  for identity, path in pairs(self.taken) do
    local record = self.known.records[identity]
    local held = record and same_script(self.facts[each], record) and self.known:keys_and_pause(record) or {}
    if held[1] then
      return self:refuse(each, ("%s: this is a copy of %s, which has %s that the copy would not heed. To rename that"
        .. " listener, delete its file; to run both, add identity = %q to the table that the copy returns"):format(
          each.script.path, path, table.concat(held, " and "), self:unused(each)))
    end
  end
end

-- A strict listener with no past takes over the wait for a retry that a departed one began.
function Matching:adopt_holds(fresh, everyone)
  local held = {}
  for _, each in ipairs(everyone) do
    held[each.deployment.holder or native.holder(each.name)] = true
  end
  for _, each in ipairs(fresh) do
    local holders = self.known.state.holds[each.queue] or {}
    local own = filter(holders, function(holder) return holder == each.deployment.holder end)[1]
    local left = filter(holders, function(holder) return not held[holder] end)[1]
    if left and not own and each.activation.maxSession == 1 then
      held[left] = true
      listener.identify(each, each.identity, left)
    end
  end
end

---@class moonbean.Cast
---@field staying moonbean.Listener[] those that go on as they are
---@field failed table<string, string> the paths of scripts that did not load, by name; their records are kept for them
---@field leaving table<string, any> by identity: those that run now, and so may yet store something

--- Gives each listener its identity, and returns the problems of those that cannot have one.
---@param known moonbean.Identities
---@param listeners moonbean.Listener[] with different names
---@param cast moonbean.Cast
---@return table<moonbean.Listener, string>
function match.assign(known, listeners, cast)
  local self = setmetatable({
    known = known, open = {}, facts = {}, named = {}, free = tables.merged(known.records), taken = {},
    problems = {}, alone = #listeners + #cast.staying == 1,
  }, Matching)
  for _, each in ipairs(cast.staying) do
    self.taken[each.identity], self.free[each.identity] = each.script.path, nil
  end
  for _, each in ipairs(listeners) do
    local identity = each.declared_identity
    self.facts[each], self.open[each.name] = identities.describe(each), each
    if identity and self.taken[identity] then
      local problem = ("identity: %s is taken by %s"):format(identity, self.taken[identity])
      self:refuse(each, rules.locate(each.script, problem))
    elseif identity then
      self:give(each, identity)
    end
  end
  for identity, record in pairs(self.free) do
    local path = not self:open_named(record.name) and identities.awaits(record, cast.failed)
    if record.name then self.named[record.name] = record end
    if path then self.taken[identity], self.free[identity] = path, nil end
  end
  for _, suits in ipairs({ unchanged, moved, edited, respelled }) do
    self:pair(suits)
  end
  self:refuse_doubtful()
  self:pair(redirected)
  self:pair(function(_, facts, record) return cast.leaving[record.identity] and same_source(facts, record) end)
  for _, each in tables.sorted(self.open) do
    self:refuse_copy(each)
    if not self.problems[each] then self:give(each, self:unused(each)) end
  end
  local fresh = filter(listeners, function(each)
    return not self.problems[each] and not (known.records[each.identity] or {}).digest
  end)
  self:adopt_holds(fresh, tables.joined(listeners, cast.staying))
  return self.problems
end

return match
