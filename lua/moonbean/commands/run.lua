local config = require("moonbean.host.config")

---@type moonbean.Command
return {
  summary = "Run the host.",
  description = [[
SIGHUP reloads the listeners and the configuration. SIGTERM or SIGINT stops intake, lets running
handlers finish, and exits. The log goes to standard error.]],
  options = config.options(
    "conf", "listeners", "db", "nng", "stomp", "http", "webhook-url", "watch", "token-file", "log-level", "log-format"
  ),
  run = function(options) return require("moonbean.host.main").run(options) end,
}
