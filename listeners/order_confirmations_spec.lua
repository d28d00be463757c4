local testing = require("moonbean.testing")

describe("the confirmations listener", function()
  local host, status

  before_each(function()
    host = testing.start({ "orders", "order_confirmations" }, { settings = { mailerUrl = "https://mail.example/" } })
    host:fakeHttp(function() return { status = status } end)
  end)

  local function place_order()
    host:send("orders", { id = 7, customer = "Atelier Nord", amount = 12.5 })
  end

  it("mails each order once, however often it is asked to", function()
    status = 202
    place_order()
    host:send("order-confirmations", { id = 7 })
    assert.equal(1, #host.requests)
    assert.equal("order-7", host.requests[1].headers["idempotency-key"])
  end)

  for _, refusal in ipairs({ 429, 503 }) do
    it("tries again after a " .. refusal, function()
      status = refusal
      place_order()
      assert.equal(0, host:value("SELECT sent FROM order_confirmations"))
      status = 202
      host:advance("2m")
      assert.equal(1, host:value("SELECT sent FROM order_confirmations"))
    end)
  end
end)
