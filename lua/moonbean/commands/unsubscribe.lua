local messages = require("moonbean.cli.messages")
local remote = require("moonbean.cli.remote")
local terminal = require("moonbean.cli.terminal")

---@type moonbean.Command
return {
  summary = "Delete a durable subscription and the messages that it holds.",
  description = "It must have no consumer. moonbean status lists those as orphans.",
  arguments = { "SUBSCRIPTION" },
  options = remote.options({ messages.CONNECTION, messages.LOCAL }),
  run = function(options, arguments)
    local host = remote.open(options)
    local reply = host:call("unsubscribe", messages.choice(options, {}, { name = arguments[1] }))
    host:show(reply, "deleted the subscription %s and its %s", reply.name, terminal.count(reply.count, "message"))
  end,
}
