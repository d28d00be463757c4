local Host = require("spec.support.host")
local curl = require("spec.support.curl")
local disk = require("spec.torture.disk")
local mime = require("mime")
local system = require("spec.support.system")

local function start(webhooks, options)
  options = options or {}
  local address = "http://127.0.0.1:" .. system.free_port()
  options.config = { webhookUrl = address, webhooks = webhooks }
  local host = Host.start(options)
  function host.post(path, body, headers)
    return curl.request(address .. path, { body = body, headers = headers })
  end
  function host.route(others)
    host:configure({ webhookUrl = address, webhooks = others })
    host:reload()
  end
  return host
end

local function hmac(secret, text)
  return system.run({ "openssl", "dgst", "-sha256", "-hmac", secret, "-r" }, { stdin = text }).stdout:match("%x+")
end

local function hmac_base64(secret, text)
  return (mime.b64((hmac(secret, text):gsub("..", function(pair) return string.char(tonumber(pair, 16)) end))))
end

-- The headers that each sender would give a body.
local SIGNERS = {
  github = function(secret, body) return { "X-Hub-Signature-256: sha256=" .. hmac(secret, body) } end,
  stripe = function(secret, body, time)
    local wrong, right = ("0"):rep(64), hmac(secret, time .. "." .. body)
    return { ("Stripe-Signature: t=%d,v1=%s,v1=%s,v0=%s"):format(time, wrong, right, wrong) }
  end,
  slack = function(secret, body, time)
    local signature = hmac(secret, "v0:" .. time .. ":" .. body)
    return { "X-Slack-Request-Timestamp: " .. time, "X-Slack-Signature: v0=" .. signature }
  end,
  standard = function(secret, body, time)
    local id = "msg_" .. body
    return {
      "webhook-id: " .. id, "webhook-timestamp: " .. time,
      "webhook-signature: v1a,AAAA v1,AAAA v1," .. hmac_base64(secret, id .. "." .. time .. "." .. body),
    }
  end,
}

local function configured(scheme, secret)
  return scheme == "standard" and "whsec_" .. mime.b64(secret) or secret
end

describe("a signed webhook #concurrent", function()
  for scheme, sign in pairs(SIGNERS) do
    it("is stored once if it is genuine and fresh, and otherwise not at all: " .. scheme, function()
      local function routes(...)
        local secrets = {}
        for index, secret in ipairs({ ... }) do
          secrets[index] = configured(scheme, secret)
        end
        return { ["/in"] = { destination = "in", verify = scheme, secret = secrets } }
      end
      local host, now = start(routes("old", "new")), os.time()
      local function status(body, headers) return host.post("/in", body, headers).status end
      assert.equal(401, status("forged"))
      assert.equal(401, status("forged", sign("other", "forged", now)))
      assert.equal(401, status("changed", sign("old", "genuine", now)))
      for index in ipairs(sign("old", "partial", now)) do
        local headers = sign("old", "partial", now)
        local whole = table.remove(headers, index)
        assert.equal(401, status("partial", headers), whole)
        table.insert(headers, (whole:gsub(":.*", ";"))) -- curl's spelling of an empty header
        assert.equal(401, status("partial", headers), whole)
      end
      for _, time in ipairs(scheme ~= "github" and { now - 400, now + 400 } or {}) do
        assert.matches("from the host's clock", host.post("/in", "stale", sign("old", "stale", time)).json.error)
      end
      assert.equal(200, status("first", sign("old", "first", now)))
      assert.equal(200, status("second", sign("new", "second", now - 200)))

      host:kill()
      host:restart()
      assert.equal(200, status("first", sign("old", "first", now)))
      assert.equal(200, status("first", sign("new", "first", now + 1)))
      host.route(routes("new"))
      assert.equal(401, status("third", sign("old", "third", now)))
      assert.same({ "first", "second" }, select(2, curl.browse(host, "in")))
    end)
  end

  it("knows a Stripe event by its id, and keeps the ids of two paths apart", function()
    local route = { destination = "in", verify = "stripe", secret = "whsec_text" }
    local host = start({ ["/a"] = route, ["/b"] = { destination = "in", verify = "stripe", secret = "whsec_text" } })
    local function post(path, id, pending)
      local body = ('{"data":{"id":"pi_1","list":[1,{"id":2},[]]},"id":"%s","pending_webhooks":%d}'):format(id, pending)
      assert.equal(200, host.post(path, body, SIGNERS.stripe(route.secret, body, os.time())).status)
      return host:depth("in")
    end
    assert.same({ 1, 1, 2, 3 },
      { post("/a", "evt_1", 2), post("/a", "evt_1", 1), post("/a", "evt_2", 1), post("/b", "evt_1", 1) })
  end)
end)

