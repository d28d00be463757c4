local testing = require("moonbean.testing")

describe("the orders listener", function()
  local host
  local order = { id = 7, customer = "Atelier Nord", amount = 12.5 }

  before_each(function()
    host = testing.start("orders")
  end)

  it("records an order, announces it and asks for its confirmation", function()
    host:send("orders", order)
    assert.same({ { id = 7, customer = "Atelier Nord", amount = 12.5, status = "placed" } },
      host:query("SELECT * FROM orders"))
    assert.same(order, host:messages("/topic/orders.placed")[1]:json())
    assert.same({ id = 7 }, host:messages("order-confirmations")[1]:json())
  end)

  it("acts once on an order that is sent twice", function()
    host:send("orders", order)
    host:send("orders", order)
    assert.equal(1, #host:messages("/topic/orders.placed"))
    assert.equal(2, host:listener("orders").acknowledged)
  end)

  it("holds a cancellation back until its order has come", function()
    host:send("orders", { id = 7, cancelled = true })
    host:send("orders", order)
    host:advance("1m")
    assert.equal("cancelled", host:value("SELECT status FROM orders"))
    host:send("orders", { id = 7, cancelled = true })
    assert.same({}, host:messages("orders"))
    assert.same({}, host:deadLetters())
  end)

  it("rejects at once what can never succeed", function()
    host:send("orders", { id = 8, customer = "Atelier Nord", amount = -1 })
    host:send("orders", "not JSON")
    local letters = host:deadLetters()
    assert.matches("an order needs a positive amount", letters[1].reason)
    assert.matches("invalid JSON", letters[2].reason)
    assert.equal(0, host:listener("orders").failed)
  end)
end)
