local Host = require("spec.support.host")
local common = require("spec.brokers.common")
local disk = require("spec.torture.disk")
local socket = require("socket")
local system = require("spec.support.system")

local await_count, await_state, seen = common.await_count, common.await_state, common.seen

local REQ_GREETING = "\0SP\0\0\x30\0\0"
local PUSH_GREETING, PUB_GREETING = "\0SP\0\0\x50\0\0", "\0SP\0\0\x20\0\0"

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

  local function start(connection, listener, wrapper)
    connection.adapter = "nng"
    return Host.start({
      listeners = { orders = listener or common.listener({ destinationLookup = "orders", maxSession = 1 }) },
      config = { connections = { outside = connection }, limits = { body = "1MiB" } },
      wrapper = wrapper,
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

  local function header(size)
    return "\0\0\0\0" .. bit.tohex(size):gsub("..", function(hex) return string.char(tonumber(hex, 16)) end)
  end

  -- A host on a disk that can fill, and a connection to its socket.
  local function start_with_peer(kind)
    local host = start({ socket = kind, listen = url }, nil, disk.wrapper())
    await_state(host, "inbound", "connected")
    local peer = assert(socket.connect("127.0.0.1", url:match("%d+$")))
    system.defer(function() peer:close() end)
    peer:settimeout(30)
    assert(peer:send(kind == "pull" and PUSH_GREETING or PUB_GREETING))
    assert(peer:receive(8))
    return host, peer
  end

  local function send(peer, first, last)
    for number = first, last do
      assert(peer:send(header(10000) .. (number .. (" "):rep(10000)):sub(1, 10000)))
    end
  end

  local FLOOD = [[
import socket, sys, time
while True:
    try:
        with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as peer:
            peer.sendall(b"\0SP\0\0\x20\0\0")
            while True:
                peer.sendall(b"\0\0\0\0\0\0\0\1x" * 1000)
    except OSError:
        time.sleep(0.01)
]]

  it("stops and reloads in the middle of a publisher's stream", function()
    local function wanting(prefix) return { adapter = "nng", socket = "sub", listen = url, prefix = prefix } end
    local host = start(wanting("wanted"))
    system.spawn({ "python3", "-c", FLOOD, url:match("%d+$") })
    local function await_delivery(body)
      local publisher = system.spawn({ "nngcat", "--pub", "--dial", url, "--data", body, "--interval", "1" })
      host:eventually(function() return table.concat(seen(host), " "):find(body, 1, true) end)
      publisher:signal("TERM")
    end
    for round = 1, 3 do
      await_delivery("wanted" .. round)
      host:configure({ connections = { outside = wanting("changed") } })
      local before = #host:log()
      host:signal("HUP")
      host:eventually(function() return host:log():find("connection is up", before, true) end)
      await_delivery("changed" .. round)
      host:configure({ connections = { outside = wanting("wanted") } })
      host:stop()
      host:restart()
      await_state(host, "inbound", "connected")
    end
  end)

  for _, kind in ipairs({ "pull", "sub" }) do
    it(("keeps in order what a %s socket receives while commits fail"):format(kind), function()
      local host, peer = start_with_peer(kind)
      send(peer, 1, 3)
      await_count(host, 3)
      disk.set(host, "full", true)
      send(peer, 4, 40)
      host:await_log("disk is full")
      send(peer, 41, 42)
      disk.set(host, "full", false)
      send(peer, 43, 100)
      await_count(host, 100, 20)
      assert.equal(100, host:value("SELECT count(*) FROM seen WHERE CAST(body AS INTEGER) = rowid"))
      assert.equal(0, common.link(host, "inbound").lost)
    end)
  end

  it("counts what a publisher sends past the bound while nothing can be stored, and what a stop drops", function()
    local host, peer = start_with_peer("sub")
    disk.set(host, "full", true)
    assert(peer:send(header(2 ^ 19) .. ("x"):rep(2 ^ 19)))
    host:await_log("disk is full")
    for _ = 1, 70 do
      assert(peer:send(header(2 ^ 20) .. ("x"):rep(2 ^ 20)))
    end
    common.await_loss(host, 6, "waiting for the database")
    assert.equal(65, common.link(host, "inbound").inFlight)
    host:stop()
    assert.matches("count=65 .*stopped before they could be stored", host:log())
  end)

  it("dead-letters, whole, a body past the limit, and keeps the connection", function()
    local host, peer = start_with_peer("pull")
    assert(peer:send(header(5 * 2 ^ 20) .. ("x"):rep(5 * 2 ^ 20)))
    send(peer, 1, 1)
    await_count(host, 1, 20)
    host:eventually(function() return host:depth("DLQ.orders") == 1 end)
    assert.equal(5 * 2 ^ 20, host:json({ "dlq", "show" }).messages[1].bodyBytes)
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
      -- It redials, since the host may not be listening yet.
      local receiver = system.spawn({ "nngcat", peer, "--async", "--dial", url, "--quoted", "--count", "100" })
      local expected = ""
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
