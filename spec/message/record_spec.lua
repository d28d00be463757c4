local Host = require("spec.support.host")
local program = require("spec.support.program")
local scale = require("spec.torture.scale")
local system = require("spec.support.system")

local TOOL = Host.executable:match("^(.*)/") .. "/spec/message/record-properties"

describe("the stored record", function()
  for property, meaning in pairs({
    copies = "keeps every field, type and byte through a dead letter and its retry",
    names = "has a destination that reads back as itself, and is where a consumer of the same spelling looks",
    damage = "loses one message to any flipped bit, and all to being read in another place",
  }) do
    it(meaning, function()
      assert.equal("ok\n", program.output(system.run({ TOOL, property, tostring(scale.seed) })))
    end)
  end
end)
