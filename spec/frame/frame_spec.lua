local Host = require("spec.support.host")
local system = require("spec.support.system")

local TOOL = Host.executable:match("^(.*)/") .. "/spec/frame/frame-properties"

local function holds(property, seed)
  local result = system.run({ TOOL, property, tostring(seed) })
  assert.equal("ok\n", result.stdout, ("seed %d: %s"):format(seed, result.stderr))
end

describe("the frame codec", function()
  it("reads back what it wrote, in every version, however the input is split", function()
    for seed = 1, 2 do holds("round-trip", seed) end
  end)

  it("judges damaged and oversized input alike, however it is split", function()
    for seed = 1, 2 do holds("damage", seed) end
  end)

  it("takes a large frame a byte at a time without scanning it again", function()
    holds("trickle", 1)
  end)
end)
