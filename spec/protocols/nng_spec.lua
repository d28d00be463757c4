local Host = require("spec.support.host")
local ffi = require("ffi")
local nng = require("spec.support.nng")
local socket = require("socket")
local stomp = require("spec.support.stomp")
local system = require("spec.support.system")

ffi.cdef("int fcntl(int, int, ...)")
local F_SETFD, FD_CLOEXEC = 2, 1

local function send(destination, body, headers)
  headers = headers or {}
  headers.destination = destination
  return stomp.frame("SEND", headers, body)
end

-- A request or a reply of under 16 MiB, as it goes over TCP.
local function packet(route, text)
  local length = #route + #text
  return "\0\0\0\0\0" .. string.char(bit.rshift(length, 16), bit.rshift(length, 8) % 256, length % 256) .. route .. text
end

local function numbered_lines(count, padding)
  local lines = {}
  for index = 1, count do
    lines[index] = index .. (" "):rep(padding or 0) .. ".\n"
  end
  return table.concat(lines)
end

describe("the NNG port #concurrent", function()
  local host

  before_each(function()
    host = Host.start({ config = { destinations = { small = { maxDepth = 2 }, ten = { maxDepth = 10 } } } })
  end)

  local function bodies(queue, count)
    return (stomp.connect(host):subscribe(queue):bodies(count))
  end

  it("takes a frame from nngcat however an editor saved it", function()
    for _, text in ipairs({
      "SEND\ndestination:saved\n\nhi",
      "SEND\ndestination:saved\n\nhi\0\n",
      "\xEF\xBB\xBF\r\nSEND\r\ndestination:saved\r\ncontent-length:2\r\n\r\nhi\r\n",
    }) do
      assert.equal("RECEIPT", nng.request(host.nng_url, text).command)
    end
    assert.same({ "hi", "hi", "hi" }, bodies("saved", 3))
  end)

  it("commits a request's frames together, and echoes the last receipt", function()
    local text = send("both", "a\0b", { receipt = "1" }) .. send("both", "c", { receipt = "2" })
    assert.equal("2", nng.request(host.nng_url, text).headers["receipt-id"])
    assert.same({ "a\0b", "c" }, bodies("both", 2))
  end)

  it("refuses a whole request for one bad frame, names it, and keeps the connection", function()
    local connection, good = nng.connect(host), send("whole", "x")
    for text, cause in pairs({
      [""] = "no SEND frame",
      ["hello"] = "a command such as SEND",
      ["SEND\ndestination:whole\n{\"id\":1}"] = "blank line",
      [good .. "SEND\ndestination:whole\ncontent-length:9\n\nshort"] = "message 2: the body is shorter",
      [good .. send("whole", "x", { ttl = "soon" })] = "message 2: ttl",
      [good .. "SUBSCRIBE\n\n"] = "expected SEND",
      [good .. send("small", "x"):rep(3)] = "small",
    }) do
      local reply = connection:request(text)
      assert.equal("ERROR", reply.command)
      assert.matches(cause, reply.body, 1, true)
    end
    assert.same({ 0, 0 }, { host:depth("whole"), host:depth("small") })
  end)

  it("drops a whole request whose dedup-id it knows, also after a crash", function()
    local text = stomp.frame("CONNECT", { ["dedup-id"] = "batch-1" }) .. send("once", "a") .. send("once.too", "b")
    assert.equal("RECEIPT", nng.request(host.nng_url, text).command)
    host:kill()
    host:restart()
    assert.equal("RECEIPT", nng.request(host.nng_url, text).command)
    assert.same({ 1, 1 }, { host:depth("once"), host:depth("once.too") })
  end)

  it("answers many requests at once, and keeps their order", function()
    local connection, expected = nng.connect(host), {}
    for index = 1, 1500 do
      expected[index] = tostring(index)
      connection:write(send("many", expected[index]))
    end
    for _ = 1, #expected do
      assert(connection:read().command == "RECEIPT")
    end
    assert.same(expected, bodies("many", #expected))
  end)

  it("takes nothing from a web page's request, and will not listen on WebSocket", function()
    local page = stomp.open(host.nng_port)
    page:raw("POST / HTTP/1.1\r\nHost: localhost\r\n\r\n" .. send("forged", "x"))
    assert.same({ nil, "closed" }, { page:read() })
    assert.equal(0, host:depth("forged"))
    local other = Host.new({ schemes = { nng = "ws" } }):launch()
    assert.not_equal(0, other.process:wait())
    assert.matches("ws://", other:log())
  end)

  it("listens on IPC", function()
    local other = Host.new()
    other.nng_url = "ipc://" .. other.dir .. "/socket"
    other:restart()
    assert.equal("RECEIPT", nng.request(other.nng_url, send("q", "x")).command)
    assert.equal(0, other:command({ "send", "q", "y", "--url", other.nng_url }).status)
    other:kill()
    other:restart()
    assert.equal("RECEIPT", nng.request(other.nng_url, send("q", ("z"):rep(2 ^ 20))).command)
    assert.equal(3, other:depth("q"))
  end)

  it("leaves alone a file that is in the place of its IPC socket", function()
    local other = Host.new()
    local path = other:write("precious", "data")
    other.nng_url = "ipc://" .. path
    assert.not_equal(0, other:launch().process:wait(10))
    assert.equal("data", system.read(path))
  end)

  it("reads a request however it is cut up, and answers along the route of a device", function()
    math.randomseed(11)
    local guarded = Host.start({ env = { MOONBEAN_TOKEN = "right" } })
    local route = "\0\0\0\7\0\0\0\9\x80\0\0\1"
    for round = 1, 30 do
      local connection, stream, expected = nng.connect(guarded), "", {}
      connection.socket:setoption("tcp-nodelay", true)
      for index = 1, 3 do
        local token = math.random(2) == 1 and "right" or "wrong"
        local body = ("x"):rep(math.random(0, 2000) * round)
        local text = stomp.frame("CONNECT", { passcode = token }) .. send("cut", body)
        stream = stream .. packet(route, text)
        expected[index] = token == "right" and "RECEIPT" or "ERROR"
      end
      while stream ~= "" do
        local size = math.floor(2 ^ (math.random() * 15))
        connection.socket:send(stream:sub(1, size))
        stream = stream:sub(size + 1)
        system.sleep(0.0002)
      end
      local replies = {}
      for index = 1, 3 do
        local prefix = assert(connection.socket:receive(8))
        local reply = assert(connection.socket:receive(prefix:byte(7) * 256 + prefix:byte(8)))
        assert.equal(route, reply:sub(1, #route))
        replies[index] = stomp.parse(reply, #route + 1).command
      end
      table.sort(expected)
      table.sort(replies)
      assert.same(expected, replies)
    end
  end)

  it("takes a large first request with a token, and refuses one without before it has all come", function()
    local guarded = Host.start({ env = { MOONBEAN_TOKEN = "right" } })
    local frames = send("large", ("x"):rep(2 ^ 20)):rep(8)
    local connect = stomp.frame("CONNECT", { passcode = "right" })
    assert.equal("RECEIPT", nng.request(guarded.nng_url, connect .. frames).command)
    assert.equal("denied", nng.request(guarded.nng_url, frames).headers.code)
    local connection = nng.connect(guarded)
    connection.socket:settimeout(10)
    connection:write(stomp.frame("CONNECT", { passcode = "wrong" }), 2 ^ 25)
    assert.equal("denied", connection:read().headers.code)
    assert.equal(8, guarded:depth("large"))
  end)

  describe("with moonbean send", function()
    it("sends everything before a refused line, and nothing after it", function()
      local result = host:command({ "send", "ten", "--lines", "-" }, { stdin = numbered_lines(50) })
      assert.not_equal(0, result.status)
      assert.matches("10 messages confirmed", result.stderr)
      assert.equal("10.", bodies("ten", 10)[10])
    end)

    local function listen()
      local relay = assert(socket.bind("127.0.0.1", 0))
      system.defer(function() relay:close() end)
      relay:settimeout(30)
      ffi.C.fcntl(relay:getfd(), F_SETFD, ffi.new("int", FD_CLOEXEC)) -- or the sender would keep it open
      return relay, "tcp://127.0.0.1:" .. select(2, relay:getsockname())
    end

    -- Greets the next client, and returns its socket and at most 64 KiB of its request.
    local function accept(relay)
      local near = assert(relay:accept())
      near:settimeout(30)
      near:send("\0SP\0\0\x31\0\0")
      local prefix = assert(near:receive(16))
      return near, assert(near:receive(prefix:byte(15) * 256 + prefix:byte(16)))
    end

    it("reports a host that keeps hanging up in mid-request", function()
      local relay, url = listen()
      local sender = host:spawn({ "send", "q", "--url", url }, { stdin = ("x"):rep(2 ^ 23) })
      for _ = 1, 5 do
        accept(relay):close()
      end
      assert.equal(1, sender:wait(20))
      assert.matches("hung up on this request 5 times; the host may or may not have", sender:stderr())
    end)

    it("says at once that the host has died in mid-request, and sends again when it is back", function()
      local relay, url = listen()
      local sender = host:spawn({ "send", "q", "--url", url }, { stdin = ("x"):rep(2 ^ 23) })
      local near = accept(relay)
      relay:close()
      near:close()
      host:eventually(function() return sender:stderr():find("hung up; waiting") end)
      host.nng_url = url
      host:restart()
      assert.equal(0, sender:wait())
      assert.equal(1, host:depth("q"))
    end)

    it("takes nothing but a RECEIPT for success", function()
      for _, reply in ipairs({ "ERROR\ncode:none\n\n", "ERROR\n\n", "", "CONNECTED\n\n" }) do
        local relay, url = listen()
        local sender = host:spawn({ "send", "q", "x", "--url", url })
        local near, request = accept(relay)
        near:send(packet(request:sub(1, 4), reply))
        assert.equal(1, sender:wait(), reply)
        near:close()
      end
    end)

    it("does not send again, in halves, a refused request whose first attempt may have been stored", function()
      local relay, url = listen()
      local sender = host:spawn({ "send", "q", "--lines", host:write("lines", numbered_lines(4)), "--url", url })
      accept(relay):close()
      local near, request = accept(relay)
      near:send(packet(request:sub(1, 4), "ERROR\ncode:system\nmessage:a write failed\n\n"))
      assert.same({ nil, "closed", "" }, { near:receive(1) })
      assert.equal(1, sender:wait())
      assert.matches("a write failed; the host may or may not have", sender:stderr())
    end)

    it("never duplicates when a reply is lost and it sends again", function()
      local relay, url = listen()
      local sender = host:spawn({ "send", "resent", "--lines", "-", "--url", url }, { stdin = numbered_lines(3) })
      for attempt = 1, 2 do
        local near, request = accept(relay)
        assert.equal("RECEIPT", nng.connect(host):request(request:sub(5)).command)
        if attempt == 2 then
          near:send(packet(request:sub(1, 4), "RECEIPT\n\n"))
          assert.equal(0, sender:wait())
        end
        near:close()
      end
      assert.equal(3, host:depth("resent"))
    end)

    it("delivers a file exactly once, in order, through a restart of the host", function()
      local count = 20000
      local sender = host:spawn({ "send", "file", "--lines", "-", "--url", host.nng_url },
        { stdin = numbered_lines(count, 1000) })
      host:eventually(function() return host:depth("file") > 0 end)
      host:kill()
      host:restart()
      assert.equal(0, sender:wait(), sender:stderr())
      assert.equal(count, host:depth("file"))
      local received = host:command({ "receive", "file", "--limit", tostring(count) })
      assert.is_true(received.stdout == numbered_lines(count, 1000))
    end)
  end)
end)
