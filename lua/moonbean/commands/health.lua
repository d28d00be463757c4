local readiness = require("moonbean.host.readiness")
local remote = require("moonbean.cli.remote")

---@type moonbean.Command
return {
  summary = "Succeed if the host is alive and its database takes messages, for health checks.",
  options = remote.options({ { name = "ready", help = "succeed only once every listener has loaded" } }),
  run = function(options)
    local host = remote.open(options)
    local status, body = host:request("/readyz")
    if status == 503 and not options.ready and not body:find(readiness.REFUSING, 1, true) then
      status, body = host:request("/healthz")
    end
    if status ~= 200 then return nil, ("the host answered %d: %s"):format(status, body:sub(1, 500):match("[^\n]*")) end
    host:show({ ok = true }, "ok")
  end,
}
