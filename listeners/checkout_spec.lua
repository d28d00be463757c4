local testing = require("moonbean.testing")

describe("the checkout listener", function()
  it("charges once, however often the booking fails", function()
    local host = testing.start("checkout", {
      settings = { gatewayUrl = "https://gateway.example/", carrierUrl = "https://carrier.example/" },
    })
    local charges, carrier_status = 0, 503
    host:fakeHttp(function(request)
      if request.url:find("carrier") then return { status = carrier_status, body = '{"id": "parcel-1"}' } end
      charges = charges + 1
      return { body = ('{"id": "charge-%d"}'):format(charges) }
    end)
    host:send("checkouts", { id = "c-1", cents = 4200 })
    host:advance("10s")
    assert.is_true(host:listener("checkout").failed > 1)
    carrier_status = 201
    host:advance("1m")
    assert.same({ id = "c-1", charge = "charge-1", parcel = "parcel-1" }, host:row("SELECT * FROM checkouts"))
    assert.equal(1, charges)
  end)
end)
