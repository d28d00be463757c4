local messages = require("moonbean.cli.messages")
local remote = require("moonbean.cli.remote")
local terminal = require("moonbean.cli.terminal")

---@type moonbean.Command
return {
  summary = "Delete the messages in a queue, or some of them.",
  description = "Messages that are being handled stay.",
  arguments = { "DESTINATION", "[ID...]" },
  options = remote.options({
    messages.SELECTOR, messages.limit("at most this many"), messages.DRY_RUN, messages.CONNECTION, messages.LOCAL,
  }),
  run = function(options, arguments)
    local host, destination = remote.open(options), table.remove(arguments, 1)
    local reply = host:call("purge", messages.choice(options, arguments, { destination = destination }))
    local verb = reply.dryRun and "would delete" or "deleted"
    host:show(reply, "%s %s from %s", verb, terminal.count(reply.count, "message"), destination)
    return nil, messages.missing(reply)
  end,
}
