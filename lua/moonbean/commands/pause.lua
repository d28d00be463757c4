local remote = require("moonbean.cli.remote")

---@type moonbean.Command
return {
  summary = "Stop giving messages to a listener.",
  description = "Running handlers finish, and messages go on arriving. The pause lasts through reloads and restarts.",
  arguments = { "LISTENER" },
  options = remote.options(),
  run = function(options, arguments)
    local host = remote.open(options)
    host:show(host:call("pause", { listener = arguments[1] }), "paused %s", arguments[1])
  end,
}
