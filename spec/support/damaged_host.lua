local Host = require("spec.support.host")
local system = require("spec.support.system")

local damage = {}

--- A running host that has found one flipped byte in a message of this queue.
function damage.host_with_damaged_message(queue)
  local host = Host.start()
  host:send(queue, "amount=1000")
  host:stop()
  local file = assert(io.open(host.db, "r+b"))
  assert(file:seek("set", assert(system.read(host.db):find("=1000", 1, true))) and file:write("9"))
  assert(file:close())
  host:restart():json({ "browse", queue })
  host:eventually(function() return host:depth("DLQ.moonbean_damaged") == 1 end)
  return host
end

return damage
