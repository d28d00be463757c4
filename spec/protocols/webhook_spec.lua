local Host = require("spec.support.host")
local curl = require("spec.support.curl")
local mime = require("mime")
local system = require("spec.support.system")

describe("webhooks #concurrent", function()
  local host, address

  local function configuration(webhooks)
    return { webhookUrl = address, webhooks = webhooks, limits = { body = 1000 } }
  end

  local function post(path, body, ...)
    return curl.request(address .. path, { body = body, headers = { ... } })
  end

  setup(function()
    address = "http://127.0.0.1:" .. system.free_port()
    host = Host.start({
      env = { MOONBEAN_TOKEN = "an-admin-token-for-specs" },
      config = configuration({ ["/shop/paid"] = "paid", ["/raw"] = "raw", ["/plain"] = "plain" }),
    })
  end)

  it("need no token, and turn headers into properties, less credentials", function()
    local response = post("/shop/paid?shop=a%20b", "{}", "X-Shop-Event: Order Paid  ", "Host: hooks.example",
      "Content-Type: application/json", "User-Agent:", "Accept:", "Authorization: Basic secret", "Cookie: a=secret",
      "Proxy-Authorization: secret")
    assert.equal(200, response.status)
    local message = curl.browse(host, "paid")[1]
    assert.same({ response.json.id, "application/json" }, { message.id, message.contentType })
    assert.same({
      ["x-shop-event"] = "Order Paid",
      host = "hooks.example",
      ["content-type"] = "application/json",
      ["content-length"] = "2",
      webhookMethod = "POST",
      webhookPath = "/shop/paid",
      webhookQuery = "shop=a%20b",
    }, message.properties)
  end)

  it("join a repeated header, and take a CloudEvents sender's Origin for no web page's", function()
    assert.equal(200, post("/shop/paid", "", "Via: b", "Origin: eventgrid.azure.net", "VIA: a", "Via: c").status)
    assert.equal("b, a, c", curl.browse(host, "paid")[2].properties.via)
    assert.equal(403, post("/shop/paid", "", "Origin: null").status)
  end)

  it("keep the body byte for byte, as one message", function()
    local body = "\239\187\191{}\r\n\r\n\0\255{}\n"
    assert.equal(200, post("/raw", body, "Content-Type: application/jsonl", "Transfer-Encoding: chunked").status)
    local messages = curl.browse(host, "raw")
    assert.same({ 1, body }, { #messages, (mime.unb64(messages[1].bodyBase64)) })
  end)

  it("give the sender no say in how the message is delivered", function()
    for _ = 1, 2 do
      assert.equal(200, post("/plain?delay=99999", "x", "Priority: u=1", "Persistent: false", "Destination: other",
        "Reply-To: other", "Delay: 99999", "Dedup-Id: a", "Idempotency-Key: a").status)
    end
    local message = curl.browse(host, "plain")[2]
    assert.same({ 4, "PERSISTENT", "waiting", "u=1" },
      { message.priority, message.deliveryMode, message.state, message.properties.priority, message.replyTo })
  end)

  it("serve nothing else on their port", function()
    for _, path in ipairs({ "/", "/queue/paid", "/api/status", "/metrics", "/shop" }) do
      assert.equal(404, curl.request(address .. path, { body = "", token = host.token }).status, path)
    end
    assert.equal(405, post("/raw").status)
    local before = host:depth("raw")
    assert.equal(200, curl.request(address .. "/raw", { args = { "--head", "--output", "/dev/null" } }).status)
    assert.equal(before, host:depth("raw"))
    assert.equal(413, post("/raw", ("x"):rep(1001)).status)
    assert.equal(403, post("/raw", "x", "Origin: " .. address).status)
  end)

  it("follow the configuration on a reload", function()
    host:configure(configuration({ ["/new"] = "new" }))
    host:reload()
    assert.same({ 200, 404 }, { post("/new", "x").status, post("/raw", "x").status })
    assert.equal(1, host:depth("new"))
  end)
end)

describe("an unverified webhook whose messages are all rejected", function()
  local MiB = 2 ^ 20

  local function start(route)
    local port = system.free_port()
    local host = Host.start({
      listeners = { strict = [[return {
        activationConfig = { destinationLookup = "hooks" },
        onMessage = function(_, ctx) ctx:reject("forged") end,
      }]] },
      config = { webhookUrl = "http://127.0.0.1:" .. port, webhooks = { ["/in"] = route, ["/other"] = "hooks" } },
    })
    return host, function(path, size)
      local connection = curl.connect(port, curl.post_text(path, ("x"):rep(size)))
      local response = curl.receive(connection)
      connection:close()
      return response
    end
  end

  it("is refused past 256 MiB by default #resources", function()
    local host, post = start("hooks")
    local accepted = 0
    while accepted < 18 and post("/in", 15 * MiB).status < 300 do
      accepted = accepted + 1
      -- Until its commit, a dead letter counts beside its original.
      host:eventually(function() return host:depth("hooks") == 0 and host:depth("DLQ.hooks") == accepted end)
    end
    assert.equal(17, accepted)
  end)

  it("is refused past its maxBytes, through a restart, until its dead letters are dropped", function()
    local host, post = start({ destination = "hooks", maxBytes = "1MiB" })
    for count = 1, 3 do
      assert.equal(200, post("/in", 300000).status)
      host:eventually(function() return host:depth("DLQ.hooks") == count end)
    end
    for _ = 1, 2 do
      local response = post("/in", 300000)
      assert.same({ 429, "over_quota", "1" }, { response.status, response.json.code, response.headers["retry-after"] })
      assert.matches("/in.*maxBytes", response.json.error)
      host:kill()
      host:restart()
    end
    assert.equal(200, post("/other", 300000).status)
    curl.api(host, "dlq/drop", { all = true })
    host:eventually(function() return post("/in", 900000).status == 200 end)
  end)
end)

describe("the example GitHub listener", function()
  it("takes a delivery that openssl signed, and dead-letters a forged one", function()
    local address, body = "http://127.0.0.1:" .. system.free_port(), '{"ref": "café"}\r\n'
    local host = Host.start({
      listeners = {
        github_webhook = system.read("listeners/github_webhook.lua"),
        pushes = [[return {
          activationConfig = { destinationLookup = "/topic/github.push", deliveryActive = false },
          onMessage = function() end,
        }]],
      },
      config = {
        webhookUrl = address,
        webhooks = { ["/github"] = "github-webhooks" },
        listeners = { github_webhook = { settings = { secret = "shared" } } },
      },
    })
    local digest = system.run({ "openssl", "dgst", "-sha256", "-hmac", "shared", "-r" }, { stdin = body }).stdout
    local headers = { "X-GitHub-Event: push", "X-Hub-Signature-256: sha256=" .. digest:match("%x+") }
    for _, sent in ipairs({ body, body .. " " }) do
      assert.equal(200, curl.request(address .. "/github", { body = sent, headers = headers }).status)
    end
    host:eventually(function()
      assert.same({ body }, select(2, curl.browse(host, "/subscription/pushes")))
      assert.same({ body .. " " }, select(2, curl.browse(host, "DLQ.github-webhooks")))
    end)
  end)
end)
