local Host = require("spec.support.host")
local certificates = require("spec.support.certificates")
local system = require("spec.support.system")

local TOKEN = "a-token:with-a-colon"
local ECHO = [[return {
  activationConfig = { destinationLookup = "echo" },
  onMessage = function(message, ctx) ctx:reply(message.body:upper()) end,
}]]

describe("python3-stomp", function()
  for version, secure in pairs({ ["1.0"] = false, ["1.1"] = false, ["1.2"] = true }) do
    it(("sends, consumes and requests in version %s%s"):format(version, secure and " over TLS" or ""), function()
      local pair = secure and certificates.new() or nil
      local host = Host.start({
        listeners = { echo = ECHO },
        env = { MOONBEAN_TOKEN = TOKEN },
        config = { tls = pair },
        schemes = { stomp = pair and "tls+tcp" },
      })
      local result = system.run({
        "/usr/bin/python3", "spec/protocols/stomp_session.py", tostring(host.stomp_port), version, TOKEN,
        pair and pair.certificate,
      })
      assert.equal(0, result.status, result.stderr)
      for queue, body in pairs({ ["python" .. version] = "small", ["python" .. version .. ".done"] = "committed" }) do
        local left = select(2, host:request("GET", "/api/browse?destination=" .. queue))
        assert.same({ 1, body }, { host:depth(queue), left:match('"body":"(%a+)"') })
      end
    end)
  end
end)
