local Host = require("spec.support.host")
local stomp = require("spec.support.stomp")
local system = require("spec.support.system")

local COMMANDS = {
  sh = function(path) return { "sh", path } end,
  python = function(path) return { "/usr/bin/python3", path } end,
  js = function(path) return { "node", path } end,
  c = function(path)
    local result = system.run({ "cc", "-Wall", "-Werror", path, "-o", path .. ".out", "-lnng" })
    assert.equal(0, result.status, result.stderr)
    return { path .. ".out" }
  end,
}

describe("the producer in docs/protocol.md", function()
  for language, command in pairs(COMMANDS) do
    it("sends an order: " .. language, function()
      local host = Host.start()
      local source = assert(system.read("docs/protocol.md"):match("```" .. language .. "\n(.-)```"))
      local moved, count = source:gsub("%d%d%d%d+", { ["7470"] = host.nng_port, ["61613"] = host.stomp_port })
      assert(count > 0 and moved ~= source, "the example names no port")
      local result = system.run(command(host:write("producer." .. language, moved)))
      assert.equal(0, result.status, result.stderr)
      assert.equal(1, host:depth("orders"))
      local order = stomp.connect(host):subscribe("orders"):message()
      assert.same({ '{"id":1}', "EU" }, { order.body, order.headers.region })
    end)
  end
end)
