-- Turns scripts into listeners that are ready to deploy, with every check that needs no database.
local activation = require("moonbean.host.activation")
local adapters = require("moonbean.host.adapters")
local crypto = require("moonbean.crypto")
local failure = require("moonbean.common.failure")
local holder_of = require("moonbean.native.identity").holder
local json = require("moonbean.json")
local limits = require("moonbean.host.limits")
local naming = require("moonbean.native.naming")
local native = require("moonbean.native.pool")
local postgres = require("moonbean.host.postgres")
local rules = require("moonbean.common.rules")
local schedules = require("moonbean.host.schedules")
local spelling = require("moonbean.common.spelling")
local tables = require("moonbean.common.tables")

---@class moonbean.Listener
---@field name string
---@field identity string what its state is stored under; see moonbean.host.identities
---@field declared_identity string? the script's own `identity`
---@field formerly string? the name that it last ran under, if that was another
---@field adopted_holder string? see `identify`
---@field queue string the queue that it takes messages from, which for a topic is its subscription
---@field digest string of its script and its part of the configuration
---@field given table the keys of its activationConfig that were written down
---@field script moonbean.ListenerSource
---@field libs table<string, moonbean.Source>
---@field activation moonbean.Activation
---@field deployment moonbean.Deployment
---@field warnings string[]
---@field paused boolean? once it is deployed
---@field waiting string? why its data source is not ready for it; until then it takes no message
---@field loaded moonbean.Script? for pool.deploy or pool.discard

local listener = {}

local function listener_name(value, key)
  if #rules.text(value, key) > 200 or value:find("[%c/]") or value:find("^ ") or value:find(" $") then
    rules.refuse(key, "must be at most 200 bytes, with no slash, no control character and no space at either end")
  end
  return value
end

local SCRIPT = rules.record({
  name = { listener_name },
  identity = { listener_name },
  activationConfig = { activation.partial, default = {} },
  migrations = { rules.map(rules.text), default = {} },
  onMessage = { rules.callable },
  onMessages = { rules.callable },
  onStart = { rules.callable },
  onStop = { rules.callable },
})

--- What moonbean.host.adapters needs to know of a listener on an outside connection.
---@param self moonbean.Listener
---@param paused boolean?
---@return table?
function listener.inbound(self, paused)
  if not self.activation.connectionFactoryLookup then return nil end
  return { listener = self.identity, paused = paused or false, activationConfig = self.activation }
end

local function source_of(self)
  local settings, inbound = self.activation, listener.inbound(self)
  if inbound then
    return {
      destination = naming.PREFIX.inbound .. self.identity,
      deadLetterQueue = settings.deadLetterQueue or adapters.deadLetterQueue(inbound),
    }
  end
  local source = {
    destination = settings.destinationLookup,
    selector = settings.messageSelector,
    deadLetterQueue = settings.deadLetterQueue,
  }
  if settings.destinationType == "topic" then
    source.subscription = (settings.clientId and settings.clientId .. "." or "") .. settings.subscriptionName
    source.durable = settings.subscriptionDurability == "Durable"
    source.shared = settings.shareSubscriptions
  end
  return source
end

--- Settles what the listener's state is stored under.
---@param self moonbean.Listener
---@param identity string
---@param holder string? marks the retries that it waits for, in place of the identity's own mark
function listener.identify(self, identity, holder)
  self.identity, self.adopted_holder = identity, holder
  self.activation.subscriptionName = self.given.subscriptionName or identity
  local source = source_of(self)
  local stored_as = { identity = identity, holder = holder or holder_of(identity) }
  self.deployment = tables.merged(self.deployment, source, stored_as)
  self.queue = source.subscription and naming.PREFIX.subscription .. source.subscription or source.destination
end

