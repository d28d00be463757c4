-- State that no record accounts for, as in a database of format 1: it names a listener, but seldom
-- says what that listener read.
local crypto = require("moonbean.crypto")
local naming = require("moonbean.native.naming")
local tables = require("moonbean.common.tables")

local unrecorded = {}

-- The name of the listener that a subscription may be named after.
local function owner_of(subscription, listeners)
  local name = not subscription:find(".", 1, true) and subscription or nil
  for _, each in ipairs(listeners) do
    local prefix = each.given.clientId and each.given.clientId .. "." or ""
    if subscription == prefix .. (each.given.subscriptionName or each.name) then
      return not each.given.subscriptionName and each.name or nil
    end
    if prefix ~= "" and subscription:sub(1, #prefix) == prefix then name = subscription:sub(#prefix + 1) end
  end
  return name
end

--- Records for the subscriptions, here and on outside brokers, of a database that has no records.
---@param state moonbean.StoredState
---@param listeners moonbean.Listener[]
---@return table<string, moonbean.IdentityRecord>
function unrecorded.subscribers(state, listeners)
  local records = {}
  local function add(subscription, fields)
    local name = subscription and owner_of(subscription, listeners)
    if name then records[name] = tables.merged({ identity = name, name = name }, fields) end
  end
  for key in tables.sorted(state.values) do
    local connection, subscription = key:match("^marks/([^/]+)/(.+)$")
    -- NATS's names are escaped.
    add(subscription and (subscription:gsub("~(%x%x)", crypto.fromHex)), { connection = connection })
  end
  for name, queue in pairs(state.queues) do
    local kind, rest = naming.split(name)
    local subscription = kind == "subscription" and rest or nil
    add(subscription, { destination = queue.topic, subscription = subscription })
  end
  return records
end

--- Adds a record for each owner of once keys or a pause that has none.
---@param records table<string, moonbean.IdentityRecord>
---@param state moonbean.StoredState
function unrecorded.add_owners(records, state)
  local owners = tables.keys(state.once)
  for key in pairs(state.values) do
    owners[#owners + 1] = key:match("^paused/(.+)$")
  end
  for _, name in ipairs(owners) do
    records[name] = records[name] or { identity = name, name = name }
  end
end

local function mentions_once(each)
  for _, file in pairs(tables.merged(each.script.source:find("require") and each.libs or {}, { each.script })) do
    if file.source:find("[:.]once%f[^%w_]") then return true end
  end
  return false
end

--- Whether a listener with no record may be the one that left this record, which has no destination.
---@param each moonbean.Listener
---@param record moonbean.IdentityRecord
---@param state moonbean.StoredState
---@param alone boolean there is no other listener
---@return boolean
function unrecorded.may_be(each, record, state, alone)
  local connection, queue = each.activation.connectionFactoryLookup, state.queues[each.queue]
  if record.connection then return record.connection == connection end
  if state.once[record.identity] then return mentions_once(each) end
  return alone or each.queue == naming.PREFIX.queue .. record.identity or queue ~= nil and queue.depth > 0
end

return unrecorded
