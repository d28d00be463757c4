local arguments = require("moonbean.cli.arguments")
local failure = require("moonbean.common.failure")
local input = require("moonbean.cli.input")
local messages = require("moonbean.cli.messages")
local naming = require("moonbean.native.naming")
local remote = require("moonbean.cli.remote")
local tables = require("moonbean.common.tables")
local units = require("moonbean.common.units")

---@type moonbean.Command
return {
  summary = "Send a message, and print the reply.",
  description = [[
With no BODY, standard input is the body. A request that gets no reply in time still waits to be
handled, unless it has a --ttl. --url may also be the host's STOMP address.]],
  arguments = { "DESTINATION", "[BODY]" },
  options = remote.options(tables.joined({
    { name = "timeout", value = "DURATION", rule = arguments.duration, help = "how long to wait for the reply (30s)" },
  }, messages.HEADER_OPTIONS)),
  run = function(options, given)
    local headers, timeout_ms = messages.headers(given[1], options), options.timeout or 30000
    if headers[naming.HEADER.replyTo] then failure.usage("a request makes its own reply-to") end
    headers[naming.HEADER.replyTo] = "/temp-queue/reply"
    local host = remote.open(options)
    local session = host:session()
    session:write("SEND", headers, given[2] or input.body(host.body_limit))
    local reply = failure.must(session:read(timeout_ms))
    session:close()
    if not reply then return nil, "no reply within " .. units.show_duration(timeout_ms) end
    if reply.command ~= "MESSAGE" then return nil, "expected a reply, got a " .. reply.command .. " frame" end
    messages.print_frame(reply, options.json)
  end,
}
