-- Records the payments that Stripe announces. The host has checked each signature before storing
-- anything: conf/examples.lua has the webhook.
local money = require("money")

---@type moonbean.MessageListener
return {
  activationConfig = { destinationLookup = "stripe" },

  migrations = {
    ["001_stripe_payments"] = "CREATE TABLE stripe_payments (id TEXT PRIMARY KEY, amount TEXT)",
  },

  onMessage = function(message, ctx)
    local event = message:json()
    if event.type ~= "payment_intent.succeeded" then return end
    local payment = event.data.object
    local amount = money.text(payment.amount, payment.currency)
    -- Stripe repeats an event for longer than the host remembers it.
    if ctx.db:exec("INSERT INTO stripe_payments VALUES (?, ?) ON CONFLICT DO NOTHING", payment.id, amount) == 1 then
      ctx.log:info("paid", { id = payment.id, amount = amount })
    end
  end,
}
