local Host = require("spec.support.host")
local curl = require("spec.support.curl")
local mime = require("mime")
local system = require("spec.support.system")
local url = require("socket.url")

local JSON_LINES = "Content-Type: application/jsonl"

local LISTENERS = {
  echo = [[return {
    activationConfig = { destinationLookup = "echo" },
    onMessage = function(message, ctx)
      ctx:reply(message.body:upper(), { contentType = message.properties.as, properties = { note = "a&b\r\nX: y" } })
    end,
  }]],
  prices = [[return {
    activationConfig = { destinationLookup = "/topic/prices.*", deliveryActive = false },
    onMessage = function() end,
  }]],
}

describe("sending over HTTP #concurrent", function()
  local host

  local function post(path, body, ...)
    return curl.request(host.http_url .. path, { body = body, headers = { ... } })
  end

  local function bodies(queue)
    return select(2, curl.browse(host, queue))
  end

  local function assert_refused(status, text, response)
    assert.equal(status, response.status)
    assert.matches(text, response.json.error, 1, true)
    assert.is_string(response.json.code)
  end

  setup(function()
    host = Host.start({
      listeners = LISTENERS,
      config = { limits = { body = 100000, batch = 400000 }, destinations = { small = { maxDepth = 2 } } },
    })
  end)

  it("takes a frame's headers from the query", function()
    local query = "?priority=7&correlation-id=a%26b&JMSXGroupID=g&type=order&ttl=600000&region=north+%C3%A9&empty"
    local response = post("/queue/plain" .. query, '{"id":1}', "Content-Type: application/json")
    assert.equal(202, response.status)
    local message = curl.browse(host, "plain")[1]
    assert.same({ count = 1, id = message.id }, response.json)
    assert.same({ '{"id":1}', "application/json", 7, "a&b", "g", "order", 600000 }, {
      message.body, message.contentType, message.priority, message.correlationId, message.groupId, message.type,
      message.expiration - message.timestamp,
    })
    assert.same({ priority = "7", type = "order", region = "north é", empty = "" }, message.properties)
  end)

  it("publishes to a topic, and decodes a destination's name", function()
    assert.equal(202, post("/topic/prices.gold", "1").status)
    assert.same({ "1" }, bodies("/subscription/prices"))
    assert.equal(202, post("/queue/caf%C3%A9%20a+b", "").status)
    assert.same({ "" }, bodies("café a+b"))
  end)

  it("keeps random bodies and properties byte for byte", function()
    math.randomseed(4)
    local function noise(most)
      return (("x"):rep(math.random(most)):gsub(".", function() return string.char(math.random(0, 255)) end))
    end
    local connection, sent = curl.connect(host.http_port), {}
    for index = 1, 50 do
      sent[index] = { noise(3000), noise(40) }
      assert(connection:send(curl.post_text("/queue/noise?p=" .. url.escape(sent[index][2]), sent[index][1])))
      assert.equal(202, curl.receive(connection).status)
    end
    local stored = {}
    for index, message in ipairs((curl.browse(host, "noise"))) do
      local property = message.propertiesBase64 and mime.unb64(message.propertiesBase64.p) or message.properties.p
      stored[index] = { message.body or (mime.unb64(message.bodyBase64)), property }
    end
    assert.same(sent, stored)
  end)

  it("sends each line of a batch, however the file was saved", function()
    local response = post("/queue/lines?region=EU", '\239\187\191{"a":1}\r\n\r\n \t\n{"a":2}\n\239\187\191{"a":3}',
      "Content-Type: Application/X-NDJSON; charset=utf-8")
    assert.same({ 202, { count = 3 } }, { response.status, response.json })
    local messages, texts = curl.browse(host, "lines")
    assert.same({ '{"a":1}', '{"a":2}', '{"a":3}' }, texts)
    assert.same({ "application/json", "EU" }, { messages[3].contentType, messages[3].properties.region })
    assert.same({ count = 0 }, post("/queue/lines", "\n", JSON_LINES).json)
    assert_refused(400, "UTF-16", post("/queue/lines", "\255\254{\0}\0\n\0", JSON_LINES))
    assert_refused(400, "CR alone", post("/queue/lines", "{}\r{}\r", JSON_LINES))
    assert_refused(400, "spread over lines", post("/queue/lines", '[\n  {"a": 1}\n]\n', JSON_LINES))
  end)

  it("stores all of a batch or none of it", function()
    assert_refused(413, "line 2: the body of 100001 bytes", post("/queue/none", "1\n" .. ("x"):rep(100001), JSON_LINES))
    assert_refused(413, "with each message's headers", post("/queue/none", ("1\n"):rep(100000), JSON_LINES))
    assert.equal(0, host:depth("none"))
    local response = post("/queue/small", "1\n2\n3\n", JSON_LINES)
    assert.same({ 429, "full", "1" }, { response.status, response.json.code, response.headers["retry-after"] })
    assert.equal(0, host:depth("small"))
  end)

  it("drops a repeat of a message or of a whole batch", function()
    for _ = 1, 2 do
      assert.same({ count = 1 }, post("/queue/once", "single", "Idempotency-Key: k1").json)
      assert.same({ count = 2 }, post("/queue/once", "a\nb", "Idempotency-Key: k2", JSON_LINES).json)
      assert.same({ count = 2 }, post("/queue/once?dedup-id=k3", "c\nd", JSON_LINES).json)
    end
    assert.equal(202, post("/queue/once?dedup-id=k1", "single").status)
    assert.same({ "single", "a", "b", "c", "d" }, bodies("once"))
  end)

  it("waits for a reply", function()
    local response = post("/queue/echo?reply-timeout=30000&correlation-id=c1&as=text/plain", "hello")
    assert.same({ 200, "HELLO", "text/plain" }, { response.status, response.body, response.headers["content-type"] })
    assert.matches("&correlation-id=c1&note=a%26b%0D%0AX%3A%20y", response.headers["moonbean-headers"], 1, true)
    response = post("/queue/echo?reply-timeout=30000&as=text/html%0D%0ASet-Cookie:%20a", "x")
    assert.same({ "application/octet-stream" }, { response.headers["content-type"], response.headers["set-cookie"] })
  end)

  it("gives each of many waiting requests its own reply", function()
    local connections = {}
    for index = 1, 40 do
      connections[index] = curl.connect(host.http_port, curl.post_text("/queue/echo?reply-timeout=30000", "n" .. index))
    end
    for index, connection in ipairs(connections) do
      assert.equal("N" .. index, curl.receive(connection).body)
    end
  end)

  it("stops waiting after the timeout or when the peer leaves, and keeps the message", function()
    assert_refused(504, "was sent, but no reply came within 50 ms", post("/queue/mute?reply-timeout=50", "1"))
    local connection = curl.connect(host.http_port, curl.post_text("/queue/mute?reply-timeout=600000", "2"))
    host:eventually(function() return host:depth("mute") == 2 end)
    connection:close()
    host:eventually(function()
      for _, destination in ipairs(host:status().destinations) do
        assert.not_equal("temporary", destination.kind)
      end
    end)
  end)

  it("names what is wrong with a request", function()
    for path, text in pairs({
      ["/queue/bad?priority=high"] = "priority: expected 0 to 9, got 'high'",
      ["/queue/bad?ttl=%22%FF%0A"] = "got '\"\239\191\189\n'",
      ["/queue/bad?ttl=5&delay=10"] = "would expire before",
      ["/queue/bad?destination=other"] = "the path already names it",
      ["/queue/bad?reply-timeout=5s"] = "reply-timeout: expected 1 to 3600000 milliseconds",
      ["/queue/bad?reply-timeout=5&reply-to=other"] = "not both",
      ["/queue/"] = "has no name",
      ["/queue/a%00b"] = "control character",
      ["/topic/prices.*"] = "wildcard",
    }) do
      assert_refused(400, text, post(path, "x"))
    end
    assert_refused(400, "a batch cannot wait", post("/queue/bad?reply-timeout=5", "x", JSON_LINES))
    assert_refused(415, "Content-Encoding", post("/queue/bad", "x", "Content-Encoding: gzip"))
    assert_refused(404, "messages go to /queue/NAME", post("/orders", "x"))
    local response = post("/queue/bad")
    assert.same({ 405, "POST" }, { response.status, response.headers.allow })
    assert.equal(0, host:depth("bad"))
  end)
end)