local function deployment_of(self, migrations, config)
  local settings, senders, sends_to = self.activation, adapters.senders(config.connections), {}
  local outgoing = settings.outgoing or {}
  for _, name in ipairs(senders) do
    sends_to[name] = name
  end
  if outgoing.connection and not sends_to[outgoing.connection] then
    rules.refuse("activationConfig.outgoing.connection", "the configuration has no connection %s to send to%s",
      outgoing.connection, spelling.hint(outgoing.connection, senders))
  end
  return {
    name = self.name,
    transaction = settings.transactionManagement == "BEAN" and "BEAN" or settings.transactionAttribute,
    maxSession = settings.maxSession,
    limits = limits.of(settings),
    maxDeliveries = settings.maxDeliveries,
    redeliveryDelayMs = settings.redeliveryDelay,
    redeliveryMultiplier = settings.redeliveryMultiplier,
    maxRedeliveryDelayMs = settings.maxRedeliveryDelay,
    timeoutMs = settings.timeout,
    writerTimeoutMs = settings.writerTimeout,
    memoryLimitBytes = settings.memoryLimit,
    jit = settings.jit,
    dataSource = settings.dataSourceLookup,
    isolation = settings.isolation,
    migrations = migrations,
    settings = (config.listeners[self.name] or {}).settings,
    connections = senders,
    replyConnection = sends_to[settings.connectionFactoryLookup],
    batchSize = settings.batchSize,
    batchWaitMs = settings.batchWait,
    batchKey = settings.batchKey,
    outgoing = outgoing.destination,
    outgoingConnection = outgoing.connection,
  }
end

local function warnings_of(self, given)
  local warnings, deployment = {}, self.deployment
  if deployment.transaction ~= "REQUIRED" then
    warnings[#warnings + 1] = ("with %s the acknowledgement commits apart from the handler's work, so a crash or an"
      .. " error repeats that work; make it idempotent"):format(deployment.transaction)
  end
  local subscribes = given.subscriptionName or given.subscriptionDurability == "Durable" or given.shareSubscriptions
  if subscribes and not given.destinationType and naming.split(deployment.destination) == "queue" then
    warnings[#warnings + 1] = ("%s is a queue, so the subscription settings do nothing; a topic's name starts with"
      .. " /topic/"):format(deployment.destination)
  end
  return warnings
end

local function digest_of(script, overrides)
  -- Settings may hold what JSON cannot, such as a list with holes.
  local encoded, text = pcall(json.encode, overrides or {}, { pretty = true, lossy = true })
  return crypto.hex(crypto.sha256((encoded and text or "") .. script.source)):sub(1, 32)
end

local function describe(script, libs, description, config)
  if type(description) ~= "table" then
    rules.refuse("", "must return a table with activationConfig and onMessage; shared code belongs in lib/")
  end
  local fields = SCRIPT(description, "")
  if fields.onMessage and fields.onMessages then rules.refuse("onMessages", "takes the place of onMessage") end
  if not (fields.onMessage or fields.onMessages) then rules.refuse("onMessage", "is required") end
  local name = fields.name or listener_name(script.name, "the file's name")
  local given = tables.merged(fields.activationConfig, (config.listeners[name] or {}).activationConfig)
  local self = {
    name = name,
    declared_identity = fields.identity,
    digest = digest_of(script, config.listeners[name]),
    given = given,
    script = script,
    libs = libs,
    activation = activation.complete(name, given, fields.onMessages),
  }
  self.deployment = deployment_of(self, fields.migrations, config)
  listener.identify(self, fields.identity or name)
  local inbound = listener.inbound(self)
  if inbound then failure.must(adapters.check(config.connections, inbound)) end
  postgres.check(config.connections, self.activation)
  self.warnings = warnings_of(self, given)
  return self
end

--- Runs a script's top level and checks what it returns.
---@param script moonbean.ListenerSource
---@param libs table<string, moonbean.Source>
---@param config moonbean.Config
---@return moonbean.Listener?, string?
function listener.load(script, libs, config)
  if script.error then return nil, script.error end
  local loaded, description = native.load({ path = script.path, source = script.source, libs = libs })
  if not loaded then return nil, description end
  local self, problem = failure.catch(rules.within, script, describe, script, libs, description, config)
  if not self then
    native.discard(loaded)
    return nil, problem
  end
  self.loaded = loaded
  return self
