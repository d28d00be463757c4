local system = require("spec.support.system")
local Host = require("spec.support.host")

describe("the demo", function()
  it("shows committed rows, one redelivery and one dead letter, whatever the user's variables", function()
    local result = system.run({ "scripts/demo" }, {
      env = { MOONBEAN_BIN = Host.executable, MOONBEAN_CONF = "/nonexistent.lua" },
      seconds = 90,
    })
    assert(result.status == 0, result.stdout .. result.stderr)
    local rows = {}
    for id, status in result.stdout:gmatch("│ (%d+) │[^\n]+ (%a+) +│\n") do
      rows[#rows + 1] = id .. " " .. status
    end
    assert.same({ "1001 placed", "1002 placed", "1003 cancelled", "1005 placed" }, rows)
    assert.equal(1, select(2, result.stdout:gsub("will be retried[^\n]*has not arrived yet", "")))
    assert.matches("%$ moonbean dlq list\n.-1 [^\n]*an order needs a positive amount", result.stdout)
  end)
end)
