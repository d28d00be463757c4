-- Takes a payment through a gateway that answers late, twice or never. The steps are in
-- lib/payment_steps.lua. Begin by sending `{"id": "p-1", "cents": 4200}` with the type `start`.
local steps = require("payment_steps")

---@type moonbean.MessageListener
return {
  activationConfig = { destinationLookup = "payments" },

  migrations = {
    ["001_payments"] = "CREATE TABLE payments (id TEXT PRIMARY KEY, cents INTEGER NOT NULL, state TEXT NOT NULL)",
  },

  onMessage = function(message, ctx)
    local step, payment = steps[message.type], message:json()
    if not step then return ctx:reject("the type must be start, charged, declined or timeout") end
    if type(payment) ~= "table" or type(payment.id) ~= "string" then return ctx:reject("a payment needs an id") end
    step(payment, ctx)
  end,
}
