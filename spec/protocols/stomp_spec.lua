local Host = require("spec.support.host")
local common = require("spec.brokers.common")
local socket = require("socket")
local stomp = require("spec.support.stomp")
local system = require("spec.support.system")

describe("the STOMP port #concurrent", function()
  local host, client, queue
  local queues = 0

  setup(function()
    local destinations = {}
    for _, name in ipairs({ "small1", "small2", "small3" }) do
      destinations[name] = { maxDepth = 3 }
    end
    host = Host.start({ config = { destinations = destinations } })
  end)

  before_each(function()
    queues = queues + 1
    queue, client = "/queue/q" .. queues, stomp.connect(host)
  end)

  local function fill(count)
    for index = 1, count do
      client:send(queue, tostring(index))
    end
  end

  local function consumer(headers, connect_headers)
    return stomp.connect(host, connect_headers):subscribe(queue, headers)
  end

  local function assert_quiet(peer)
    peer:call("BEGIN", { transaction = "quiet" })
    assert.same({ nil, "timeout" }, { peer:read(0.05) })
    peer:call("ABORT", { transaction = "quiet" })
  end

  local function assert_depth(depth, name)
    host:eventually(function() assert.equal(depth, host:depth(name or queue)) end)
  end

  local function assert_refused(peer, frame, code, text)
    assert.equal("ERROR", frame.command)
    assert.equal(code, frame.headers.code)
    assert.matches(text, frame.body, 1, true)
    assert.same({ nil, "closed" }, { peer:read() })
  end

  describe("connecting", function()
    it("agrees on the highest common version", function()
      for offered, agreed in pairs({ ["1.0,1.1,1.2"] = "1.2", ["1.1, 1.0"] = "1.1", ["1.0,2.0"] = "1.0" }) do
        assert.equal(agreed, stomp.connect(host, { ["accept-version"] = offered }).connected.headers.version)
      end
      assert.equal("1.0", stomp.connect(host, { ["accept-version"] = false }).connected.headers.version)
    end)

    it("lists its versions if there is none in common", function()
      local peer = stomp.open(host)
      peer:write("STOMP", { ["accept-version"] = "2.0" })
      assert.equal("1.0,1.1,1.2", peer:expect("ERROR").headers.version)
    end)

    it("takes nothing before CONNECT", function()
      local peer = stomp.open(host)
      assert_refused(peer, peer:try("SEND", { destination = queue }), "invalid", "must be CONNECT")
      assert_depth(0)
    end)

    it("takes nothing from the body of a web page's request", function()
      local frames = "\0" .. stomp.frame("CONNECT") .. stomp.frame("SEND", { destination = queue }, "forged")
      for _, line in ipairs({ "POST / HTTP/1.1", "STOMP / HTTP/1.1" }) do
        local peer = stomp.open(host)
        peer:raw(("%s\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s"):format(line, #frames, frames))
        assert_refused(peer, peer:read(), "invalid", "expected a STOMP frame")
      end
      assert_depth(0)
    end)

    it("sends heart-beats, and hangs up when the client's stop", function()
      local peer = stomp.connect(host, { ["heart-beat"] = "0,100" })
      assert.equal("100,0", peer.connected.headers["heart-beat"])
      peer.socket:settimeout(20)
      assert.equal("\n\n", peer.socket:receive(2))

      fill(1)
      peer = consumer({ ack = "client" }, { ["heart-beat"] = "300,0" })
      peer:message()
      for _ = 1, 8 do
        peer:raw("\n")
        assert.same({ nil, "timeout" }, { peer:read(0.1) })
      end
      assert_refused(peer, peer:read(), "unavailable", "heart-beat")
      assert.equal("true", consumer():message().headers.redelivered)
    end)
  end)

  describe("sending", function()
    it("carries every header and a binary body", function()
      local bytes, expires = {}, ("%d"):format(os.time() * 1000 + 600000)
      for code = 0, 255 do
        bytes[#bytes + 1] = string.char(code)
      end
      local headers = {
        ["content-type"] = "application/x-thing", ["correlation-id"] = "c1", ["reply-to"] = "/queue/answers",
        type = "order", JMSXGroupID = "g", priority = "7", expires = expires, persistent = "false",
        ["odd:\\\n\rname"] = " a:b\\n\r\né ", empty = "",
      }
      client:send(queue, table.concat(bytes), headers)
      local message = consumer():message()
      assert.equal(table.concat(bytes), message.body)
      for name, value in pairs(headers) do
        assert.equal(value, message.headers[name], name)
      end
      assert.equal(queue, message.headers.destination)
      assert.matches("^ID:", message.headers["message-id"])
      assert.near(os.time(), message.headers.timestamp / 1000, 60)
      assert.is_nil(message.headers.receipt)
    end)

    it("reads CRLF, repeated headers, and frames that arrive a byte at a time", function()
      local text = "\r\nSEND\r\ndestination:" .. queue .. "\r\nk:first\r\nk:second\r\nreceipt:1\r\n\r\na\r\n\0\r\n"
      for byte in text:gmatch(".") do
        client:raw(byte)
      end
      client:expect("RECEIPT")
      local message = consumer():message()
      assert.same({ "a\r\n", "first" }, { message.body, message.headers.k })
    end)

    it("lets no property forge a header of the frame, in any version", function()
      client:send(queue, "", { note = "x\nack:forged\n\nbody", ["message-id"] = "forged", subscription = "forged" })
      local peer = consumer({}, { ["accept-version"] = "1.0" })
      local message = peer:message()
      assert.equal("x ack:forged  body", message.headers.note)
      assert.is_nil(message.headers.ack)
      assert.is_nil(peer.input:find("[dn]:forged"))
    end)

    it("takes a 1.0 client's backslashes literally, and its padding off", function()
      local peer = stomp.connect(host, { ["accept-version"] = "1.0" })
      peer:call("SEND", { destination = " " .. queue, path = "C:\\temp" })
      assert.equal("C:\\temp", consumer():message().headers.path)
    end)

    it("confirms pipelined sends in order, persistent or not", function()
      local frames = {}
      for index = 1, 5000 do
        local headers = { destination = queue, receipt = index, persistent = tostring(index % 1500 < 700) }
        frames[index] = stomp.frame("SEND", headers, index .. ("."):rep(200))
      end
      client:raw(table.concat(frames))
      for index = 1, #frames do
        assert(client:expect("RECEIPT").headers["receipt-id"] == tostring(index))
      end
      for index, body in ipairs((consumer():bodies(#frames))) do
        assert(body:match("%d+") == tostring(index))
      end
    end)

    it("confirms what came before a refused message, and takes nothing after it", function()
      local frames = {}
      for index = 1, 6 do
        frames[index] = stomp.frame("SEND", { destination = index < 6 and "small1" or queue, receipt = index })
      end
      client:raw(table.concat(frames))
      for index = 1, 3 do
        assert.equal(tostring(index), client:expect("RECEIPT").headers["receipt-id"])
      end
      local refusal = client:read()
      assert.equal("4", refusal.headers["receipt-id"])
      assert_refused(client, refusal, "full", "small1")
      assert_depth(3, "small1")
      assert_depth(0)
    end)

    it("ignores an ACK that follows a refused send", function()
      fill(1)
      local peer = consumer({ ack = "client" })
      local id = peer:message().headers.ack
      peer:raw(stomp.frame("SEND", { destination = "small2" }):rep(4) .. stomp.frame("ACK", { id = id }))
      peer:expect("ERROR")
      assert.equal("1", consumer():message().body)
    end)

    it("confirms to a client that has closed its own side", function()
      client:write("SEND", { destination = queue, receipt = "last" })
      client.socket:shutdown("send")
      client:expect("RECEIPT")
    end)

    it("confirms and drops a repeated dedup-id", function()
      client:send(queue, "1", { ["dedup-id"] = "a" })
      client:send(queue, "2", { _AMQ_DUPL_ID = "a" })
      assert_depth(1)
    end)

    for text, cause in pairs({
      ["SEND\n\n\0"] = "no destination",
      ["send\n\n\0"] = "a command such as SEND",
      ["PUBLISH\n\n\0"] = "PUBLISH is not a command",
      ["CONNECT\n\n\0"] = "already connected",
      ["SEND\ndestination:a\nhello\n\n\0"] = "line 3",
      ["SEND\ndestination:a\0"] = "NUL before the blank line",
      ["SEND\ndestination:a\nk:\\t\n\n\0"] = "backslash",
      ["SEND\ndestination:a\ncontent-length:1\n\né\0"] = "longer than its content-length",
      ["SEND\ndestination:a\ncontent-length:-1\n\n\0"] = "content-length",
      ["SEND\ndestination:a\npriority:high\n\n\0"] = "priority",
      ["SEND\ndestination:/subscription/a\n\n\0"] = "must start with",
      ["SEND\ndestination:a\ntransaction:t\n\n\0"] = "has not begun",
      ["BEGIN\ntransaction:t\n\n\0BEGIN\ntransaction:t\n\n\0"] = "already begun",
      ["SUBSCRIBE\nid:1\n\n\0"] = "needs a destination",
      ["SUBSCRIBE\ndestination:a\nack:never\n\n\0"] = "client-individual",
      ["SUBSCRIBE\ndestination:a\nprefetch-count:many\n\n\0"] = "prefetch-count",
      ["SUBSCRIBE\ndestination:a\nselector:a =\n\n\0"] = "column",
      ["SUBSCRIBE\ndestination:a\nid:1\n\n\0SUBSCRIBE\ndestination:b\nid:1\n\n\0"] = "in use",
      ["SUBSCRIBE\ndestination:/topic/a\nsubscription-name:" .. ("n"):rep(999) .. "\n\n\0"] = "255 bytes",
      ["UNSUBSCRIBE\nid:1\n\n\0"] = "no subscription",
      ["ACK\nid:1\n\n\0"] = "names no message",
    }) do
      it("names the cause, after confirming earlier frames: " .. cause, function()
        client:raw(stomp.frame("SEND", { destination = queue, receipt = "good" }) .. text)
        client:expect("RECEIPT")
        assert.matches(cause, client:expect("ERROR").headers.message, 1, true)
        assert.same({ nil, "closed" }, { client:read() })
      end)
    end
  end)

  describe("consuming", function()
    it("acknowledges by itself in auto mode", function()
      fill(3)
      assert.same({ "1", "2", "3" }, (consumer():bodies(3)))
      assert_depth(0)
    end)

    for _, version in ipairs({ "1.0", "1.1", "1.2" }) do
      for mode, left in pairs({ client = { "3" }, ["client-individual"] = { "1", "3" } }) do
        it(("acknowledges in %s mode, in version %s"):format(mode, version), function()
          fill(3)
          local peer = consumer({ ack = mode }, { ["accept-version"] = version })
          peer:ack(select(2, peer:bodies(3))[2])
          peer:disconnect()
          assert_depth(#left)
          assert.same(left, (consumer():bodies(#left)))
        end)
      end
    end

    it("keeps within the prefetch count, and leaves the rest to others", function()
      fill(5)
      local peer = consumer({ ack = "client-individual", ["prefetch-count"] = 2 })
      local _, messages = peer:bodies(2)
      assert_quiet(peer)
      peer:ack(messages[2])
      assert.equal("3", peer:message().body)
      assert.same({ "4", "5" }, (consumer():bodies(2)))
    end)

    it("applies a selector", function()
      for _, amount in ipairs({ 50, 150, 99 }) do
        client:send(queue, tostring(amount), { amount = amount })
      end
      assert.equal("150", consumer({ selector = "amount > 100" }):message().body)
      assert_depth(2)
    end)

    it("redelivers after NACK, and dead-letters after NACK with requeue:false", function()
      fill(1)
      local peer = consumer({ ack = "client" })
      local first = peer:message()
      peer:nack(first)
      local second = peer:message()
      assert.same({ "false", "true" }, { first.headers.redelivered, second.headers.redelivered })
      assert.equal("2", second.headers.JMSXDeliveryCount)
      assert.equal(first.headers["message-id"], second.headers["message-id"])
      peer:nack(second, { requeue = "false" })
      local letter = client:subscribe("DLQ.q" .. queues):message()
      assert.matches("NACK", letter.headers.deadLetterReason)
    end)

    it("reads requeue in any letter case, as Python spells it, and refuses any other word", function()
      fill(2)
      local peer = consumer({ ack = "client-individual" })
      local first, second = peer:message(), peer:message()
      peer:nack(first, { requeue = "False" })
      assert.equal(first.body, client:subscribe("DLQ.q" .. queues):message().body)
      local reply = peer:try("NACK", { id = second.headers.ack, requeue = "no" })
      assert.matches("requeue: expected true or false", reply.body)
    end)

    it("returns unacknowledged messages in order: a drop costs an attempt, a goodbye none", function()
      fill(2)
      local endings = {
        { function(peer) peer:disconnect() end, "1", "false" },
        { function(peer)
          peer:call("UNSUBSCRIBE", { id = queue })
          peer:close()
        end, "1", "true" },
        { function(peer) peer:close() end, "1", "true" },
        { function() end, "2", "true" },
      }
      for _, ending in ipairs(endings) do
        local peer = consumer({ ack = "client" })
        local bodies, messages = peer:bodies(2)
        assert.same({ "1", "2" }, bodies)
        local headers = messages[2].headers
        assert.same({ ending[2], ending[3] }, { headers.JMSXDeliveryCount, headers.redelivered })
        ending[1](peer)
      end
    end)

    it("fans a topic out to the subscriptions that match", function()
      client:subscribe("/topic/fan.*", { id = "star" }):subscribe("/topic/fan.#", { id = "hash" })
      client:send("/topic/fan.a.b", "deep")
      client:call("UNSUBSCRIBE", { id = "hash" })
      client:send("/topic/fan.a", "flat")
      local _, messages = client:bodies(2)
      assert.same({ "hash", "/topic/fan.a.b" }, { messages[1].headers.subscription, messages[1].headers.destination })
      assert.same({ "star", "flat" }, { messages[2].headers.subscription, messages[2].body })
      assert_quiet(client)
    end)

    it("keeps a durable subscription through a restart, until UNSUBSCRIBE names it", function()
      local own, durable = Host.start(), { ["durable-subscription-name"] = "audit" }
      local function subscriber()
        return stomp.connect(own, { ["client-id"] = "app" }):subscribe("/topic/kept", durable)
      end
      subscriber():disconnect()
      own:send("/topic/kept", "while away")
      own:kill()
      own:restart()
      local peer = subscriber()
      assert.equal("while away", peer:message().body)
      assert.has_error(subscriber)
      assert.is_true(own:destination("/subscription/app.audit").durable)
      peer:call("UNSUBSCRIBE", { id = "/topic/kept", ["durable-subscription-name"] = "audit" })
      assert.is_nil(own:destination("/subscription/app.audit"))
    end)

    it("refuses a subscription's name that could not be shown, or typed to unsubscribe it", function()
      for _, name in ipairs({ "a\255", "a\nb" }) do
        assert.error_matches(function()
          stomp.connect(host):subscribe("/topic/kept", { ["durable-subscription-name"] = name })
        end, "control character or invalid UTF%-8")
      end
    end)

    it("divides a shared subscription between its consumers", function()
      local shared = { ["subscription-name"] = "team", shared = "true", ack = "client", ["prefetch-count"] = 1 }
      local other = stomp.connect(host):subscribe("/topic/work", shared)
      client:subscribe("/topic/work", shared)
      client:send("/topic/work", "1")
      client:send("/topic/work", "2")
      assert.equal(3, client:message().body + other:message().body)
    end)
  end)

  describe("a transaction", function()
    local T = { transaction = "t" }

    it("sends at COMMIT, and not after ABORT or a drop", function()
      for _, ending in ipairs({ "ABORT", "drop", "COMMIT" }) do
        local peer = stomp.connect(host)
        peer:call("BEGIN", T)
        peer:send(queue, ending, T)
        peer:send(queue, ending, T)
        assert_depth(0)
        if ending == "drop" then peer:close() else peer:call(ending, T) end
      end
      assert_depth(2)
      assert.same({ "COMMIT", "COMMIT" }, (consumer():bodies(2)))
    end)

    it("moves more messages than the prefetch count, even after UNSUBSCRIBE", function()
      fill(3)
      local peer = consumer({ ack = "client", ["prefetch-count"] = 1 })
      peer:call("BEGIN", T)
      for _ = 1, 3 do
        local message = peer:message()
        peer:send(queue .. ".out", message.body, T)
        peer:ack(message, T)
      end
      peer:call("UNSUBSCRIBE", { id = queue })
      assert_depth(3)
      peer:call("COMMIT", T)
      assert.same({ 0, 3 }, { host:depth(queue), host:depth(queue .. ".out") })
    end)

    it("leaves messages unacknowledged after ABORT, in their order", function()
      fill(3)
      local peer = consumer({ ack = "client" })
      local _, messages = peer:bodies(3)
      peer:call("BEGIN", T)
      peer:ack(messages[1], T)
      peer:nack(messages[2], T)
      peer:call("ABORT", T)
      assert_depth(3)
      peer:ack(messages[2])
      peer:disconnect()
      assert.equal("3", consumer():message().body)
      assert_depth(0)
    end)

    it("does nothing if one of its sends is refused", function()
      fill(1)
      local peer = consumer({ ack = "client" })
      peer:call("BEGIN", T)
      peer:ack(peer:message(), T)
      for _ = 1, 4 do
        peer:send("small3", "", T)
      end
      assert_refused(peer, peer:try("COMMIT", T), "full", "small3")
      assert_depth(0, "small3")
      assert.equal("1", consumer():message().body)
    end)
  end)

  describe("a temporary queue", function()
    it("is private to its connection, whether or not that subscribed first", function()
      local responder, other = consumer(), stomp.connect(host):subscribe("/temp-queue/r", { id = "mine" })
      client:send(queue, "a", { ["reply-to"] = "/temp-queue/r" })
      other:send(queue, "b", { ["reply-to"] = "/temp-queue/r" })
      for _ = 1, 2 do
        local request = responder:message()
        assert.matches("^/remote%-temp%-queue/", request.headers["reply-to"])
        responder:send(request.headers["reply-to"], request.body:upper())
      end
      local first, second = client:message(), other:message()
      assert.same({ "A", "/temp-queue/r" }, { first.body, first.headers.subscription })
      assert.same({ "B", "mine", "/temp-queue/r" },
        { second.body, second.headers.subscription, second.headers.destination })
    end)

    it("can be subscribed to after the first request", function()
      client:send(queue, "", { ["reply-to"] = "/temp-queue/r" })
      client:subscribe("/temp-queue/r", { id = "late" })
      client:send("/temp-queue/r", "own")
      assert.equal("late", client:message().headers.subscription)
    end)

    it("cannot be read by a responder, whose late reply is dropped", function()
      client:send(queue, "", { ["reply-to"] = "/temp-queue/r" })
      local responder = consumer()
      local reply_to = responder:message().headers["reply-to"]
      client:disconnect()
      responder:send(reply_to, "late")
      assert_refused(responder, responder:try("SUBSCRIBE", { destination = reply_to }), "denied", "owner")
    end)
  end)

  it("keeps what it confirms while SIGTERM arrives", function()
    local own = Host.start()
    for round = 1, 3 do
      local peer, name, confirmed = stomp.connect(own), queue .. "." .. round, 0
      peer:raw(stomp.frame("SEND", { destination = name, receipt = "r" }, ("x"):rep(2000)):rep(1000))
      own:stop()
      while (peer:read() or {}).command == "RECEIPT" do
        confirmed = confirmed + 1
      end
      assert.is_true(own:restart():depth(name) >= confirmed)
    end
  end)

  it("says goodbye at SIGTERM, and charges its consumers no attempt", function()
    local own = Host.start()
    own:send(queue, "x")
    local peer = stomp.connect(own):subscribe(queue, { ack = "client" })
    peer:message()
    own:stop()
    assert_refused(peer, peer:read(), "unavailable", "stopping")
    local headers = stomp.connect(own:restart()):subscribe(queue):message().headers
    assert.same({ "1", "true" }, { headers.JMSXDeliveryCount, headers.redelivered })
  end)
end)

describe("the host as a client of a slow STOMP broker", function()
  local server

  local function start(listener)
    server = assert(socket.bind("127.0.0.1", 0))
    system.defer(function() server:close() end)
    server:settimeout(30)
    local url = "tcp://127.0.0.1:" .. select(2, server:getsockname())
    return Host.start({
      config = { connections = { outside = { adapter = "stomp", url = url } } },
      listeners = { orders = listener },
    })
  end

  local function accept()
    local broker = assert(server:accept())
    system.defer(function() broker:close() end)
    broker:settimeout(30)
    broker:send(stomp.frame("CONNECTED", { version = "1.2" }))
    return broker
  end

  -- The command that follows CONNECT, or nil if the host hangs up first.
  local function first_command(broker)
    repeat
      local line = broker:receive("*l")
      local command = line and line:match("^%z(%u+)$")
      if command then return command end
    until not line
  end

  it("writes no byte twice after a stall", function()
    local host = start([[return {
      activationConfig = { destinationLookup = "local" },
      onMessage = function(_, ctx) ctx:send("far", ("\0"):rep(15 * 2 ^ 20), { connection = "outside" }) end,
    }]])
    host:send("local", "")
    local broker = host:eventually(function()
      local caller = accept()
      return first_command(caller) == "SEND" and caller
    end, 60)
    host:eventually(function() return common.link(host, "outbound").inFlight == 0 end, 60)
    local rest, _, partial = broker:receive("*a")
    assert.is_nil(((rest or partial):find("SEND", 1, true)))
  end)

  it("gives it a second to confirm acknowledgements at SIGTERM", function()
    local host = start(common.listener({ destinationLookup = "orders" }))
    local links = { accept(), accept() }
    stomp.connect(host) -- closing this takes a moment, so the inbound link is woken while it waits
    local began = system.now()
    host:signal("TERM")
    for _, broker in ipairs(links) do
      if first_command(broker) == "DISCONNECT" then broker:close() end -- the outbound one
    end
    assert.equal(0, host.process:wait())
    assert.is_true(system.now() - began > 0.9)
  end)
end)
