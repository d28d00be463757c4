-- The configuration: flags beat MOONBEAN_* variables, which beat the file, which beats the defaults.
local activation = require("moonbean.host.activation")
local adapters = require("moonbean.host.adapters")
local broker = require("moonbean.native.broker")
local failure = require("moonbean.common.failure")
local files = require("moonbean.native.files")
local pool = require("moonbean.native.pool")
local process = require("moonbean.native.process")
local rules = require("moonbean.common.rules")
local schedules = require("moonbean.host.schedules")
local sources = require("moonbean.host.sources")
local tables = require("moonbean.common.tables")
local webhooks = require("moonbean.host.webhooks")

local config = {}

local must = failure.must

-- The servers check the rest as they bind.
local function url(example, ...)
  local schemes = { ... }
  return function(value, key)
    if value == false or tostring(value):lower() == "off" then return false end
    if tostring(value):find("@") and not tostring(value):lower():find("^%s*ipc:") then
      rules.refuse(key, "must not hold credentials, which belong in users")
    end
    local scheme, rest = tostring(value):match("^%s*([%a+]+)(://.*%S)")
    for _, known in ipairs(schemes) do
      if scheme and scheme:lower() == known then return known .. rules.text(rest, key) end
    end
    rules.refuse(key, 'expected "off" or a URL such as %s (%s), got %s', example, table.concat(schemes, ", "), value)
  end
end

local function url_field(default, ...)
  return { url(default, ...), default = default }
end

local function destination_pattern(value, key)
  local bare = not rules.text(value, key):find("[/:]")
  rules.checked(key, broker.destination((bare and "/topic/" .. value or value:gsub("^/queue/", "/topic/")), true))
  return value
end

local USER = rules.record({
  token = { rules.token, required = true },
  role = { rules.enum({ "producer", "consumer", "admin" }), required = true },
  destinations = { rules.list(destination_pattern) },
})

