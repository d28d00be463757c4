local Host = require("spec.support.host")
local curl = require("spec.support.curl")
local system = require("spec.support.system")

local IDLE = 'return { activationConfig = { destinationLookup = "idle" }, onMessage = function() end }'

local function token(name)
  return "a-token-for-specs-" .. name
end

local function users()
  local all = {
    producer = { role = "producer" },
    consumer = { role = "consumer" },
    admin = { role = "admin" },
    shop_producer = { role = "producer", destinations = { "shop.*" } },
    shop_consumer = { role = "consumer", destinations = { "shop.*" } },
    shop_admin = { role = "admin", destinations = { "shop.*" } },
  }
  for name, user in pairs(all) do
    user.token = token(name)
  end
  return all
end

describe("HTTP with users", function()
  local host

  setup(function()
    host = Host.start({ listeners = { idle = IDLE }, config = { users = users() }, token = token("admin") })
    host:send_all({ { "shop.orders", "x" }, { "other", "x" } })
  end)

  local EVERY_USER = "producer consumer admin shop_producer shop_consumer shop_admin"
  -- The request, its status for those who may make it, and who they are.
  for _, row in ipairs({
    { "GET /healthz", 200, EVERY_USER .. " nobody stranger" },
    { "GET /readyz", 200, EVERY_USER .. " nobody stranger" },
    { "GET /", 200, EVERY_USER .. " nobody stranger" },
    { "GET /metrics", 200, EVERY_USER },
    { "GET /api/info", 200, EVERY_USER },
    { "POST /queue/shop.orders", 202, "producer admin shop_producer shop_admin" },
    { "POST /queue/other", 202, "producer admin" },
    { "POST /topic/other", 202, "producer admin" },
    { "POST /queue/shop.orders?reply-to=other", 202, "producer admin" },
    { "POST /queue/shop.orders?reply-timeout=1", 504, "producer admin shop_producer shop_admin" },
    { "GET /api/browse?destination=shop.orders", 200, "consumer admin shop_consumer shop_admin" },
    { "GET /api/browse?destination=other", 200, "consumer admin" },
    { "GET /api/browse?destination=/temp-queue/t", 404, "admin" },
    { "GET /api/browse?destination=/subscription/s", 404, "admin" },
    { "POST /api/purge?destination=shop.orders", 200, "admin shop_admin" },
    { "POST /api/purge?destination=other", 200, "admin" },
    { "POST /api/retry-now?destination=shop.orders", 200, "admin shop_admin" },
    { "POST /api/retry-now?destination=other", 200, "admin" },
    { "POST /api/retry-now?destination=/topic/shop.news", 404, "admin" },
    { "GET /api/status", 200, "admin" },
    { "GET /api/dlq/list", 200, "admin" },
    { "GET /api/dlq/show", 200, "admin" },
    { "GET /api/dlq/show?queue=shop.orders", 200, "admin shop_admin" },
    { "POST /api/dlq/retry?all=true", 200, "admin" },
    { "POST /api/dlq/drop?all=true", 200, "admin" },
    { "POST /api/pause?listener=idle", 200, "admin" },
    { "POST /api/resume?listener=idle", 200, "admin" },
    { "POST /api/reload", 200, "admin" },
    { "POST /api/unsubscribe?name=s", 404, "admin" },
    { "POST /api/delete?unused=true&dryRun=true", 200, "admin" },
    { "POST /api/compact", 200, "admin" },
    { "POST /api/backup?path=relative", 400, "admin" },
  }) do
    local request, success, allowed = unpack(row)
    it(("allows %s to: %s"):format(request, allowed), function()
      local expected, actual = {}, {}
      for name in (EVERY_USER .. " nobody stranger"):gmatch("%S+") do
        local refusal = (name == "nobody" or name == "stranger") and 401 or 403
        expected[name] = (" " .. allowed .. " "):find(" " .. name .. " ", 1, true) and success or refusal
        local header = name == "nobody" and "" or "authorization: bearer " .. token(name) .. "\r\n"
        actual[name] = curl.receive(curl.connect(host.http_port, request .. " HTTP/1.0\r\n" .. header .. "\r\n")).status
      end
      assert.same(expected, actual)
    end)
  end

  it("checks a batch's reply-to too", function()
    assert.equal(403, curl.request(host.http_url .. "/queue/shop.orders?reply-to=other",
      { body = "1\n2", headers = { "Content-Type: application/jsonl" }, token = token("shop_producer") }).status)
  end)

  it("refuses a stranger before the body, and never repeats a token", function()
    local response = curl.request(host.http_url .. "/queue/other",
      { body = "x", headers = { "Expect: 100-continue" }, token = token("stranger") })
    assert.same({ 401, false, 'Bearer realm="moonbean"' },
      { response.status, response.continued, response.headers["www-authenticate"] })
    assert.not_matches(token(""), response.body .. host:log(), 1, true)
  end)

  it("accepts any Host", function()
    local options = { token = host.token, headers = { "Host: mq.example", "Origin: https://mq.example" } }
    assert.equal(200, curl.request(host.http_url .. "/api/status", options).status)
  end)

  it("applies a reload's users to an open connection", function()
    local request = ("POST /queue/other HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer %s\r\n\r\n")
      :format(token("producer"))
    local connection, remaining = curl.connect(host.http_port, request), users()
    assert.equal(202, curl.receive(connection).status)
    remaining.producer = nil
    host:configure({ users = remaining })
    host:reload()
    assert(connection:send(request))
    assert.equal(401, curl.receive(connection).status)
  end)
end)

