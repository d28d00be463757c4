local testing = require("moonbean.testing")

describe("the payment saga", function()
  local host

  local function tell(step)
    host:send("payments", { id = "p-1", cents = 4200 }, { type = step })
  end

  local function state()
    return host:value("SELECT state FROM payments")
  end

  before_each(function()
    host = testing.start("payment_saga")
    tell("start")
  end)

  it("asks the gateway once", function()
    tell("start")
    local charges = host:messages("gateway.charges")
    assert.equal(1, #charges)
    assert.equal("payments", charges[1].replyTo)
  end)

  for step, outcome in pairs({ charged = "paid", declined = "declined" }) do
    it("stays " .. outcome .. " through a second answer and the timeout", function()
      tell(step)
      tell(step)
      host:advance("1h")
      assert.equal(outcome, state())
      assert.equal(1, #host:messages("/topic/payments." .. outcome))
      assert.same({}, host:messages("payments"))
    end)
  end

  it("expires after 15 minutes, and refunds a charge that comes later", function()
    host:advance("14m")
    assert.equal("pending", state())
    host:advance("1m")
    assert.equal("expired", state())
    tell("charged")
    tell("charged")
    assert.equal("refunded", state())
    assert.equal(1, #host:messages("gateway.refunds"))
  end)

  it("leaves a charge that it cannot explain to a person", function()
    host:send("payments", { id = "p-2" }, { type = "charged" })
    assert.matches("unknown", host:deadLetters()[1].reason)
  end)
end)
