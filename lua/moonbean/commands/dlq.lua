local failure = require("moonbean.common.failure")
local json = require("moonbean.json")
local messages = require("moonbean.cli.messages")
local remote = require("moonbean.cli.remote")
local tables = require("moonbean.common.tables")
local terminal = require("moonbean.cli.terminal")

local function list(reply)
  if not reply.groups[1] then return terminal.print("no dead letters") end
  terminal.table({
    { "COUNT", "count" },
    { "QUEUE", "queue" },
    { "CONNECTION", "connection", optional = true },
    { "LISTENER", "listener" },
    { "LAST", function(group) return group.lastTime and terminal.time(group.lastTime) end },
    { "EXAMPLE", function(group) return group.ids[1] end },
    { "ITS LETTER", function(group) return group.letterIds[1] end },
    { "REASON", "reason", width = 200 },
  }, reply.groups)
  if reply.others > 0 then terminal.print("and %d with other reasons", reply.others) end
end

local function field(name, value)
  if value == nil then return end
  value = type(value) == "string" and value or json.encode(value)
  terminal.write("  ", terminal.block(("%-20s %s"):format(name:gsub("%c", "?"), value), (" "):rep(23)), "\n")
end

local function show(reply)
  if not reply.messages[1] and not reply.missing[1] then terminal.print("no dead letters") end
  for index, message in ipairs(reply.messages) do
    local properties = tables.merged(message.properties)
    local trace = properties.deadLetterTrace
    properties.deadLetterTrace = nil
    if tonumber(properties.deadLetterTime) then
      properties.deadLetterTime = terminal.time(properties.deadLetterTime + 0)
    end
    terminal.print(index > 1 and "\n%s" or "%s", message.id)
    field("letterId", message.letterId)
    field("queue", message.queue)
    field("connection", message.connection)
    field("timestamp", terminal.time(message.timestamp))
    for _, name in ipairs({ "priority", "correlationId", "replyTo", "type", "contentType", "groupId" }) do
      field(name, message[name])
    end
    for name, value in tables.sorted(properties) do
      field(name, value)
    end
    field("body", messages.body(message))
    field("deadLetterTrace", trace ~= "" and trace or nil)
  end
  if reply.more then terminal.complain(messages.MORE) end
end

local SKIPPED = "%s cannot be retried: damaged, malformed, or from a subscription that is gone"

local function changed(done, planned)
  return function(reply)
    terminal.print("%s %s", reply.dryRun and planned or done, terminal.count(reply.count, "dead letter"))
    if reply.skipped then terminal.complain(SKIPPED:format(terminal.count(reply.skipped, "dead letter"))) end
  end
end

local ACTIONS = {
  list = { show = list },
  show = { show = show },
  retry = { show = changed("retried", "would retry"), changes = true },
  drop = { show = changed("dropped", "would drop"), changes = true },
}

---@type moonbean.Command
return {
  summary = "List, show, retry or drop dead letters.",
  description = [[
list groups them by reason. show prints them whole, with their tracebacks. retry sends them back to
the queue or subscription where they failed, with their attempts reset. drop deletes them.

retry and drop need IDs, --selector or --all. A letter's own id (DL:...) means that letter alone. A
message's id (ID:...) means all its letters: a topic's message leaves one for each subscription that
failed. A selector can test deadLetterReason, deadLetterListener, deadLetterTime and
originalDestination.]],
  arguments = { "list|show|retry|drop", "[ID...]" },
  options = remote.options({
    messages.SELECTOR,
    { name = "all", help = "every dead letter" },
    { name = "queue", value = "QUEUE", help = "only this dead-letter queue" },
    messages.limit("at most this many messages or, for list, groups"),
    messages.DRY_RUN,
    messages.CONNECTION,
    messages.LOCAL,
  }),
  run = function(options, ids)
    local name = table.remove(ids, 1)
    local action = ACTIONS[name]
    if not action then failure.usage("expected list, show, retry or drop, got %s", name) end
    local ways = (ids[1] and 1 or 0) + (options.selector and 1 or 0) + (options.all and 1 or 0)
    if ways > 1 or (action.changes and ways == 0) then failure.usage("give one of IDs, --selector and --all") end
    if not action.changes then options.all, options["dry-run"] = nil, nil end
    local host = remote.open(options)
    local route, query = "dlq/" .. name, messages.choice(options, ids, { queue = options.queue, all = options.all })
    local reply = name == "show" and messages.fetch(host, route, query) or host:call(route, query)
    host:show(reply, action.show)
    return ids[1] and reply.skipped and 1 or nil, messages.missing(reply)
  end,
}
