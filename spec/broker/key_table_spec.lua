local Host = require("spec.support.host")
local program = require("spec.support.program")
local scale = require("spec.torture.scale")
local system = require("spec.support.system")

local TOOL = Host.executable:match("^(.*)/") .. "/spec/broker/key-table-model"

describe("the table of a listener's keys", function()
  it("keeps every entry that is in use as it grows, empties and grows again", function()
    assert.equal("ok\n", program.output(system.run({ TOOL, tostring(scale.seed) })))
  end)
end)
