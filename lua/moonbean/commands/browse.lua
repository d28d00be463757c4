local json = require("moonbean.json")
local messages = require("moonbean.cli.messages")
local process = require("moonbean.native.process")
local remote = require("moonbean.cli.remote")
local tables = require("moonbean.common.tables")
local terminal = require("moonbean.cli.terminal")
local units = require("moonbean.common.units")

local PREVIEW_BYTES = 256

local function properties(message)
  local pairs_shown = {}
  for name, value in tables.sorted(message.properties) do
    pairs_shown[#pairs_shown + 1] = name .. "=" .. (type(value) == "string" and value or json.encode(value))
  end
  return pairs_shown[1] and table.concat(pairs_shown, " ")
end

local function show(reply)
  if not reply.messages[1] then return terminal.print("no messages") end
  local now_ms = process.wall_ms()
  terminal.table({
    { "ID", "id" },
    { "LETTER", "letterId", optional = true },
    { "CONNECTION", "connection", optional = true },
    { "AGE", function(message) return units.show_duration(math.max(0, now_ms - message.timestamp)) end },
    { "STATE", "state" },
    { "PRIORITY", "priority" },
    { "ATTEMPTS", "deliveryCount", optional = true },
    { "GROUP", "groupId", optional = true, width = 20 },
    { "PROPERTIES", properties, optional = true, width = 40 },
    { "BODY", messages.body, width = 60 },
  }, reply.messages)
  if reply.more then terminal.complain(messages.MORE) end
end

---@type moonbean.Command
return {
  summary = "List the messages in a queue, without taking them.",
  description = "They come in the order of delivery. --json gives whole bodies and every header.",
  arguments = { "DESTINATION", "[ID...]" },
  options = remote.options({
    messages.SELECTOR, messages.limit("at most this many (100)"), messages.CONNECTION, messages.LOCAL,
  }),
  run = function(options, arguments)
    local host, destination = remote.open(options), table.remove(arguments, 1)
    local wanted = { destination = destination, bodyLimit = not options.json and PREVIEW_BYTES or nil }
    local reply = messages.fetch(host, "browse", messages.choice(options, arguments, wanted))
    host:show(reply, show)
    return nil, messages.missing(reply)
  end,
}