-- libfaketime and the sanitizers both take over the clock's functions.
describe("the example in its sender's documentation #resources", function()
  local STANDARD = "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="
  for name, example in pairs({
    github = {
      secret = "It's a Secret to Everybody",
      body = "Hello, World!",
      headers = { "X-Hub-Signature-256: sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17" },
    },
    slack = {
      secret = "8f742231b10e8888abcd99yyyzzz85a5",
      time = 1531420618,
      body = "token=xyzz0WbapA4vBCDEFasx0q6G&team_id=T1DC2JH3J&team_domain=testteamnow&channel_id=G8PSS9T3V"
        .. "&channel_name=foobar&user_id=U2CERLKJA&user_name=roadrunner&command=%2Fwebhook-collect&text="
        .. "&response_url=https%3A%2F%2Fhooks.slack.com%2Fcommands%2FT1DC2JH3J%2F397700885554%2F"
        .. "96rGlfmibIGlgcZRskXaIFfN&trigger_id=398738663015.47445629121.803a0bc887a14d10d2c447fce8b6703c",
      headers = {
        "X-Slack-Request-Timestamp: 1531420618",
        "X-Slack-Signature: v0=a2114d57b48eac39b9ad189dd8316235a7b4a8d21a10bd27519666489c69b503",
      },
    },
    standard = {
      secret = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw",
      time = 1614265330,
      body = '{"test": 2432232314}',
      headers = {
        "webhook-id: msg_p5jXN8AQM9LWM0D4loKWxJek", "webhook-timestamp: 1614265330", "webhook-signature: " .. STANDARD,
      },
      aliases = {
        "svix-id: msg_p5jXN8AQM9LWM0D4loKWxJek", "svix-timestamp: 1614265330", "svix-signature: " .. STANDARD,
      },
    },
  }) do
    it("is accepted: " .. name, function()
      local library = system.run({ "dpkg", "-L", "libfaketime" }).stdout:match("%S+/libfaketimeMT%.so%.1")
      local offset = ("FAKETIME=%+d"):format((example.time or os.time()) - os.time())
      local host = start({ ["/in"] = { destination = "in", verify = name, secret = example.secret } }, {
        wrapper = disk.preload(library, offset, "FAKETIME_DONT_FAKE_MONOTONIC=1", "FAKETIME_FORCE_MONOTONIC_FIX=0"),
      })
      for _, headers in ipairs({ example.headers, example.aliases }) do
        assert.equal(200, host.post("/in", example.body, headers).status)
      end
      assert.same({ example.body }, select(2, curl.browse(host, "in")))
    end)
  end
end)

