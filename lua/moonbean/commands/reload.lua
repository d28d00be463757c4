local remote = require("moonbean.cli.remote")
local terminal = require("moonbean.cli.terminal")

---@type moonbean.Command
return {
  summary = "Reload the listeners and the configuration, and report each result.",
  description = "It does what SIGHUP does, and fails if anything failed to load.",
  options = remote.options(),
  run = function(options)
    local host = remote.open(options)
    local reply = host:call("reload", {})
    host:show(reply, terminal.listeners)
    return reply.ok and 0 or 1
  end,
}
