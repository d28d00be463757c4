local remote = require("moonbean.cli.remote")
local terminal = require("moonbean.cli.terminal")

---@type moonbean.Command
return {
  summary = "Retry a destination's failed and snoozed messages now.",
  description = "It also ends its listeners' back-offs, and has an open circuit breaker try a message."
    .. " A pause and a rateLimit still apply. For a topic it covers the subscriptions to that name.",
  arguments = { "DESTINATION" },
  options = remote.options(),
  run = function(options, arguments)
    local host = remote.open(options)
    local reply = host:call("retry-now", { destination = arguments[1] })
    host:show(reply, "brought forward %s in %s", terminal.count(reply.count, "message"), arguments[1])
  end,
}
