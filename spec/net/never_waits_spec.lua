local Host = require("spec.support.host")
local stomp = require("spec.support.stomp")
local system = require("spec.support.system")

-- Far longer than an answer takes. Whatever would block the host lasts until the spec ends it.
local PATIENCE_SECONDS = 10

local function assert_answers(host)
  local client = stomp.open(host)
  client:write("CONNECT", { ["accept-version"] = "1.2" })
  client:expect("CONNECTED", PATIENCE_SECONDS)
  client:close()
  assert.equal(200, (host:request("GET", "/healthz")))
end

describe("the network thread #concurrent", function()
  it("serves others while a durable UNSUBSCRIBE waits for another program's write lock", function()
    local host = Host.start()
    local durable = { id = "news", ["durable-subscription-name"] = "reader" }
    local client = stomp.connect(host):subscribe("/topic/news", durable)
    local holder = system.spawn({ "sqlite3", "-cmd", ".timeout 20000", host.db }, {
      stdin = "BEGIN IMMEDIATE;\n.shell echo held; sleep 60\n",
    })
    host:eventually(function() return holder:stdout():find("held") end)
    -- This send's commit takes the writer, and waits with it for the lock.
    local producer = stomp.connect(host)
    producer:write("SEND", { destination = "orders", receipt = "sent" }, "x")
    assert.is_nil((producer:read(0.2)))

    durable.receipt = "deleted"
    client:write("UNSUBSCRIBE", durable)
    assert.is_nil((client:read(0.2)))
    assert_answers(host)

    holder:kill()
    assert.equal("deleted", client:expect("RECEIPT").headers["receipt-id"])
    assert.equal("sent", producer:expect("RECEIPT").headers["receipt-id"])
    host:kill()
    assert.is_nil(host:restart():destination("/subscription/reader"))
  end)
end)