describe("HTTP without users", function()
  local host

  local function status(path, body, ...)
    return curl.request(host.http_url .. path, { body = body, headers = { ... } }).status
  end

  setup(function() host = Host.start() end)

  it("refuses pages from other sites", function()
    for _, header in ipairs({
      "Origin: https://site.example",
      "Origin: null",
      "Origin: http://127.0.0.1:1",
      "Origin: " .. host.http_url .. ".site.example",
      "Sec-Fetch-Site: cross-site",
      "Sec-Fetch-Site: same-site",
      "Host: rebound.example:" .. host.http_port,
      "Host: 127.0.0.1.site.example",
    }) do
      assert.same({ 403, 403 }, { status("/queue/q", "x", header), status("/api/status", nil, header) }, header)
    end
    assert.equal(0, host:depth("q"))
  end)

  it("serves its own page, and a link to it", function()
    assert.equal(202, status("/queue/own", "x", "Origin: " .. host.http_url))
    assert.equal(202, status("/queue/own", "x", "Host: localhost:1", "Origin: http://localhost:1"))
    assert.equal(202, status("/queue/own", "x", "Host: [::1]", "Sec-Fetch-Site: same-origin"))
    assert.equal(200, status("/", nil, "Sec-Fetch-Site: cross-site", "Sec-Fetch-Dest: document"))
    assert.equal(403, status("/", nil, "Sec-Fetch-Site: cross-site", "Sec-Fetch-Dest: iframe"))
  end)
end)

describe("HTTPS #concurrent", function()
  local function certify(host)
    local result = system.run({
      "openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-subj", "/CN=spec",
      "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "key.pem", "-out", "certificate.pem",
    }, { cwd = host.dir })
    assert(result.status == 0, result.stderr)
  end

  it("carries large bodies both ways on both ports, and takes a new certificate on a reload", function()
    local hooks = "https://127.0.0.1:" .. system.free_port()
    local host = Host.new({
      schemes = { http = "https" },
      config = {
        tls = { certificate = "certificate.pem", key = "key.pem" },
        webhookUrl = hooks,
        webhooks = { ["/hook"] = "secure" },
      },
    })
    certify(host)
    host:restart()
    local function request(url, body)
      return curl.request(url, { body = body, args = { "--cacert", host.dir .. "/certificate.pem" } })
    end
    local body = ("0123456789"):rep(600000)
    assert.equal(202, request(host.http_url .. "/queue/secure", body).status)
    assert.truthy(request(host.http_url .. "/api/browse?destination=secure").body:find(body, 1, true))
    local plain = curl.connect(host.http_port, curl.post_text("/queue/secure", "x"))
    assert.not_matches("202", select(3, plain:receive(100)))
    certify(host)
    host:reload()
    assert.equal(200, request(hooks .. "/hook", "x").status)
    assert.equal(2, request(host.http_url .. "/api/purge?destination=secure", "").json.count)
  end)
end)
