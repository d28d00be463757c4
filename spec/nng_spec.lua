local Host = require("spec.support.host")
local nng = require("spec.support.nng")
local socket = require("socket")
local stomp = require("spec.support.stomp")
local system = require("spec.support.system")

local function send(destination, body, headers)
  headers = headers or {}
  headers.destination = destination
  return stomp.frame("SEND", headers, body)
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
    assert.equal(2, other:depth("q"))
  end)

  describe("with moonbean send", function()
    it("sends everything before a refused line, and nothing after it", function()
      local result = host:command({ "send", "ten", "--lines", "-" }, { stdin = numbered_lines(50) })
      assert.not_equal(0, result.status)
      assert.matches("10 messages confirmed", result.stderr)
      assert.equal("10.", bodies("ten", 10)[10])
    end)

    it("never duplicates when a reply is lost and NNG resends", function()
      local relay = assert(socket.bind("127.0.0.1", 0))
      system.defer(function() relay:close() end)
      relay:settimeout(30)
      local url = "tcp://127.0.0.1:" .. select(2, relay:getsockname())
      local sender = host:spawn({ "send", "resent", "--lines", "-", "--url", url }, { stdin = numbered_lines(3) })
      for attempt = 1, 2 do
        local near = assert(relay:accept())
        near:settimeout(30)
        near:send("\0SP\0\0\x31\0\0")
        local prefix = assert(near:receive(16))
        local request = assert(near:receive(prefix:byte(15) * 256 + prefix:byte(16)))
        assert.equal("RECEIPT", nng.connect(host):request(request:sub(5)).command)
        if attempt == 2 then
          near:send("\0\0\0\0\0\0\0\13" .. request:sub(1, 4) .. "RECEIPT\n\n")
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