describe("an HTTP confirm", function()
  it("holds through kill -9, and so does its Idempotency-Key", function()
    local host = Host.start()
    local function send(body)
      return curl.request(host.http_url .. "/queue/kept", { body = body, headers = { "Idempotency-Key: " .. body } })
    end
    assert.equal(202, send("a").status)
    host:kill()
    host:restart()
    assert.same({ 202, 202 }, { send("a").status, send("b").status })
    assert.same({ "a", "b" }, select(2, curl.browse(host, "kept")))
  end)

  it("is given for just what was stored when the host stops under load #concurrent", function()
    local host = Host.start()
    local waiting = curl.connect(host.http_port, curl.post_text("/queue/mute?reply-timeout=600000", "x"))
    host:eventually(function() return host:depth("mute") == 1 end)
    local connections, confirmed = {}, 0
    for index = 1, 20 do
      connections[index] = curl.connect(host.http_port)
    end
    for _, connection in ipairs(connections) do
      assert(connection:send(curl.post_text("/queue/load", "x"):rep(200)))
    end
    host:signal("TERM")
    for _, connection in ipairs(connections) do
      local text, _, partial = connection:receive("*a")
      confirmed = confirmed + select(2, (text or partial):gsub("HTTP/1.1 202", ""))
      connection:close()
    end
    assert.equal(504, curl.receive(waiting).status)
    assert.equal(0, host.process:wait())
    assert.equal(confirmed, host:restart():depth("load"))
  end)

  it("is not given while the host is starting", function()
    local host = Host.new({
      listeners = {
        slow = [[return {
          activationConfig = { destinationLookup = "/topic/news" },
          onStart = function(ctx) while not io.open("go") do ctx:sleep(10) end end,
          onMessage = function() end,
        }]],
      },
    }):launch()
    host:eventually(function() return host:request("GET", "/healthz") == 200 end)
    for _, response in ipairs({
      curl.request(host.http_url .. "/readyz"),
      curl.request(host.http_url .. "/topic/news", { body = "x" }),
    }) do
      assert.same({ 503, "the host is starting" }, { response.status, response.json.error })
    end
    system.write(host.dir .. "/go", "")
    host:await_start()
    assert.equal(200, curl.request(host.http_url .. "/readyz").status)
  end)
end)
