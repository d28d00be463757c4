-- The links that a PostgreSQL connection has besides its listeners' and its outbound one.
local limits = require("moonbean.host.limits")
local naming = require("moonbean.native.naming")
local tables = require("moonbean.common.tables")

local postgres_links = {}

local RELAY_WINDOW = 256

--- What the relay from one connection to another goes by, where a listener would have its identity.
---@param from string
---@param to string
---@return string
function postgres_links.relay_name(from, to)
  return from .. ">" .. to
end

--- The names, as PostgreSQL spells an array of text.
local function array_text(names)
  local quoted = {}
  for index, name in ipairs(names) do
    quoted[index] = '"' .. name:gsub('["\\]', "\\%0") .. '"'
  end
  return "{" .. table.concat(quoted, ",") .. "}"
end

local function link(name, connection, options, settings)
  local common = { lease = tostring(connection.lease), unhurried = "true" }
  return tables.merged(options, { connection = name, adapter = "postgres", settings = tables.merged(common, settings) })
end

--- The link that relays to the local store, and keeps the tables in shape.
---@param name string
---@param connection table
---@param listeners { identity: string, activation: moonbean.Activation }[]
---@param dedup_window_ms number
---@return moonbean.LinkOptions
function postgres_links.keeper(name, connection, listeners, dedup_window_ms)
  local users = {}
  for _, each in ipairs(listeners) do
    if each.activation.dataSourceLookup == name then users[#users + 1] = each.identity end
  end
  table.sort(users)
  return link(name, connection, { role = "keeper", destination = "the local store" },
    { listeners = array_text(users), dedupWindow = tostring(dedup_window_ms) })
end

--- The link that lends the sends that wait for another connection to that one's outbound link.
---@param name string
---@param connection table
---@param to string
---@return moonbean.LinkOptions
function postgres_links.relay(name, connection, to)
  local options = { role = "relay", listener = postgres_links.relay_name(name, to), destination = "/pending/" .. to }
  return link(name, connection, options, { strict = "true", letters = name, leastWindow = tostring(RELAY_WINDOW) })
end

--- The link that lends a listener those of its dead letters that have been retried.
---@param name string its data source
---@param connection table
---@param inbound moonbean.Inbound
---@return moonbean.LinkOptions
function postgres_links.retries(name, connection, inbound)
  local activation = inbound.activationConfig
  local window = limits.window(activation, 2 * activation.maxSession)
  local queue = naming.PREFIX.inbound .. inbound.listener
  return link(name, connection, { role = "retry", listener = inbound.listener, destination = queue },
    { strict = limits.strict(activation) and "true" or nil, letters = name, leastWindow = tostring(window) })
end

return postgres_links
