-- Records orders. The listener only parses and checks; the work is in lib/order_service.lua.
local service = require("order_service")

---@type moonbean.MessageListener
return {
  activationConfig = {
    destinationLookup = "java:/jms/queue/orders",
    destinationType = "jakarta.jms.Queue",
  },

  migrations = service.migrations,

  onMessage = function(message, ctx)
    local order = message:json()
    local problem = service.check(order)
    if problem then return ctx:reject(problem) end
    service.process(order, ctx)
  end,
}
