-- What each adapter accepts in the configuration, and the settings that its driver gets.
local failure = require("moonbean.common.failure")
local file_patterns = require("moonbean.host.file_patterns")
local limits = require("moonbean.host.limits")
local naming = require("moonbean.native.naming")
local native = require("moonbean.native.adapters")
local postgres = require("moonbean.host.postgres")
local rules = require("moonbean.common.rules")
local sources = require("moonbean.host.sources")
local tables = require("moonbean.common.tables")

--- What a listener asks of a connection.
---@class moonbean.Subscription
---@field destination string as written, less any java:/jms
---@field name string the same, less any /queue/ or /topic/
---@field topic boolean
---@field subscription string
---@field transient boolean a non-durable subscription to a topic
---@field activation moonbean.Activation

---@class moonbean.AdapterKind
---@field fields table<string, moonbean.Field>
---@field check fun(connection: table, key: string)? of the fields together
---@field sends fun(connection: table): boolean
---@field inbound fun(connection: table, wanted: moonbean.Subscription): string, table destination, more settings
---@field outbound (fun(connection: table): table)? more settings

---@type table<string, moonbean.AdapterKind>
local kinds = {}

local LOOKUP = "activationConfig.destinationLookup"

local function always()
  return true
end

-- Never quoted in an error.
local function secret(value, key)
  if type(value) ~= "string" or value:find("[%z\r\n]") then rules.refuse(key, "expected one line of text") end
  return value
end

