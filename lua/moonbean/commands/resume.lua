local remote = require("moonbean.cli.remote")

---@type moonbean.Command
return {
  summary = "Give messages to a paused listener again.",
  description = "It also overrides deliveryActive = false, through reloads and restarts.",
  arguments = { "LISTENER" },
  options = remote.options(),
  run = function(options, arguments)
    local host = remote.open(options)
    host:show(host:call("resume", { listener = arguments[1] }), "resumed %s", arguments[1])
  end,
}
