local Host = require("spec.support.host")
local curl = require("spec.support.curl")
local socket = require("socket")
local system = require("spec.support.system")

local HEALTH = "GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
local CHUNKED = "POST /queue/%s HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"

local function assert_closed(connection)
  assert.equal("closed", (select(2, connection:receive(1))))
end

describe("the HTTP server #concurrent", function()
  local host

  local function bodies(queue)
    return select(2, curl.browse(host, queue))
  end

  setup(function()
    host = Host.start({ config = { limits = { body = 300000, batch = 400000, headers = 2000 } } })
  end)

  it("reads a chunked body, after 100 Continue", function()
    local body = ("0123456789"):rep(30000)
    local response = curl.request(host.http_url .. "/queue/chunked",
      { body = body, headers = { "Transfer-Encoding: chunked", "Expect: 100-continue" } })
    assert.same({ 202, true }, { response.status, response.continued })
    assert.same({ body }, bodies("chunked"))
  end)

  it("keeps a connection alive, also after an error", function()
    local result = system.run({
      "curl", "-q", "--silent", "--noproxy", "*", "-d", "x", "--write-out", "%{stderr}%{http_code}:%{num_connects} ",
      host.http_url .. "/queue/alive", host.http_url .. "/queue/alive?ttl=x", host.http_url .. "/queue/alive",
    })
    assert.equal("202:1 400:0 202:0 ", result.stderr)
  end)

  it("serves HTTP/1.0, HEAD, a proxy's form of URL and a client that offers HTTP/2", function()
    for _, flag in ipairs({ "--http1.0", "--http2" }) do
      assert.equal(202, curl.request(host.http_url .. "/queue/old", { body = flag, args = { flag } }).status)
    end
    local connection = curl.connect(host.http_port, curl.post_text("http://localhost/queue/old?a=b", "proxy"))
    assert.equal(202, curl.receive(connection).status)
    assert.same({ "--http1.0", "--http2", "proxy" }, bodies("old"))
    connection = curl.connect(host.http_port, "HEAD / HTTP/1.0\r\n\r\n")
    assert.matches("^HTTP/1.1 200 OK\r\n.*Content%-Length: %d%d+.*\r\n\r\n$", connection:receive("*a"))
  end)

  it("answers pipelined requests in order, wherever the bytes are split", function()
    math.randomseed(7)
    local requests, expected = {}, {}
    for index = 1, 30 do
      expected[index] = "body " .. index
      requests[index] = HEALTH .. (index % 2 == 0 and curl.post_text("/queue/split", expected[index])
        or CHUNKED:format("split") .. ("2;x=y\r\nbo\r\n%x\r\n%s\r\n0\r\nTrailer: t\r\n\r\n"):format(
          #expected[index] - 2, expected[index]:sub(3)))
    end
    local connection, text, sent = curl.connect(host.http_port), table.concat(requests), 0
    while sent < #text do
      sent = assert(connection:send(text, sent + 1, math.min(#text, sent + math.random(25))))
      socket.sleep(0.0002)
    end
    connection:shutdown("send")
    for _ = 1, 30 do
      assert.same({ 200, 202 }, { curl.receive(connection).status, curl.receive(connection).status })
    end
    assert_closed(connection)
    assert.same(expected, bodies("split"))
  end)

  it("refuses a body that is too large before it is sent", function()
    local response = curl.receive(curl.connect(host.http_port, curl.post_text("/queue/large", "", 1e12)))
    assert.same({ 413, "too_large", "close" }, { response.status, response.json.code, response.headers.connection })
    assert.matches("limit of 300000 bytes", response.json.error)
    response = curl.request(host.http_url .. "/queue/large",
      { body = ("x"):rep(300001), headers = { "Expect: 100-continue" } })
    assert.same({ 413, false }, { response.status, response.continued })
  end)

  it("gets its refusal to a client that reads nothing until it has sent everything", function()
    local body = ("x"):rep(20e6)
    assert.equal(413, curl.receive(curl.connect(host.http_port, curl.post_text("/queue/large", body))).status)
    local chunked = CHUNKED:format("large") .. ("%x\r\n"):format(#body) .. body
    assert.equal(413, curl.receive(curl.connect(host.http_port, chunked)).status)
    assert.equal(0, host:depth("large"))
  end)

  it("refuses headers that are too large", function()
    assert.equal(431, curl.request(host.http_url .. "/healthz", { headers = { "X: " .. ("x"):rep(20000) } }).status)
    assert.equal(413, curl.request(host.http_url .. "/queue/large?p=" .. ("x"):rep(2001), { body = "x" }).status)
  end)

  it("refuses a request whose end is in doubt, and reads no further", function()
    local start = "POST /queue/doubt HTTP/1.1\r\nHost: localhost\r\n"
    for text, status in pairs({
      ["CONNECT\naccept-version:1.2\n\n\0"] = 400,
      [start .. "Content-Length: 1\r\nContent-Length: 2\r\n\r\nxx"] = 400,
      [start .. "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n"] = 400,
      [start .. "Content-Length: -1\r\n\r\n"] = 400,
      [start .. "Transfer-Encoding : chunked\r\n\r\n0\r\n\r\n"] = 400,
      [start .. "Transfer-Encoding: chunked\r\n\r\nzz\r\n"] = 400,
      [start .. "Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n"] = 501,
    }) do
      local connection = curl.connect(host.http_port, text .. curl.post_text("/queue/doubt", "x"))
      local response = curl.receive(connection)
      assert.same({ status, "invalid" }, { response.status, response.json.code }, text)
      assert_closed(connection)
    end
    assert.equal(0, host:depth("doubt"))
  end)

  it("refuses a head that HTTP/1.1 forbids, and says why", function()
    local start, body = "POST /queue/head HTTP/1.1\r\n", "Content-Length: 1\r\n\r\nx"
    for text, cause in pairs({
      [start .. body] = "must have a Host header",
      ["GET http://localhost/healthz HTTP/1.1\r\n\r\n"] = "must have a Host header",
      [start .. "Host: localhost\r\nhost: localhost\r\n" .. body] = "more than one host header",
      [start .. "Host: localhost evil\r\n" .. body] = "the Host must be a name",
      [start .. "Host: me@localhost\r\n" .. body] = "the Host must be a name",
      [start .. "Host: localhost/queue\r\n" .. body] = "the Host must be a name",
      [start .. "Host: localhost\r\nAuthorization: a\r\nAuthorization: b\r\n" .. body] = "one authorization",
      [start .. "Host: localhost\r\nIdempotency-Key: a\r\nIdempotency-Key: b\r\n" .. body] = "one idempotency-key",
      [CHUNKED:format("head"):sub(1, -3) .. "Transfer-Encoding: gzip\r\n\r\n0\r\n\r\n"] = "one transfer-encoding",
      [CHUNKED:format("head"):gsub("1%.1", "1.0") .. "0\r\n\r\n"] = "HTTP/1.0 has no Transfer-Encoding",
      ["POST /queue/head HTTP/2.0\r\nHost: localhost\r\n" .. body] = "is HTTP/2.0",
      ["GET /healthz\r\n\r\n"] = "is HTTP/0.9",
    }) do
      local connection = curl.connect(host.http_port, text)
      local response = curl.receive(connection)
      assert.equal(400, response.status, text)
      assert.matches(cause, response.json.error, 1, true)
      assert_closed(connection)
    end
    assert.equal(0, host:depth("head"))
  end)

  it("takes the host in a proxy's form of URL over the Host header", function()
    assert.equal(403, curl.receive(curl.connect(host.http_port, curl.post_text("http://other/queue/a", "x"))).status)
    local text = "GET http://localhost:1/healthz HTTP/1.1\r\nHost: other\r\n\r\n"
    assert.equal(200, curl.receive(curl.connect(host.http_port, text)).status)
  end)

  it("sends nothing for a request that is cut short", function()
    local connection = curl.connect(host.http_port, curl.post_text("/queue/cut", "half", 8))
    connection:shutdown("send")
    assert_closed(connection)
    assert.equal(0, host:depth("cut"))
  end)
end)

describe("a peer of the HTTP server", function()
  it("is dropped when it stalls, trickles or idles", function()
    local host = Host.start({ config = { limits = { stallTimeout = "300ms" } } })
    local silent = curl.connect(host.http_port)
    local idle = curl.connect(host.http_port, HEALTH)
    local in_body = curl.connect(host.http_port, curl.post_text("/queue/slow", "half", 8))
    local patient = curl.connect(host.http_port, curl.post_text("/queue/mute?reply-timeout=1200", "x"))
    local trickling = curl.connect(host.http_port, "POST /queue/slow HTTP/1.1\r\nX: ")
    host:eventually(function()
      trickling:send("x")
      return #socket.select({ trickling }, nil, 0.02) > 0
    end)
    assert.same({ 408, 408 }, { curl.receive(trickling).status, curl.receive(in_body).status })
    assert.equal(200, curl.receive(idle).status)
    for _, connection in ipairs({ silent, idle, in_body }) do
      assert_closed(connection)
    end
    assert.equal(504, curl.receive(patient).status)
  end)

  it("is dropped when it never reads", function()
    local host = Host.start({ config = { limits = { stallTimeout = "300ms" } } })
    local connection = curl.connect(host.http_port)
    local requests = HEALTH:rep(1000)
    local problem
    repeat
      problem = select(2, connection:send(requests))
    until problem
    assert.not_equal("timeout", problem)
    assert.equal(200, (host:request("GET", "/healthz")))
  end)

  it("waits its turn at the cap on connections", function()
    local host = Host.start({ config = { limits = { connections = 2 } } })
    local first, second = curl.connect(host.http_port, HEALTH), curl.connect(host.http_port, HEALTH)
    assert.same({ 200, 200 }, { curl.receive(first).status, curl.receive(second).status })
    local third = curl.connect(host.http_port, HEALTH)
    assert.equal(0, #socket.select({ third }, nil, 0.2))
    first:close()
    assert.equal(200, curl.receive(third).status)
  end)

  it("is held back while large bodies fill the budget, and small ones go on #resources", function()
    local host = Host.start({ config = { limits = { body = "4MiB", batch = "4MiB" } } })
    local text = curl.post_text("/queue/large", ("x"):rep(4e6))
    local before, peers = host.process:figure("VmRSS"), {}
    local function push(peer, last)
      local sent, _, partial = peer.connection:send(text, peer.sent + 1, last)
      peer.sent = sent or partial
    end
    for index = 1, 16 do
      peers[index] = { connection = curl.connect(host.http_port), sent = 0 }
      peers[index].connection:settimeout(0.03)
      push(peers[index], #text - 1)
    end
    assert.equal(202, (host:request("POST", "/queue/small", "x")))
    assert.is_true(host.process:figure("VmRSS") - before < 24000)
    host:eventually(function()
      for _, peer in ipairs(peers) do
        push(peer, #text)
      end
      return host:depth("large") == #peers
    end)
  end)

  it("costs little while it idles #resources", function()
    local host = Host.start()
    local before = host.process:figure("VmRSS")
    for _ = 1, 800 do
      assert.equal(200, curl.receive(curl.connect(host.http_port, HEALTH)).status)
    end
    assert.is_true(host.process:figure("VmRSS") - before < 800 * 10)
  end)
end)
