local Host = require("spec.support.host")
local common = require("spec.brokers.common")
local socket = require("socket")
local system = require("spec.support.system")

local await_count, await_state, seen = common.await_count, common.await_state, common.seen

local REQ_GREETING = "\0SP\0\0\x30\0\0"

local SENDER = [[return {
  activationConfig = { destinationLookup = "local", maxSession = 1 },
  onMessage = function(message, ctx)
    for number = 1, tonumber(message.body) do ctx:send("any", "n" .. number, { connection = "outside" }) end
  end,
}]]

describe("the nng adapter #concurrent", function()
  local url

  before_each(function()
    url = "tcp://127.0.0.1:" .. system.free_port()
  end)

  local function start(connection, listener)
    connection.adapter = "nng"
    return Host.start({
      listeners = { orders = listener or common.listener({ destinationLookup = "orders", maxSession = 1 }) },
      config = { connections = { outside = connection } },
    })
  end

  local function push(body)
    system.spawn({ "nngcat", "--push", "--dial", url, "--data", body, "--interval", "60" })
  end

  it("feeds a listener from a PUSH program, with the body as it is", function()
    local host = start({ socket = "pull", listen = url })
    await_state(host, "inbound", "connected")
    push("SEND\ndestination:other\n\nplain")
    await_count(host, 1)
    assert.same({ "SEND\ndestination:other\n\nplain" }, seen(host))
  end)

  it("stores what it has received, so that a pause or a crash loses nothing", function()
    local host = start({ socket = "pull", listen = url })
    await_state(host, "inbound", "connected")
    host:json({ "pause", "orders" })
    push("kept")
    host:eventually(function() return host:depth("/inbound/orders") == 1 end)
    host:send("elsewhere", "confirmed after the commit of what came before")
    host:kill()
    host:restart():json({ "resume", "orders" })
    host:eventually(function() return seen(host)[1] == "kept" end)
  end)

  it("subscribes to a PUB program that starts later, by prefix", function()
    local host = start({ socket = "sub", url = url, prefix = "price" })
    local publisher
    for _, body in ipairs({ "news 1", "price 2" }) do
      if publisher then publisher:kill() end
      await_state(host, "inbound", "disconnected", "no peer")
      publisher = system.spawn({ "nngcat", "--pub", "--listen", url, "--data", body, "--interval", "1" })
      await_state(host, "inbound", "connected")
    end
    host:eventually(function() return seen(host)[1] end)
    assert.same({ "price 2" }, host:column("SELECT DISTINCT body FROM seen"))
  end)

  it("still sends after a program with the wrong kind of socket has called", function()
    local host = start({ socket = "push", listen = url }, SENDER)
    host:send("local", "1")
    for _ = 1, 2 do
      local caller = host:eventually(function() return assert(socket.connect("127.0.0.1", url:match("%d+$"))) end)
      caller:settimeout(30)
      assert(caller:send(REQ_GREETING))
      assert(caller:receive("*a"))
      caller:close()
    end
    local receiver = system.spawn({ "nngcat", "--pull", "--dial", url, "--quoted", "--count", "1" })
    assert.equal(0, receiver:wait())
    assert.equal('"n1"\n', receiver:stdout())
  end)

  for kind, peer in pairs({ push = "--pull", pub = "--sub" }) do
    it(("holds sends until a program is there, and %s sockets carry them in order"):format(kind), function()
      local host = start({ socket = kind, listen = url }, SENDER)
      host:send("local", "100")
      host:eventually(function() return host:depth("/outbound/outside") == 100 end)
      local receiver, expected = system.spawn({ "nngcat", peer, "--dial", url, "--quoted", "--count", "100" }), ""
      for number = 1, 100 do
        expected = ('%s"n%d"\n'):format(expected, number)
      end
      assert.equal(0, receiver:wait())
      assert.equal(expected, receiver:stdout())
      host:eventually(function() return host:depth("/outbound/outside") == 0 end)
    end)
  end

  it("speaks TLS, and takes only peers whose certificate it trusts", function()
    local own = common.certificate("localhost")
    local client, stranger = common.certificate("shop"), common.certificate("shop")
    url = "tls+tcp://localhost:" .. system.free_port()
    local host = start({ socket = "pull", listen = url,
      tls = { certificate = own.certificate, key = own.key, ca = client.certificate } })
    local function sender(identity, authority, count)
      local tls = { certificate = identity.certificate, key = identity.key, ca = authority.certificate }
      local other = start({ socket = "push", url = url, tls = tls }, SENDER)
      other:send("local", count)
      return other
    end
    local refused = { sender(stranger, own, "1"), sender(client, stranger, "1") }
    sender(client, own, "2000")
    url = url:gsub("localhost", "127.0.0.1") -- which the certificate does not name
    refused[3] = sender(client, own, "1")
    await_count(host, 2000)
    for _, other in ipairs(refused) do
      await_state(other, "outbound", "disconnected")
      assert.equal(1, other:depth("/outbound/outside"))
    end
  end)
end)
