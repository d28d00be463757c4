-- Connections to outside systems: their configuration, and the links that serve it.
local broker = require("moonbean.native.broker")
local crypto = require("moonbean.crypto")
local failure = require("moonbean.common.failure")
local kinds = require("moonbean.host.adapters.kinds")
local naming = require("moonbean.native.naming")
local native = require("moonbean.native.adapters")
local postgres = require("moonbean.host.postgres")
local postgres_links = require("moonbean.host.adapters.postgres_links")
local process = require("moonbean.native.process")
local rules = require("moonbean.common.rules")
local spelling = require("moonbean.common.spelling")
local tables = require("moonbean.common.tables")

local adapters = {}

--- A listener that consumes from a connection.
---@class moonbean.Inbound
---@field listener string
---@field paused boolean
---@field activationConfig moonbean.Activation

local ADAPTER = rules.enum(tables.keys(kinds))
local MARK_PREFIX = "moonbean-filter "
local HOST_ID_KEY = "host-id"
-- It tells this run's non-durable subscriptions from every other's.
local run_id

local function connection_rule(value, key)
  local adapter = ADAPTER(rules.table(value, key).adapter, key .. ".adapter")
  local kind = kinds[adapter]
  local connection = rules.record(tables.merged(kind.fields, { adapter = { ADAPTER } }))(value, key)
  if kind.check then kind.check(connection, key) end
  rules.checked(key .. ".adapter", native.available(adapter))
  return connection
end

--- Checks the `connections` section. The result holds credentials.
---@param section any
---@return table<string, table>?, string?
function adapters.validate(section)
  return failure.catch(function()
    local connections = rules.map(connection_rule)(section or {}, "connections")
    for name in tables.sorted(connections) do
      if #name > 200 or not name:find("^[%w_][%w_.-]*$") then
        rules.refuse("connections." .. name, "a name holds up to 200 letters, digits, dots, - and _")
      end
    end
    return connections
  end)
end

--- Calls `anchor` for each key that may hold a relative path.
---@param connections table<string, table>
---@param anchor fun(holder: table, key: string)
function adapters.anchor(connections, anchor)
  for _, connection in pairs(connections) do
    anchor(connection, "credentials")
    anchor(connection, "directory")
    for key in pairs(connection.tls or {}) do
      anchor(connection.tls, key)
    end
  end
end

