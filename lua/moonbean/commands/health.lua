local remote = require("moonbean.remote")

---@type moonbean.Command
return {
  summary = "Succeed if the host is alive, for health checks.",
  options = remote.options({ { name = "ready", help = "succeed only once every listener has loaded" } }),
  run = function(options)
    local host = remote.open(options)
    local status, body = host:request(options.ready and "/readyz" or "/healthz")
    if status ~= 200 then return nil, ("the host answered %d: %s"):format(status, body:sub(1, 500):match("[^\n]*")) end
    host:show({ ok = true }, "ok")
  end,
}