--- One URL or, with `several`, a list of them: a table, or text with commas. They come out as text.
local function url(example, schemes, several)
  return function(value, key)
    local urls = {}
    local text = type(value) == "table" and table.concat(rules.list(secret)(value, key), ",") or secret(value, key)
    if text:find("@") then rules.refuse(key, "must not hold credentials, which have keys of their own") end
    for each in (text .. ","):gmatch("%s*(.-)%s*,") do
      local scheme, rest = each:match("^([%a+]+)://(%S+)$")
      local known = schemes[(scheme or ""):lower()]
      if not known or not each:find("^%S+$") or (urls[1] and not several) then
        rules.refuse(key, "expected a URL such as %s", example)
      end
      urls[#urls + 1] = known .. (rest or each)
    end
    return table.concat(urls, ",")
  end
end

local function both_or_neither(record, key, first, second)
  if (record[first] == nil) ~= (record[second] == nil) then
    rules.refuse(key, "needs both %s and %s, or neither", first, second)
  end
end

--- `true`, or a table of the paths of PEM files.
local function tls(with_certificate)
  local path = { rules.text }
  local record = rules.record(with_certificate and { ca = path, certificate = path, key = path } or { ca = path })
  return function(value, key)
    if type(value) ~= "table" then return rules.boolean(value, key) and {} or nil end
    local paths = record(value, key)
    both_or_neither(paths, key, "certificate", "key")
    return paths
  end
end

-- A URL with a TLS scheme turns `tls` on, and `tls` upgrades the URL.
local function agree_on_tls(connection, key, plain, secure)
  local url_key = connection.listen and "listen" or "url"
  if connection[url_key]:find(secure, 1, true) then connection.tls = connection.tls or {} end
  if connection.tls then
    if connection[url_key]:find("^ipc:") then rules.refuse(key .. ".tls", "does not apply to an ipc URL") end
    connection[url_key] = connection[url_key]:gsub("^" .. plain, secure)
  end
end

local LEASE = { rules.duration("1s", "1h"), default = "30s" }

local function nats_name(value, key)
  if not rules.text(value, key):find("^[%w_-]+$") then rules.refuse(key, "may hold letters, digits, - and _") end
  return value
end

kinds.nats = {
  fields = {
    url = { url("nats://localhost:4222", { nats = "nats://", tls = "tls://" }, true), required = true },
    user = { rules.text },
    password = { secret },
    token = { secret },
    credentials = { rules.text },
    tls = { tls(true) },
    stream = { nats_name },
    lease = LEASE,
    maxAckPending = { rules.integer(1, 2 ^ 31 - 1) },
    maxUnconfirmed = { rules.integer(1, 1024), default = 1 },
  },
  check = function(connection, key)
    both_or_neither(connection, key, "user", "password")
    agree_on_tls(connection, key, "nats://", "tls://")
  end,
  sends = always,
  inbound = function(connection, wanted)
    local subject = wanted.name:gsub("^#$", ">"):gsub("%.#$", ".>")
    local words = ("." .. subject):gsub("%.>$", ""):gsub("%.%*%f[.%z]", ""):gsub('%.[^.*>#%s%c"\\]+', "")
    if words ~= "" then rules.refuse(LOOKUP, "%s is not a NATS subject; # and > may only end one", wanted.name) end
    return subject, {
      -- Any other byte is escaped, so that two names never become one.
      subscription = wanted.subscription:gsub("[^%w_-]", function(byte) return ("~%02X"):format(byte:byte()) end),
      maxAckPending = connection.maxAckPending or limits.strict(wanted.activation) and 1 or 100000,
      leastWindow = limits.window(wanted.activation, 2 * wanted.activation.maxSession),
    }
  end,
}

local STOMP_SCHEMES = { tcp = "tcp://", stomp = "tcp://", ["tls+tcp"] = "tls+tcp://", ["stomp+ssl"] = "tls+tcp://" }

--- The local store's spelling of what a listener names, or the broker's own if the store has none.
---@param wanted moonbean.Subscription
---@return string
local function stomp_destination(wanted)
  local lookup = wanted.activation.destinationLookup
  local prefix = naming.PREFIX[wanted.topic and "topic" or "queue"]
  local name, kind = naming.read(lookup)
  if not name or kind == "temporary" then return lookup:find("^/") and lookup or prefix .. lookup end
  return (naming.PREFIX[kind] or prefix) .. name
end

kinds.stomp = {
  fields = {
    url = { url("tcp://localhost:61613", STOMP_SCHEMES), required = true },
    user = { rules.text },
    password = { secret },
    virtualHost = { rules.text, default = "/" },
    tls = { tls(false) },
    lease = LEASE,
    prefetch = { rules.integer(1, 10000) },
    broker = { rules.enum({ "activemq", "artemis", "rabbitmq", "moonbean", "other" }) },
    maps = { rules.boolean, default = true },
    acceptEmpty = { rules.boolean },
    deliveryLimit = { rules.integer(0, 2 ^ 31 - 1) },
  },
  check = function(connection, key) agree_on_tls(connection, key, "tcp://", "tls+tcp://") end,
  sends = always,
  inbound = function(connection, wanted)
    local destination, activation = stomp_destination(wanted), wanted.activation
    local kind = destination:match("^/(%a+)/")
    local topic = kind == "topic" or kind == "exchange" or (wanted.topic and kind ~= "queue" and kind ~= "amq")
    local transient = wanted.transient or (kind == "topic" and activation.subscriptionDurability == "NonDurable")
    return destination, {
      topic = topic,
      transient = transient,
      clientId = topic and not transient and (activation.clientId or wanted.subscription),
      strict = limits.strict(activation),
      prefetch = connection.prefetch or limits.window(activation, 16 * activation.maxSession),
    }
  end,
}

local KAFKA_RESERVED = { "bootstrap.servers", "enable.auto.commit", "enable.idempotence", "group.id",
  "partition.assignment.strategy", "enable.partition.eof" }

local function kafka_property(value, key)
  return secret((type(value) == "number" or type(value) == "boolean") and tostring(value) or value, key)
end

local function kafka_settings(connection, own)
  local paths = connection.tls or {}
  local protocol = connection.user and (connection.tls and "sasl_ssl" or "sasl_plaintext") or connection.tls and "ssl"
  return {
    properties = tables.merged({
      ["bootstrap.servers"] = connection.url,
      ["client.id"] = "moonbean",
      ["reconnect.backoff.max.ms"] = 3000,
      ["security.protocol"] = protocol,
      ["sasl.mechanism"] = connection.user and connection.mechanism,
      ["sasl.username"] = connection.user,
      ["sasl.password"] = connection.password,
      ["ssl.ca.location"] = paths.ca,
      ["ssl.certificate.location"] = paths.certificate,
      ["ssl.key.location"] = paths.key,
    }, own, connection.properties),
  }
end

kinds.kafka = {
  fields = {
    url = { url("kafka://localhost:9092", { kafka = "", [""] = "" }, true), required = true },
    user = { rules.text },
    password = { secret },
    mechanism = { rules.enum({ "PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512" }), default = "PLAIN" },
    tls = { tls(true) },
    lease = LEASE,
    properties = { rules.map(kafka_property), default = {} },
  },
  check = function(connection, key)
    both_or_neither(connection, key, "user", "password")
    for _, name in ipairs(KAFKA_RESERVED) do
      if connection.properties[name] then rules.refuse(key .. ".properties." .. name, "is set by the adapter") end
    end
  end,
  sends = always,
  inbound = function(connection, wanted)
    if not wanted.name:find("^[%w._-]+$") then rules.refuse(LOOKUP, "%s is not a Kafka topic", wanted.name) end
    return wanted.name, kafka_settings(connection, {
      ["group.id"] = wanted.subscription,
      ["enable.auto.commit"] = "false",
      ["auto.offset.reset"] = wanted.transient and "latest" or "earliest",
      ["session.timeout.ms"] = connection.lease,
      ["heartbeat.interval.ms"] = math.min(3000, math.floor(connection.lease / 4)),
      ["max.poll.interval.ms"] = math.max(300000, connection.lease),
    })
  end,
  outbound = function(connection)
    return kafka_settings(connection, {
      ["enable.idempotence"] = "true",
      ["message.timeout.ms"] = 0,
      ["linger.ms"] = 1,
      -- The Java client's hash. Messages without a key share one partition, and so stay in order.
      partitioner = "murmur2",
    })
  end,
}

kinds.postgres = {
  fields = {
    url = { postgres.url, required = true },
    testUrl = { postgres.url },
    testTemplate = { rules.text },
    user = { rules.text },
    password = { secret },
    tls = { tls(true) },
    poolSize = { rules.integer(1, 1000), default = 8 },
    lease = LEASE,
  },
  sends = always,
  inbound = function(_, wanted)
    local activation = wanted.activation
    local name, kind = naming.read(activation.destinationLookup)
    if not name or kind == "temporary" then rules.refuse(LOOKUP, "expected a queue or a topic") end
    local topic = wanted.topic and kind ~= "queue"
    rules.checked(LOOKUP, native.check_name(name --[[@as string]], topic))
    return topic and naming.PREFIX.subscription .. wanted.subscription or naming.PREFIX.queue .. name, {
      topic = topic and naming.PREFIX.topic .. name,
      transient = topic and wanted.transient,
      strict = limits.strict(activation),
      leastWindow = limits.window(activation, 2 * activation.maxSession),
    }
  end,
}

local NNG_URL = url("tcp://127.0.0.1:5555", { tcp = "tcp://", ["tls+tcp"] = "tls+tcp://", ipc = "ipc://" })

local function is_local(address)
  return address:find("^ipc://") or address:find("://127%.%d+%.%d+%.%d+:") or address:find("://localhost:")
    or address:find("://%[::1%]:")
end

local function nng_sends(connection)
  return connection.socket == "push" or connection.socket == "pub"
end

-- NNG takes a certificate and its key only as text or as one file.
local function nng_settings(connection)
  local paths = connection.tls
  if not paths or not paths.key then return {} end
  return {
    tls = tables.merged(paths, {
      certificateText = failure.must(sources.read(paths.certificate)),
      keyText = failure.must(sources.read(paths.key)),
    }),
  }
end

kinds.nng = {
  fields = {
    socket = { rules.enum({ "pull", "sub", "push", "pub" }), required = true },
    url = { NNG_URL },
    listen = { NNG_URL },
    prefix = { rules.string },
    tls = { tls(true) },
    anonymous = { rules.boolean },
  },
  check = function(connection, key)
    if (connection.url == nil) == (connection.listen == nil) then
      rules.refuse(key, "needs either url, to dial, or listen")
    end
    if connection.prefix and connection.socket ~= "sub" then rules.refuse(key .. ".prefix", "is for a sub socket") end
    agree_on_tls(connection, key, "tcp://", "tls+tcp://")
    if not connection.listen then return end
    if connection.tls and not connection.tls.key then rules.refuse(key .. ".tls", "needs certificate and key") end
    if not (is_local(connection.listen) or connection.anonymous or (connection.tls or {}).ca) then
      rules.refuse(key .. ".listen", "is beyond loopback, so it needs tls.ca to check peers, or anonymous = true")
    end
  end,
  sends = nng_sends,
  inbound = function(connection, wanted)
    if nng_sends(connection) then
      rules.refuse("activationConfig.connectionFactoryLookup", "a %s socket only sends", connection.socket)
    end
    if connection.socket == "pull" and wanted.activation.messageSelector then
      rules.refuse("activationConfig.messageSelector", "would discard messages that no other pull socket can get")
    end
    return wanted.destination, nng_settings(connection)
  end,
  outbound = nng_settings,
}

kinds.files = {
  fields = {
    directory = { rules.text, required = true },
    done = { rules.text, default = "done" },
    settleTime = { rules.duration(0, "1d"), default = "1s" },
    emptySettleTime = { rules.duration(0, "1d"), default = "1m" },
    pollInterval = { rules.duration("10ms", "1d"), default = "250ms" },
    include = { file_patterns.rule },
  },
  sends = function() return false end,
  inbound = function(connection, wanted)
    if wanted.name:find("^/") or ("/" .. wanted.name .. "/"):find("/%.%./") then
      rules.refuse(LOOKUP, 'expected a directory below %s, or "." for that one', connection.directory)
    end
    return wanted.destination, {
      path = wanted.name == "." and connection.directory or connection.directory .. "/" .. wanted.name,
      leastWindow = limits.window(wanted.activation, 2 * wanted.activation.maxSession),
    }
  end,
}

return kinds
