-- The specs in spec/inside need the executable's own modules, so it runs them.
local Host = require("spec.support.host")
local system = require("spec.support.system")

describe("inside the executable", function()
  for name, path in pairs({
    ["JSON"] = "spec/inside/json_spec.lua",
    ["time and its zones #concurrent"] = "spec/inside/time_spec.lua",
    ["selectors"] = "spec/inside/selector_spec.lua",
    ["Java servers' activation keys"] = "spec/inside/vendor_keys_spec.lua",
    ["cryptography"] = "spec/inside/crypto_spec.lua",
    ["the test kit #concurrent"] = "spec/inside/testing_spec.lua",
    ["limits and holds #concurrent"] = "spec/inside/limits_spec.lua",
    ["the example listeners"] = "listeners",
  }) do
    it("passes the specs of " .. name, function()
      local result = system.run({ Host.executable, "test", path }, { seconds = 300 })
      assert(result.status == 0, result.stdout .. result.stderr)
      assert.matches("[1-9]%d* successes / 0 failures / 0 errors / 0 pending", result.stdout)
    end)
  end
end)
