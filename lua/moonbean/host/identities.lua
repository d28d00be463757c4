-- The record of the listeners that a database has served. All that is stored for a listener goes by
-- its identity: once keys, pause, strict order, default subscription and inbound queue. That is its
-- first name, and the record lets it outlast later ones.
local crypto = require("moonbean.crypto")
local json = require("moonbean.json")
local naming = require("moonbean.native.naming")
local native = require("moonbean.native.identity")
local tables = require("moonbean.common.tables")
local unrecorded = require("moonbean.host.identities.unrecorded")

local identities = { KEY = "listeners" }

--- A listener as it last ran. One that was inferred from its state has only some of this.
---@class moonbean.IdentityRecord
---@field identity string
---@field name string? nil once a listener with another identity has taken it
---@field file string? without its directory and .lua
---@field digest string? of its script and its part of the configuration
---@field connection string?
---@field destination string?
---@field subscription string? the durable one that is named after its identity
---@field chosen string? the subscription that it named itself, unless it shared that
---@field holder string? where that is not its identity's

---@class moonbean.StoredState
---@field values table<string, string>
---@field once table<string, true> by identity
---@field queues table<string, { topic: string?, depth: number }>
---@field holds table<string, string[]> holders, by queue
---@field problem string? why none of this could be read

---@class moonbean.Identities
---@field records table<string, moonbean.IdentityRecord> by identity
---@field state moonbean.StoredState
---@field stored string? the records as the database has them
local Identities = {}
Identities.__index = Identities

---@param identity string
---@return string
function identities.pause_key(identity)
  return "paused/" .. identity
end

-- A file's name need not be UTF-8, and JSON must be.
local function recode(record, pattern, replace)
  local copy = {}
  for key, text in pairs(record) do
    copy[key] = text:gsub(pattern, replace)
  end
  return copy
end

local function escape(byte)
  return ("%%%02X"):format(byte:byte())
end

local function decode(text)
  local records = {}
  for _, stored in ipairs(assert(json.decode(text))) do
    local record = recode(stored, "%%(%x%x)", crypto.fromHex)
    records[record.identity] = record
  end
  return records
end

---@return moonbean.StoredState
local function read_state(source)
  local rows, problem = native.state(source)
  local state = { values = {}, once = {}, queues = {}, holds = {}, problem = problem }
  for _, row in ipairs(rows or {}) do
    if row.kind == "value" then
      state.values[row.name] = row.text
    elseif row.kind == "once" then
      state.once[row.name] = true
    elseif row.kind == "queue" then
      state.queues[row.name] = { topic = row.text, depth = tonumber(row.number) or 0 }
    else
      state.holds[row.name] = tables.joined(state.holds[row.name] or {}, { row.text })
    end
  end
  return state
end

--- Reads the records, and infers those that are missing.
---@param source string|moonbean.Broker the database's path, or its broker
---@param listeners moonbean.Listener[] those that are about to run
---@param text string? the records, if the caller has later ones than the database may
---@return moonbean.Identities
function identities.read(source, listeners, text)
  local state = read_state(source)
  local stored = state.values[identities.KEY]
  text = text or stored
  local sound, records = pcall(decode, text)
  if not sound then records = unrecorded.subscribers(state, listeners) end
  unrecorded.add_owners(records, state)
  return setmetatable({ records = records, state = state, stored = stored }, Identities)
end

--- What a record of the listener would say, less its identity.
---@param each moonbean.Listener
---@return table
function identities.describe(each)
  local settings, subscription = each.activation, each.deployment.subscription
  local subscribes = settings.connectionFactoryLookup or subscription
  return {
    name = each.name,
    file = each.script.name,
    digest = each.digest,
    connection = settings.connectionFactoryLookup,
    destination = settings.destinationLookup,
    subscription = not each.given.subscriptionName and each.deployment.durable and subscription or nil,
    chosen = subscribes and not settings.shareSubscriptions and each.given.subscriptionName or nil,
  }
end

--- The path of the record's script, if that is still there and has failed.
---@param record moonbean.IdentityRecord
---@param failed table<string, string> paths, by the names of listeners or of their files
---@return string?
function identities.awaits(record, failed)
  return failed[record.name] or failed[record.file]
end

--- What only `forget` deletes: the record's once keys and its pause, in words.
---@param record moonbean.IdentityRecord
---@return string[]
function Identities:keys_and_pause(record)
  local found = { self.state.once[record.identity] and "once keys" }
  found[#found + 1] = self.state.values[identities.pause_key(record.identity)] == "true" and "a pause" or nil
  return found
end

--- All that a successor would lose, in words; nil if there is nothing.
---@param record moonbean.IdentityRecord
---@return string?
function Identities:holdings(record)
  if self.state.problem then return "state that cannot be read (" .. self.state.problem .. ")" end
  local found = self:keys_and_pause(record)
  if record.subscription and self.state.queues[naming.PREFIX.subscription .. record.subscription] then
    found[#found + 1] = "a durable subscription"
  end
  found[#found + 1] = record.connection and "its place on the connection " .. record.connection
  local last = table.remove(found)
  return found[1] and table.concat(found, ", ") .. " and " .. last or last
end

--- The records that none of these listeners has.
---@param listeners moonbean.Listener[]
---@param failed table<string, string> see `awaits`
---@return moonbean.IdentityRecord[]
function Identities:absent(listeners, failed)
  local present, list = {}, {}
  for _, each in ipairs(listeners) do
    present[each.identity] = true
  end
  for identity, record in tables.sorted(self.records) do
    if not present[identity] and not identities.awaits(record, failed) then list[#list + 1] = record end
  end
  return list
end

--- A warning for each listener that is gone and has left once keys or a pause.
---@param listeners moonbean.Listener[]
---@param failed table<string, string>
---@return string[]
function Identities:warnings(listeners, failed)
  local warnings = { self.state.problem and "cannot read what is stored for listeners: " .. self.state.problem }
  for _, record in ipairs(self:absent(listeners, failed)) do
    local left = table.concat(self:keys_and_pause(record), " and ")
    warnings[#warnings + 1] = left ~= "" and ("the listener %s is gone and has left %s: identity = %q in a listener"
      .. " takes that over, and moonbean forget %s drops it"):format(record.name or record.identity, left,
        record.identity, record.identity) or nil
  end
  return warnings
end

--- Drops the records of listeners that have left nothing.
---@param listeners moonbean.Listener[] those that run, or ran so lately that `state` may lack some of theirs
---@param failed table<string, string>
function Identities:prune(listeners, failed)
  for _, record in ipairs(self:absent(listeners, failed)) do
    if not self:holdings(record) then self.records[record.identity] = nil end
  end
end

--- Records the listeners that run now.
---@param listeners moonbean.Listener[]
function Identities:record(listeners)
  local names = {}
  for _, each in ipairs(listeners) do
    names[each.name] = true
  end
  for _, record in pairs(self.records) do
    if names[record.name or ""] then record.name = nil end
  end
  for _, each in ipairs(listeners) do
    local own = { identity = each.identity, holder = each.adopted_holder }
    self.records[each.identity] = tables.merged(identities.describe(each), own)
  end
end

--- The records, for the value under KEY. The same records always make the same text.
---@return string
function Identities:encode()
  local list = json.array()
  for _, record in tables.sorted(self.records) do
    list[#list + 1] = recode(record, "[%%\128-\255]", escape)
  end
  return json.encode(list, { pretty = true })
end

return identities
