local remote = require("moonbean.cli.remote")

---@type moonbean.Command
return {
  summary = "Give a listener fresh instances of the script that it is running.",
  description = "Running handlers first finish, or are stopped at their timeout. It lifts a hold, but not a pause.",
  arguments = { "LISTENER" },
  options = remote.options(),
  run = function(options, arguments)
    local host = remote.open(options)
    host:show(host:call("restart", { listener = arguments[1] }), "restarted %s", arguments[1])
  end,
}
