-- What the commands that send, pick and show messages have in common.
local arguments = require("moonbean.cli.arguments")
local crypto = require("moonbean.crypto")
local failure = require("moonbean.common.failure")
local json = require("moonbean.json")
local naming = require("moonbean.native.naming")
local rules = require("moonbean.common.rules")
local tables = require("moonbean.common.tables")
local terminal = require("moonbean.cli.terminal")

local messages = {}

local RESERVED = { destination = true, ["content-length"] = true, receipt = true, transaction = true }

local function property(text, key)
  local name, value = text:match("^([^=]+)=(.*)$")
  if not name then rules.refuse(key, "expected NAME=VALUE, got %s", text) end
  if RESERVED[name] then rules.refuse(key, "%s belongs to the protocol, and cannot be a property", name) end
  return { name = name, value = value }
end

---@type moonbean.Option[]
messages.HEADER_OPTIONS = {
  { name = "property", short = "p", value = "NAME=VALUE", repeats = true, rule = property,
    help = "a property, or any header by its name in a frame; may be repeated" },
  { name = "priority", value = "N", rule = rules.integer(0, 9), help = "0 to 9 (4)" },
  { name = "ttl", value = "DURATION", rule = arguments.duration, help = "expire after this long" },
  { name = "delay", value = "DURATION", rule = arguments.duration, help = "deliver after this long" },
  { name = "group", value = "ID", help = "the JMSXGroupID" },
  { name = "correlation-id", value = "ID", help = "the correlation id" },
  { name = "content-type", value = "TYPE", help = "the body's media type" },
  { name = "dedup-id", value = "ID", help = "drop the message if one with this id was sent lately" },
}

--- The frame headers that the options ask for.
---@param destination string
---@param options table<string, any>
---@return table<string, string>
function messages.headers(destination, options)
  local headers = { destination = destination }
  local function set(name, value)
    if naming.usual_header(name) == naming.HEADER.dedupId then name = naming.HEADER.dedupId end
    if headers[name] then failure.usage("%s is given twice", name) end
    headers[name] = type(value) == "number" and ("%d"):format(value) or value
  end
  for _, each in ipairs(options.property or {}) do
    set(each.name, each.value)
  end
  for _, option in ipairs(messages.HEADER_OPTIONS) do
    local value = not option.repeats and options[option.name]
    if value then set(option.name == "group" and naming.HEADER.groupId or option.name, value) end
  end
  if options["reply-to"] then set(naming.HEADER.replyTo, options["reply-to"]) end
  return headers
end

---@type moonbean.Option
messages.SELECTOR = { name = "selector", value = "SELECTOR", rule = rules.text, help = "only messages that match" }
---@type moonbean.Option
messages.DRY_RUN = { name = "dry-run", help = "count the messages, and change nothing" }
---@type moonbean.Option
messages.CONNECTION = { name = "connection", value = "NAME", rule = rules.text,
  help = "only in this PostgreSQL connection" }
---@type moonbean.Option
messages.LOCAL = { name = "local", help = "only in the host's own store" }

---@param help string
---@return moonbean.Option
function messages.limit(help)
  return { name = "limit", value = "N", rule = rules.integer(1), help = help }
end

--- The management API's arguments for the options above and a list of ids.
---@param options table<string, any>
---@param ids string[]
---@param more table?
---@return table
function messages.choice(options, ids, more)
  local chosen = { selector = options.selector, limit = options.limit, dryRun = options["dry-run"],
    connection = options.connection, ["local"] = options["local"] }
  return tables.merged(chosen, { ids = ids[1] and ids }, more)
end

local DEFAULT_LIMIT, PAGE = 100, 1000

messages.MORE = "there may be more; raise --limit to see them"

--- Reads a route's pages, up to the query's limit. Ids set none, as one can stand for several
--- messages: a topic's message leaves a dead letter for each subscription that failed.
---@param host moonbean.Remote
---@param route string
---@param query table
---@return { messages: table[], more: boolean, missing: string[] }
function messages.fetch(host, route, query)
  local found, seen, limit = json.array(), {}, query.limit or query.ids and math.huge or DEFAULT_LIMIT
  repeat
    query.limit = math.min(PAGE, limit - #found)
    local page = host:call(route, query)
    for _, message in ipairs(page.messages) do
      found[#found + 1], seen[message.id], seen[message.letterId or message.id] = message, true, true
    end
    query.cursor = page.cursor
  until not query.cursor or #found >= limit
  local missing = json.array()
  for _, id in ipairs(not query.cursor and query.ids or {}) do
    if not seen[id] then missing[#missing + 1] = id end
  end
  return { messages = found, more = query.cursor ~= nil, missing = missing }
end

--- The error for ids that were asked for and not found, if there were any.
---@param reply table
---@return string?
function messages.missing(reply)
  return (reply.missing or {})[1] and "not found: " .. table.concat(reply.missing, ", ")
end

--- The body of a message from the management API.
---@param message table
---@return string
function messages.body(message)
  return message.body or crypto.fromBase64(message.bodyBase64) or ""
end

--- Prints a MESSAGE frame: its body, or one line of JSON.
---@param frame moonbean.Frame
---@param as_json boolean?
function messages.print_frame(frame, as_json)
  if not as_json then return terminal.body(frame.body) end
  local headers = tables.merged(frame.headers)
  headers.ack, headers.subscription, headers["content-length"] = nil, nil, nil
  local is_text = pcall(json.encode, frame.body)
  terminal.json({
    headers = headers,
    body = is_text and frame.body or nil,
    bodyBase64 = not is_text and crypto.base64(frame.body) or nil,
  }, true)
end

return messages
