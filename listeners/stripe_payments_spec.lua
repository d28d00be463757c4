local testing = require("moonbean.testing")

describe("the Stripe listener", function()
  local function event(type, id, amount, currency)
    return { type = type, data = { object = { id = id, amount = amount, currency = currency } } }
  end

  it("records each payment once, and passes over other events", function()
    local host = testing.start("stripe_payments")
    host:send("stripe", event("payment_intent.succeeded", "pi_1", 1250, "eur"))
    host:send("stripe", event("payment_intent.succeeded", "pi_1", 1250, "eur"))
    host:send("stripe", event("payment_intent.created", "pi_2", 900, "eur"))
    host:send("stripe", event("payment_intent.succeeded", "pi_3", 500, "jpy"))
    assert.same({ { id = "pi_1", amount = "12.50 EUR" }, { id = "pi_3", amount = "500 JPY" } },
      host:query("SELECT * FROM stripe_payments ORDER BY id"))
  end)
end)