describe("a webhook with a password #concurrent", function()
  it("checks it before the body, and neither stores nor logs it", function()
    local host = start({
      ["/basic"] = { destination = "in", verify = "basic", secret = "shop:sesame:1" },
      ["/token"] = { destination = "in", verify = "token", secret = { "sesame+/=", "sesame2" } },
    })
    local function basic(text) return { "Authorization: Basic " .. mime.b64(text) } end
    local refused = host.post("/basic", "x", { "Expect: 100-continue" })
    assert.same({ 401, false, 'Basic realm="moonbean"' },
      { refused.status, refused.continued, refused.headers["www-authenticate"] })
    for _, case in ipairs({
      { 401, "/basic", basic("shop:sesame") },
      { 401, "/basic?token=shop:sesame:1" },
      { 401, "/token?token=" },
      { 401, "/token?token=sesame" },
      { 401, "/token", basic("sesame2") },
      { 200, "/basic", basic("shop:sesame:1") },
      { 200, "/token", { "Authorization: bearer sesame2" } },
      { 200, "/token?a=1&token=sesame+/=&b=%20", { "X-Original-URI: /hooks/token?a=1&token=sesame+/=&b=%20" } },
      { 200, "/token?token=sesame%2B%2F%3D" },
    }) do
      assert.equal(case[1], host.post(case[2], "x", case[3]).status, case[2])
    end
    local messages = curl.browse(host, "in")
    assert.same({ 4, "a=1&b=%20" }, { #messages, messages[3].properties.webhookQuery })
    assert.not_matches("sesame", require("dkjson").encode(messages) .. host:log())
  end)
end)

describe("a webhook with a reply #concurrent", function()
  it("is answered by its listener, GET included, and a repeat does not wait", function()
    local host = start({
      ["/open"] = { destination = "asked", reply = true },
      ["/signed"] = { destination = "asked", reply = true, verify = "github", secret = "s" },
      ["/unheard"] = { destination = "unheard", reply = true, replyTimeout = "50ms" },
    }, {
      listeners = { asked = [[return {
        activationConfig = { destinationLookup = "asked" },
        onMessage = function(message, ctx)
          local text = message.properties.webhookMethod .. " " .. message.properties.webhookQuery .. message.body
          ctx:reply(text, { contentType = "text/plain" })
        end,
      }]] },
    })
    local response = host.post("/open?hub.challenge=17")
    assert.same({ 200, "text/plain", "GET hub.challenge=17" },
      { response.status, response.headers["content-type"], response.body })
    assert.equal(403, host.post("/open", nil, { "Sec-Fetch-Site: cross-site" }).status)
    assert.equal(401, host.post("/signed").status)
    assert.equal("POST hi", host.post("/signed", "hi", SIGNERS.github("s", "hi")).body)
    response = host.post("/signed", "hi", SIGNERS.github("s", "hi"))
    assert.same({ 200, { count = 1 } }, { response.status, response.json })
    assert.same({ 504, 1 }, { host.post("/unheard", "x").status, host:depth("unheard") })
  end)
end)

describe("moonbean check", function()
  for expected, entry in pairs({
    ["secret: is required with verify"] = '{ destination = "a", verify = "stripe", secret = os.getenv("UNSET") }',
    ["secret: is empty"] = '{ destination = "a", verify = "stripe", secret = " " }',
    ["verify: is required with a secret"] = '{ destination = "a", secret = "sesame" }',
    ["verify: expected github, stripe"] = '{ destination = "a", verify = "gitlab", secret = "sesame" }',
    ["secret: expected user:password"] = '{ destination = "a", verify = "basic", secret = "sesame" }',
    ["secret: expected whsec_ and then base64"] = '{ destination = "a", verify = "standard", secret = "sesame!" }',
    ["secret: is an API key"] = '{ destination = "a", verify = "stripe", secret = "sk_live_sesame" }',
    ["secret: is a token"] = '{ destination = "a", verify = "slack", secret = "xoxb-sesame" }',
    ["secret: is a key for v1a"] = '{ destination = "a", verify = "standard", secret = "whpk_sesameA" }',
    ["destination: is required"] = '{ maxBytes = "1MiB" }',
    ["maxBytes: expected at least 1KiB"] = '{ destination = "a", maxBytes = 0 }',
    ["maxbytes: unknown key"] = '{ destination = "a", maxbytes = 4096 }',
    ["replyTimeout: needs reply = true"] = '{ destination = "a", replyTimeout = "1s" }',
  }) do
    it("refuses a webhook with " .. expected, function()
      local host = Host.new({ config = 'return { webhooks = { ["/in"] = ' .. entry .. " } }" })
      local result = host:command({ "check", "--conf", "moonbean.lua" })
      assert.not_equal(0, result.status)
      assert.matches("moonbean.lua:1: webhooks./in." .. expected, result.stdout .. result.stderr, 1, true)
      assert.not_matches("sesame", result.stdout .. result.stderr)
    end)
  end
end)
