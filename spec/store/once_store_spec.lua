local Host = require("spec.support.host")
local system = require("spec.support.system")

local LISTENER = [[return {
  activationConfig = { destinationLookup = "in" },
  migrations = { firsts = "CREATE TABLE firsts (key)" },
  onMessage = function(message, ctx)
    if not ctx:once(message.body, message.properties.keep) then return end
    ctx.db:exec("INSERT INTO firsts VALUES (?)", message.body)
  end,
}]]

describe("the keys of ctx:once", function()
  it("are cleaned away after they expire, and the others stay", function()
    local host = Host.start({ listeners = { firsts = LISTENER } })
    local function claim(prefix, keep)
      local messages = {}
      for n = 1, 500 do
        messages[n] = { "in", prefix .. n, { keep = keep } }
      end
      host:send_all(messages)
      host:eventually(function() return host:depth("in") == 0 end)
      return host:value("SELECT count(*) FROM firsts")
    end
    assert.equal(500, claim("lasting\0"))
    assert.equal(1000, claim("brief", "20ms"))
    system.sleep(0.03)
    assert.equal(1500, claim("brief", "20ms"))
    system.sleep(0.03)
    assert.equal(2000, claim("hour", "1h"))
    assert.equal(2000, claim("lasting\0"))
    assert.equal(1000, host:value("SELECT count(*) FROM moonbean_once"))
  end)
end)
