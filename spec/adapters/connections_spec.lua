local Host = require("spec.support.host")
local common = require("spec.brokers.common")
local system = require("spec.support.system")

describe("connections", function()
  local function refusal(connection, activation)
    local host = Host.new({
      config = { connections = { outside = connection } },
      listeners = { orders = activation and common.listener(activation) },
    })
    local result = host:command({ "check", "--conf", "moonbean.lua" })
    assert.not_equal(0, result.status)
    return result.stdout .. result.stderr
  end

  local STOMP_URL = "tcp://127.0.0.1:1"

  for expected, connection in pairs({
    ["connections.outside.adapter: expected files, kafka, nats, nng, postgres or stomp"] = { adapter = "amqp" },
    ["connections.outside.url: is required"] = { adapter = "stomp" },
    ["connections.outside.url: expected a URL such as"] = { adapter = "stomp", url = "http://127.0.0.1" },
    ["connections.outside.pasword: unknown key"] = { adapter = "stomp", url = STOMP_URL, pasword = "sesame" },
    ["connections.outside.url: must not hold credentials"] = { adapter = "stomp", url = "tcp://me:sesame@127.0.0.1" },
    ["connections.outside.password: expected one line"] = { adapter = "stomp", url = STOMP_URL, password = "sesame\n" },
    ["needs either url, to dial, or listen"] = { adapter = "nng", socket = "pull" },
    ["connections.outside.listen: is beyond loopback"] = { adapter = "nng", socket = "pull", listen = "tcp://*:1" },
    ["needs both certificate and key"] = { adapter = "nng", socket = "push", url = STOMP_URL, tls = { key = "k" } },
  }) do
    it("refuses with: " .. expected, function()
      local text = refusal(connection)
      assert.matches(expected, text, 1, true)
      assert.not_matches("sesame", text)
    end)
  end

  it("refuses a listener that its connection cannot serve", function()
    assert.matches("has no connection outside", refusal(nil, { destinationLookup = "a" }))
    assert.matches("a push socket only sends",
      refusal({ adapter = "nng", socket = "push", url = STOMP_URL }, { destinationLookup = "a" }))
    assert.matches("messageSelector: would discard",
      refusal({ adapter = "nng", socket = "pull", url = STOMP_URL },
        { destinationLookup = "a", messageSelector = "b" }))
    assert.matches("expected a directory below",
      refusal({ adapter = "files", directory = "in" }, { destinationLookup = "../a" }))
  end)

  it("delay only their own traffic while down, and follow a reload #concurrent", function()
    local function config(url)
      return { connections = { outside = { adapter = "stomp", url = url } } }
    end
    local host = Host.start({
      config = config("tcp://127.0.0.1:" .. system.free_port()),
      listeners = { forwarder = [[return {
        activationConfig = { destinationLookup = "local", maxSession = 1 },
        onMessage = function(message, ctx)
          -- These properties must not become the broker's settings.
          ctx:send("orders", message.body, { connection = "outside", properties = { delay = 3600000, ttl = 1 } })
          ctx:send("copies", message.body)
        end,
      }]] },
    })
    host:send_all({ { "local", "1" }, { "local", "2" }, { "local", "3" } })
    host:eventually(function() return host:depth("copies") == 3 and host:depth("/outbound/outside") == 3 end)
    common.await_state(host, "outbound", "disconnected", "refused")
    assert.matches("disconnected", host:command({ "status" }).stdout)

    -- Another host serves as the broker, and a third consumes from it.
    local broker = Host.start({ config = { limits = { body = 100 } } })
    host:configure(config(broker.stomp_url))
    host:reload()
    local consumer = Host.start({
      config = config(broker.stomp_url),
      listeners = { orders = common.listener({ destinationLookup = "orders", maxSession = 1 }) },
    })
    common.await_count(consumer, 3)
    assert.same({ "1", "2", "3" }, common.seen(consumer))
    broker:eventually(function() return broker:depth("orders") == 0 end)

    host:send_all({ { "local", ("x"):rep(200) }, { "local", "4" } })
    common.await_count(consumer, 4)
    host:eventually(function() return host:depth("DLQ.outside") == 1 end)
  end)
end)