local function users(value, key)
  local list, owners = {}, {}
  for name, user in tables.sorted(rules.map(USER)(value, key)) do
    if owners[user.token] then rules.refuse(key .. "." .. name, "has the same token as %s", owners[user.token]) end
    owners[user.token], user.name = name, name
    list[#list + 1] = user
  end
  return list
end

local POLICY = rules.record({ maxDepth = { rules.integer(1) }, expiryQueue = { rules.queue } })

local function destinations(value, key)
  local list, spellings = {}, {}
  for name, policy in tables.sorted(rules.map(POLICY)(value, key)) do
    local at = key .. "." .. name
    policy.destination = rules.destination(name, at)
    if spellings[policy.destination] then rules.refuse(at, "is the same as %s", spellings[policy.destination]) end
    if policy.expiryQueue == policy.destination then rules.refuse(at .. ".expiryQueue", "is the queue itself") end
    spellings[policy.destination] = name
    list[#list + 1] = policy
  end
  return list
end

local LIMITS = rules.record({
  body = { rules.size(1, "512MiB"), default = "16MiB" },
  headers = { rules.size("1KiB", "16MiB"), default = "64KiB" },
  batch = { rules.size("1KiB", "1GiB"), default = "64MiB" },
  selector = { rules.size(1, "16MiB"), default = "64KiB" },
  nesting = { rules.integer(1, 1000), default = 200 },
  connections = { rules.integer(1, 1000000), default = 10000 },
  stallTimeout = { rules.duration("1ms", "1d"), default = "30s" },
})

local function limits(value, key)
  local set = LIMITS(value, key)
  if set.body > set.batch then rules.refuse(key .. ".body", "is more than limits.batch, which must hold it") end
  return set
end

local function settings(value, key)
  return rules.data(rules.table(value, key), key)
end

local LISTENER = rules.record({ settings = { settings }, activationConfig = { activation.partial } })

local function listeners(value, key)
  if type(value) == "string" then rules.refuse(key, "holds settings by name; the directory is listenersDirectory") end
  return rules.map(LISTENER)(value, key)
end

local function delegated(validate)
  return function(value) return (must(validate(value))) end
end

local TLS = rules.record({ certificate = { rules.text, required = true }, key = { rules.text, required = true } })

local FIELDS = {
  db = { rules.text, default = "moonbean.db" },
  listenersDirectory = { rules.text, default = "listeners" },
  watch = { rules.boolean, default = false },
  nng = url_field("tcp://127.0.0.1:7470", "tcp", "tls+tcp", "ipc"),
  stomp = url_field("tcp://127.0.0.1:61613", "tcp", "tls+tcp"),
  http = url_field("http://127.0.0.1:7480", "http", "https"),
  webhookUrl = url_field("http://127.0.0.1:7481", "http", "https"),
  webhooks = { webhooks.rule, default = {} },
  users = { users, default = {} },
  tokenFile = { rules.text },
  tls = { TLS },
  limits = { limits, default = {} },
  destinations = { destinations, default = {} },
  dedupWindow = { rules.duration("1ms", "3650d"), default = "24h" },
  diskReserve = { rules.size(0), default = "64MiB" },
  connections = { delegated(adapters.validate), default = {} },
  schedules = { delegated(schedules.validate), default = {} },
  listeners = { listeners, default = {} },
  logLevel = { rules.enum({ "debug", "info", "warn", "error" }, { warning = "warn" }), default = "info" },
  logFormat = { rules.enum({ "text", "json" }), default = "text" },
}

-- What can also be a flag, and a variable: --log-level is MOONBEAN_LOG_LEVEL.
local FLAGS = {
  conf = { value = "FILE", help = "the configuration file" },
  listeners = { key = "listenersDirectory", value = "DIR", help = "the listeners directory" },
  db = { key = "db", value = "FILE", help = "the database" },
  nng = { key = "nng", value = "URL", help = "where to serve NNG, or off" },
  stomp = { key = "stomp", value = "URL", help = "where to serve STOMP, or off" },
  http = { key = "http", value = "URL", help = "where to serve HTTP, or off" },
  ["webhook-url"] = { key = "webhookUrl", value = "URL", help = "where to serve webhooks" },
  ["token-file"] = { key = "tokenFile", value = "FILE", help = "a file that holds an admin's token" },
  ["log-level"] = { key = "logLevel", value = "LEVEL", help = "debug, info, warn or error" },
  ["log-format"] = { key = "logFormat", value = "FORMAT", help = "text or json" },
  watch = { key = "watch", help = "reload when a listener or the configuration changes" },
}

local function variable_of(flag)
  return "MOONBEAN_" .. flag:upper():gsub("-", "_")
end

--- A flag's value or else its variable's, and the name to blame. An empty variable is unset.
---@param flags table<string, any>
---@param flag string
---@return any value
---@return string name
function config.given(flags, flag)
  if flags[flag] ~= nil then return flags[flag], "--" .. flag end
  local value = os.getenv(variable_of(flag))
  return value ~= "" and value or nil, variable_of(flag)
end

--- The command-line options of these names.
---@param ... string
---@return moonbean.Option[]
function config.options(...)
  local options = {}
  for index, name in ipairs({ ... }) do
    local flag = FLAGS[name]
    local default = flag.key and flag.value and FIELDS[flag.key].default
    local help = flag.help .. (default and " (" .. default .. ")" or "")
    options[index] = { name = name, value = flag.value, help = help, variable = variable_of(name) }
  end
  return options
end

local function whole_rule(value, key)
  local valid = rules.record(FIELDS)(value, key)
  schedules.check(valid)
  return valid
end

--- Checks a configuration table, and fills in the defaults.
---@param raw any
---@return moonbean.Config?, string?
function config.validate(raw)
  return failure.catch(whole_rule, raw, "")
end

-- A syntax error quotes the nearest word, and a literal in this file may be a secret.
local function without_literal(problem)
  return (problem:gsub(" near '[\"'%d].*", ""):gsub(" near '%[[=%[].*", ""))
end

-- The file runs as a listener's script does, so that its time and memory are bounded.
local function read_file(path, keys)
  local script = { path = path, source = must(sources.read(path)) }
  local loaded, raw = pool.load(script)
  if not loaded then return failure.raise("%s", without_literal(raw)) end
  pool.discard(loaded)
  if type(raw) ~= "table" then failure.raise('%s: must return a table, such as return { db = "moonbean.db" }', path) end
  if keys then
    local whole = raw
    raw = {}
    for _, key in ipairs(keys) do
      raw[key] = whole[key]
    end
  end
  local result = rules.within(script, whole_rule, raw, "")
  local function anchor(holder, key)
    if holder[key] and not holder[key]:find("^/") and path:find("/") then
      holder[key] = sources.parent(path) .. "/" .. holder[key]
    end
  end
  for _, key in ipairs({ "db", "listenersDirectory", "tokenFile" }) do
    if raw[key] then anchor(result, key) end
  end
  anchor(result.tls or {}, "certificate")
  anchor(result.tls or {}, "key")
  adapters.anchor(result.connections, anchor)
  result.file = path
  return result
end

--- Reads the configuration from all its sources, or raises a failure.
---@param flags table<string, any> by their names on the command line
---@param keys string[]? take only these from the file, as the rest may need the host's environment
---@return moonbean.Config
function config.require(flags, keys)
  local path = config.given(flags, "conf")
  local result = path and read_file(path, keys) or must(config.validate({}))
  for flag, entry in tables.sorted(FLAGS) do
    local value, name = config.given(flags, flag)
    if entry.key and value then
      local valid, problem = failure.catch(FIELDS[entry.key][1], value, name)
      if problem then (flags[flag] and failure.usage or failure.raise)("%s", problem) end
      result[entry.key] = valid
    end
  end
  return result
end

--- Raises a failure.
---@param file string
---@return string
function config.read_token(file)
  return rules.token(must(sources.read(file)), file)
end

--- The token in MOONBEAN_TOKEN, or else in the file, if that exists. Raises a failure.
---@param file string?
---@return string?
function config.token(file)
  local token, name = config.given({}, "token")
  if token then return rules.token(token, name) end
  if not file or select(3, files.kind(file)) == files.MISSING then return nil end
  return config.read_token(file)
end

--- Sets the log and the limits. Call it before any thread starts.
---@param loaded moonbean.Config
function config.apply(loaded)
  process.configure_log(loaded.logLevel, loaded.logFormat == "json")
  process.set_limits(loaded.limits)
end

return config