--- The names of the connections that handlers can send to, in order.
---@param connections table<string, table>
---@return string[]
function adapters.senders(connections)
  local names = {}
  for name, connection in tables.sorted(connections) do
    if kinds[connection.adapter].sends(connection) then names[#names + 1] = name end
  end
  return names
end

---@param activation moonbean.Activation
---@return moonbean.Subscription
local function subscription_of(activation)
  local lookup = activation.destinationLookup
  local destination = lookup:match("^java:/?jms(/queue/.+)") or lookup:match("^java:/?jms(/topic/.+)")
    or lookup:match("^java:/?jms/(.+)") or lookup
  local kind, name = destination:match("^/(%a+)/(.+)$")
  local topic = select(2, naming.read(lookup)) == "topic" or (kind ~= "queue" and activation.destinationType == "topic")
  local transient = topic and activation.subscriptionDurability == "NonDurable"
  run_id = run_id or crypto.hex(crypto.random(6))
  return {
    destination = destination,
    name = (kind == "queue" or kind == "topic") and name or destination,
    topic = topic,
    transient = transient,
    subscription = (activation.clientId and activation.clientId .. "." or "") .. activation.subscriptionName
      .. (transient and "-" .. run_id or ""),
    activation = activation,
  }
end

--- The default dead-letter queue: after the destination where that makes a name, else the listener.
---@param inbound moonbean.Inbound
---@return string
function adapters.deadLetterQueue(inbound)
  local name = subscription_of(inbound.activationConfig).name
  return name:find("^%w[%w_.-]*$") and broker.destination("DLQ." .. name)
    or naming.PREFIX.deadLetters .. inbound.listener
end

--- As drivers read them: text by dotted names. What is false is left out, and a table is "true".
local function flatten(values, prefix, flat)
  for key, value in pairs(values) do
    if type(value) == "table" then flatten(value, prefix .. key .. ".", flat) end
    if value then flat[prefix .. key] = type(value) == "table" and "true" or tostring(value) end
  end
  return flat
end

---@return moonbean.LinkOptions
local function outbound_options(connections, name)
  local connection, relays, leases = connections[name], "", {}
  for index, from in ipairs(postgres.names(connections)) do
    if from ~= name then relays = relays .. postgres_links.relay_name(from, name) .. " " end
    leases[index] = connections[from].lease
  end
  local more = kinds[connection.adapter].outbound
  -- A relay cannot stop while this link holds its messages, so what restarts one restarts both.
  local settings = tables.merged(connection, more and more(connection), { relays = relays, relayLeases = leases })
  return { connection = name, adapter = connection.adapter, settings = flatten(settings, "", {}) }
end

--- The connection that keeps a listener's dead letters, unless the local store does.
---@param connections table<string, table>
---@param activation moonbean.Activation
---@return string?
local function letters_connection(connections, activation)
  local source = connections[activation.connectionFactoryLookup] or {}
  return source.adapter ~= "nng" and source.adapter ~= "files" and activation.dataSourceLookup or nil
end

---@param inbound moonbean.Inbound
---@return moonbean.LinkOptions
local function inbound_options(connections, inbound)
  local activation = inbound.activationConfig
  local name = activation.connectionFactoryLookup or ""
  local connection = connections[name]
  if not connection then
    rules.refuse("activationConfig.connectionFactoryLookup", "the configuration has no connection %s%s", name,
      spelling.hint(name, tables.keys(connections)))
  end
  local wanted = subscription_of(activation)
  local destination, more = kinds[connection.adapter].inbound(connection, wanted)
  local selector = (activation.messageSelector or ""):match("^%s*(.*%S)")
  local settings = tables.merged(connection, {
    subscription = wanted.subscription,
    transient = wanted.transient,
    letters = letters_connection(connections, activation),
    -- This link makes dead letters itself, as it stores what arrives.
    deadLetterQueue = connection.adapter == "nng" and (activation.deadLetterQueue or adapters.deadLetterQueue(inbound)),
    mark = MARK_PREFIX .. crypto.hex(crypto.sha256(destination .. "\n" .. (selector or ""))):sub(1, 16),
  }, more)
  return {
    connection = name,
    adapter = connection.adapter,
    settings = flatten(settings, "", {}),
    listener = inbound.listener,
    destination = destination,
    selector = selector,
  }
end

--- Whether the listener can consume from the connection that it names. It connects to nothing.
---@param connections table<string, table>
---@param inbound moonbean.Inbound
---@return true?, string?
function adapters.check(connections, inbound)
  return failure.catch(function() return inbound_options(connections, inbound) and true end)
end

--- The links of a running host.
---@class moonbean.Links
---@field private broker moonbean.Broker
---@field private host_id string what its store is called in PostgreSQL
---@field private dedup_window_ms number
---@field private running table<string, { link: moonbean.Link, options: moonbean.LinkOptions }>
local Links = {}
Links.__index = Links

---@param handle moonbean.Broker
---@param dedup_window_ms number
---@return moonbean.Links
function adapters.open(handle, dedup_window_ms)
  local host_id = broker.read(handle, HOST_ID_KEY) or crypto.hex(crypto.random(8))
  native.name_host(host_id)
  return setmetatable({ broker = handle, host_id = host_id, dedup_window_ms = dedup_window_ms, running = {} }, Links)
end

--- Every mark that this host has used on the subscription, the present one included.
---@private
---@param options moonbean.LinkOptions
---@return string
function Links:known_marks(options)
  local mark = options.settings.mark
  if options.settings.transient then return mark end
  local key = ("marks/%s/%s"):format(options.connection, options.settings.subscription)
  local known = broker.read(self.broker, key) or ""
  if known:find(mark, 1, true) then return known end
  known = known .. mark .. "\n"
  -- If this fails, a later edit of the listener is taken for a conflict, which loses nothing.
  broker.commit(self.broker, {}, { [key] = known })
  return known
end

--- The settings that tell one run of a link from every other.
---@private
---@param options moonbean.LinkOptions
---@return table<string, string>
function Links:history(options)
  if options.adapter ~= "postgres" then return { knownMarks = options.listener and self:known_marks(options) } end
  -- If this fails, the next run has another id, and adopts what this one leaves.
  if not broker.read(self.broker, HOST_ID_KEY) then broker.commit(self.broker, {}, { [HOST_ID_KEY] = self.host_id }) end
  -- A later link has a greater id.
  local serial = tonumber(crypto.hex(crypto.random(4)), 16) % 1e5
  return { host = self.host_id, holder = ("%d%05d"):format(process.wall_ms(), serial) }
end

---@private
---@param key string
---@param options moonbean.LinkOptions
---@param paused boolean?
function Links:start(key, options, paused)
  local settings = tables.merged(options.settings, self:history(options))
  local link = failure.must(native.start(self.broker, tables.merged(options, { settings = settings, paused = paused })))
  self.running[key] = { link = link, options = options }
end

--- Stops together the links that `keep` does not hold as they are.
---@private
---@param keep table<string, moonbean.LinkOptions>
function Links:stop_all_but(keep)
  local stopping = {}
  for key, entry in pairs(self.running) do
    if not tables.equal(keep[key], entry.options) then
      native.quiesce(entry.link)
      stopping[#stopping + 1], self.running[key] = entry.link, nil
    end
  end
  for _, link in ipairs(stopping) do
    native.stop(link)
  end
end

local function attempt(key, action, ...)
  local result, problem = failure.catch(action, ...)
  if problem then process.log("error", "cannot start a link", "link", key, "error", problem) end
  return result
end

--- Starts, restarts and stops links to match. A link whose new settings are unusable keeps its old ones.
---@param connections table<string, table>
---@param inbounds moonbean.Inbound[]
---@param listeners moonbean.Listener[] all of them
function Links:apply(connections, inbounds, listeners)
  local wanted, paused = {}, {}
  local function want(key, ...)
    wanted[key] = attempt(key, ...) or (self.running[key] or {}).options
  end
  for _, name in ipairs(adapters.senders(connections)) do
    want(naming.PREFIX.outbound .. name, outbound_options, connections, name)
  end
  for _, name in ipairs(postgres.names(connections)) do
    wanted["keeper " .. name] = postgres_links.keeper(name, connections[name], listeners, self.dedup_window_ms)
    for _, to in ipairs(adapters.senders(connections)) do
      wanted["relay " .. name .. " " .. to] = to ~= name and postgres_links.relay(name, connections[name], to) or nil
    end
  end
  for _, inbound in ipairs(inbounds) do
    want(naming.PREFIX.inbound .. inbound.listener, inbound_options, connections, inbound)
    paused[naming.PREFIX.inbound .. inbound.listener] = inbound.paused
    local letters, retries = letters_connection(connections, inbound.activationConfig), "retry " .. inbound.listener
    if letters and connections[letters] then
      wanted[retries], paused[retries] = postgres_links.retries(letters, connections[letters], inbound), inbound.paused
    end
  end
  self:stop_all_but(wanted)
  native.restart_if_stuck()
  for key, options in tables.sorted(wanted) do
    if not self.running[key] then
      attempt(key, self.start, self, key, options, paused[key])
    elseif options.listener then
      native.pause(options.listener, paused[key] or false)
    end
  end
end

--- Stops fetching. What handlers send is still forwarded.
function Links:quiesce()
  for _, entry in pairs(self.running) do
    if entry.options.listener and entry.options.role ~= "relay" then native.quiesce(entry.link) end
  end
end

function Links:close()
  self:stop_all_but({})
end

return adapters