end

--- Says where in the script an error of deployment belongs.
---@param self moonbean.Listener
---@param problem string
---@return string
function listener.blame(self, problem)
  local path = self.script.path
  if problem:find(path .. ":", 1, true) then return problem end
  for name in tables.sorted(self.deployment.migrations) do
    if problem:find("migration '?" .. name:gsub("%p", "%%%0") .. "[': ]") then
      local key = "migrations." .. name .. ": "
      return rules.locate(self.script, key):sub(1, -#key - 1) .. problem
    end
  end
  return path .. ": " .. problem
end

--- Sorts listeners for deployment: by their first migration, as a later one may build on it. Those
--- with none come last, and so find every table there.
---@param listeners moonbean.Listener[]
function listener.sort(listeners)
  local ranks = {}
  for _, each in ipairs(listeners) do
    local first = tables.keys(each.deployment.migrations)[1]
    ranks[each] = (first and "1" .. first or "2") .. "\0" .. each.script.path
  end
  table.sort(listeners, function(a, b) return ranks[a] < ranks[b] end)
end

--- Says so if one of the others has the listener's name.
---@param self moonbean.Listener
---@param others moonbean.Listener[]
---@return string?
function listener.name_clash(self, others)
  for _, other in ipairs(others) do
    if other.name == self.name then
      return rules.locate(self.script, ("name: %s is taken by %s"):format(self.name, other.script.path))
    end
  end
  return nil
end

--- Why a listener cannot run beside the others, if it cannot.
---@param self moonbean.Listener
---@param others moonbean.Listener[]
---@return string?
function listener.clash(self, others)
  local mine, problem = self.deployment, listener.name_clash(self, others)
  if problem then return problem end
  for _, other in ipairs(others) do
    local theirs = other.deployment
    if other.identity == self.identity then
      return rules.locate(self.script, ("identity: %s is taken by %s"):format(self.identity, other.script.path))
    elseif mine.subscription and mine.subscription == theirs.subscription and not (mine.shared and theirs.shared) then
      local text = "activationConfig.subscriptionName: %s is taken by %s; set shareSubscriptions in both to share it"
      return rules.locate(self.script, text:format(mine.subscription, other.script.path))
    end
  end
  return nil
end

--- What looks wrong with a set of listeners as a whole.
---@param listeners moonbean.Listener[]
---@param config moonbean.Config
---@param failed table<string, any> by the names of scripts that did not load
---@return string[]
function listener.review(listeners, config, failed)
  local warnings, names, selective = {}, {}, {}
  for _, each in ipairs(listeners) do
    local queue = each.deployment.destination
    names[each.name] = true
    if each.activation.connectionFactoryLookup and each.identity ~= (each.declared_identity or each.name)
      and not each.given.subscriptionName then
      warnings[#warnings + 1] = ("%s goes on with the subscriptionName %s, which only this database remembers; add"
        .. " identity = %q to its script, so that every host agrees"):format(each.name, each.identity, each.identity)
    end
    if naming.split(queue) == "queue" then
      selective[queue] = selective[queue] ~= false and each.deployment.selector ~= nil
    end
  end
  for queue, only_selectors in tables.sorted(selective) do
    if only_selectors then
      warnings[#warnings + 1] = ("every listener on %s has a selector, so a message that matches none stays there;"
        .. " moonbean status counts those"):format(queue)
    end
  end
  for name in tables.sorted(config.listeners) do
    if not names[name] and not failed[name] then
      warnings[#warnings + 1] = ("the configuration has listeners.%s, but there is no such listener%s"):format(
        name, spelling.hint(name, tables.keys(names)))
    end
  end
  return tables.joined(warnings, schedules.review(listeners, config))
end

return listener
