local Host = require("spec.support.host")
local curl = require("spec.support.curl")
local system = require("spec.support.system")

local REJECTING = [[return {
  activationConfig = { destinationLookup = "orders" },
  onMessage = function(message, ctx)
    local mended = io.open("mended")
    if mended then return mended:close() end
    ctx:reject("order " .. message.body .. " is unknown")
  end,
}]]

describe("/metrics", function()
  it("passes promtool, with odd names, a broken listener and a connection", function()
    local host = Host.start({
      listeners = {
        orders = REJECTING,
        news = 'return { activationConfig = { destinationLookup = "/topic/news" }, onMessage = function() end }',
      },
      config = {
        destinations = { bounded = { maxDepth = 5 } },
        connections = { outside = { adapter = "stomp", url = "tcp://127.0.0.1:" .. system.free_port() } },
      },
    })
    host:send_all({ { "orders", "1" }, { 'a"b\\n{é}', "x" }, { "/topic/news", "x" } })
    host:write_listener("broken \255", "return {")
    host:reload()
    local text = curl.request(host.http_url .. "/metrics").body
    assert.matches('\nmoonbean_connection_up{connection="outside"', text, 1, true)
    local result = system.run({ "promtool", "check", "metrics" }, { stdin = text })
    assert.same({ status = 0, stdout = "", stderr = "" }, result)
  end)
end)

describe("50,000 dead letters, each with a reason of its own,", function()
  it("are listed and retried while the host goes on serving", function()
    local host, lines = Host.start({ listeners = { orders = REJECTING } }), {}
    for index = 1, 50000 do
      lines[index] = index
    end
    local batch = { body = table.concat(lines, "\n"), headers = { "Content-Type: application/jsonl" } }
    assert.equal(50000, curl.request(host.http_url .. "/queue/orders", batch).json.count)
    host:eventually(function() return host:depth("DLQ.orders") == 50000 end, 120)
    local list = curl.api(host, "dlq/list")
    assert.same({ 50000, 100, 49900 }, { list.count, #list.groups, list.others })
    host:write("mended", "")
    local retry = curl.connect(host.http_port, curl.post_text("/api/dlq/retry?all=true", ""))
    host:eventually(function()
      assert.equal(202, (host:request("POST", "/queue/other", "x")))
      return host:listener("orders").acknowledged == 50000
    end, 120)
    assert.same({ 50000, 0 }, { curl.receive(retry).json.count, host:depth("DLQ.orders") })
  end)
end)
