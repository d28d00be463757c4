local Host = require("spec.support.host")
local system = require("spec.support.system")

describe("the cluster demo", function()
  it("destroys a host under load, and shows each order and the dead letter once", function()
    local result = system.run({ "scripts/demo-cluster" }, {
      env = { MOONBEAN_BIN = Host.executable, PGHOST = "/nonexistent", PGPORT = "1" },
      seconds = 240,
    })
    assert(result.status == 0, result.stdout .. result.stderr)
    assert.is_true(tonumber(result.stdout:match("%$ kill %-9 .-\n(%d+) orders are in")) < 60000)
    assert.matches("\n 60000 | +60000 | 6000000\n", result.stdout)
    assert.matches("%$ moonbean dlq list\n[^\n]*\n +1 [^\n]*an order needs an id\n$", result.stdout)
  end)
end)
