local Host = require("spec.support.host")
local nng = require("spec.support.nng")
local stomp = require("spec.support.stomp")

local TOKEN_PREFIX = "secret:of-user-"

local function token(name)
  return name ~= "nobody" and TOKEN_PREFIX .. name
end

local function users()
  local patterns = { "shop.*", "/topic/shop.*", "/topic/news.#" }
  local all = {}
  for _, role in ipairs({ "producer", "consumer", "admin" }) do
    all[role] = { role = role, token = token(role) }
    all["shop_" .. role] = { role = role, token = token("shop_" .. role), destinations = patterns }
  end
  return all
end

describe("users on the STOMP and NNG ports", function()
  local host

  setup(function()
    host = Host.start({ config = { users = users(), logLevel = "debug" }, token = token("admin") })
  end)

  local function connect(name, headers)
    headers = headers or {}
    headers.passcode = token(name)
    return stomp.connect(host, headers)
  end

  local function greeting(name)
    return stomp.frame("CONNECT", { ["accept-version"] = "1.2", passcode = token(name) })
  end

  local function over_stomp(name, frames)
    local client = stomp.open(host)
    client:raw(greeting(name) .. frames .. stomp.frame("DISCONNECT", { receipt = "end" }))
    local reply
    repeat
      reply = assert(client:read())
    until reply.command == "RECEIPT" or reply.command == "ERROR"
    return reply
  end

  local T = { transaction = "t" }
  local WAYS = {
    ["STOMP"] = function(name, command, headers)
      return over_stomp(name, stomp.frame(command, headers))
    end,
    ["a STOMP transaction"] = function(name, command, headers)
      local send = stomp.frame(command, headers):gsub("\n", "\ntransaction:t\n", 1)
      return over_stomp(name, stomp.frame("BEGIN", T) .. send .. stomp.frame("COMMIT", T))
    end,
    ["NNG"] = function(name, command, headers)
      return nng.connect(host):request((token(name) and greeting(name) or "") .. stomp.frame(command, headers))
    end,
  }

  local EVERY_USER = "producer consumer admin shop_producer shop_consumer shop_admin"
  local PRODUCERS, SHOP_PRODUCERS = "producer admin", "producer admin shop_producer shop_admin"
  local CONSUMERS, SHOP_CONSUMERS = "consumer admin", "consumer admin shop_consumer shop_admin"
  for _, row in ipairs({
    { "SEND", "shop.orders", SHOP_PRODUCERS },
    { "SEND", "java:/jms/queue/shop.orders", SHOP_PRODUCERS },
    { "SEND", "shop.orders.old", PRODUCERS },
    { "SEND", "shop.c#", SHOP_PRODUCERS },
    { "SEND", "other", PRODUCERS },
    { "SEND", "news.today", PRODUCERS },
    { "SEND", "/topic/news.today", SHOP_PRODUCERS },
    { "SEND", "/remote-temp-queue/r", EVERY_USER },
    { "SEND", "shop.orders", SHOP_PRODUCERS, { ["reply-to"] = "/temp-queue/r" } },
    { "SEND", "shop.orders", PRODUCERS, { ["reply-to"] = "other" } },
    { "SUBSCRIBE", "shop.orders", SHOP_CONSUMERS },
    { "SUBSCRIBE", "DLQ.shop.orders", CONSUMERS },
    { "SUBSCRIBE", "/topic/shop.*", SHOP_CONSUMERS },
    { "SUBSCRIBE", "/topic/shop.#", CONSUMERS },
    { "SUBSCRIBE", "/topic/shop.#1", SHOP_CONSUMERS },
    { "SUBSCRIBE", "/topic/shop.c#.#", CONSUMERS },
    { "SUBSCRIBE", "/topic/*.orders", CONSUMERS },
    { "SUBSCRIBE", "/topic/#", CONSUMERS },
    { "SUBSCRIBE", "/topic/news.*.#", SHOP_CONSUMERS },
    { "SUBSCRIBE", "/topic/shop.a", SHOP_CONSUMERS, { ["durable-subscription-name"] = "d" } },
    { "SUBSCRIBE", "/temp-queue/r", EVERY_USER },
    { "SUBSCRIBE", "/remote-temp-queue/r", "" },
  }) do
    local command, destination, allowed, headers = row[1], row[2], row[3], row[4] or {}
    local detail = next(headers) and (" with %s:%s"):format(next(headers)) or ""
    headers.destination = destination
    for way, attempt in pairs(command == "SEND" and WAYS or { STOMP = WAYS.STOMP }) do
      it(("allows %s %s%s over %s to: %s"):format(command, destination, detail, way, allowed), function()
        local expected, actual = {}, {}
        for name in (EVERY_USER .. " nobody stranger"):gmatch("%S+") do
          expected[name] = (" " .. allowed .. " "):find(" " .. name .. " ", 1, true) and "RECEIPT" or "denied"
          local reply = attempt(name, command, headers)
          actual[name] = reply.headers.code or reply.command
        end
        assert.same(expected, actual)
      end)
    end
  end

  it("lets no confined user take over or delete a subscription, and no producer delete one", function()
    local name = { id = "s", ["durable-subscription-name"] = "ledger" }
    connect("admin"):subscribe("/topic/payments", name):disconnect()
    host:send("/topic/payments", "private")
    connect("shop_consumer"):subscribe("/topic/shop.a", name):call("UNSUBSCRIBE", name)
    assert.equal("not_found", connect("shop_consumer"):try("UNSUBSCRIBE", name).headers.code)
    assert.equal("denied", connect("producer"):try("UNSUBSCRIBE", name).headers.code)
    assert.equal("private", connect("consumer"):subscribe("/topic/payments", name):message().body)
  end)

  it("carries the command line's token", function()
    local function as(name, ...)
      return host:command({ ... }, { env = { MOONBEAN_TOKEN = token(name) } })
    end
    assert.equal(0, as("producer", "send", "commands", "hi").status)
    assert.matches("may not send", as("consumer", "send", "commands", "hi").stderr)
    assert.matches("may not consume", as("producer", "receive", "commands").stderr)
    assert.equal("hi\n", as("consumer", "receive", "commands", "--limit", "1").stdout)
  end)

  it("never repeats a token, even from a malformed frame", function()
    local said = {}
    for _, text in ipairs({
      greeting("stranger"),
      token("admin") .. "\n\n\0",
      "CONNECT\npasscode " .. token("admin"):gsub(":", "") .. "\n\n\0",
    }) do
      local client = stomp.open(host)
      client:raw(text)
      said[#said + 1] = client:expect("ERROR").body .. nng.connect(host):request(text).body
    end
    host:reload()
    assert.not_matches("of-user-", table.concat(said) .. host:log(), 1, true)
  end)

  it("applies a reload's users to open connections", function()
    local removed, narrowed = connect("shop_admin"), connect("consumer"):subscribe("other")
    local demoted, kept = connect("producer"), connect("shop_producer")
    local requester, request = nng.connect(host), greeting("shop_admin") .. "SEND\ndestination:shop.a\n\n"
    assert.equal("RECEIPT", requester:request(request).command)
    demoted:call("BEGIN", T)
    demoted:send("other", "x", T)
    local changed = users()
    changed.shop_admin, changed.consumer.destinations, changed.producer.role = nil, { "shop.*" }, "consumer"
    host:configure({ users = changed })
    host:reload()
    assert.equal("denied", removed:expect("ERROR").headers.code)
    assert.matches("may not consume", narrowed:try("DISCONNECT").body)
    assert.equal("denied", demoted:try("COMMIT", T).headers.code)
    assert.equal("denied", requester:request(request).headers.code)
    kept:send("shop.orders", "x")
  end)
end)

describe("an address beyond loopback", function()
  local function exposed(way, options)
    local host = Host.new(options)
    host[way .. "_url"] = host[way .. "_url"]:gsub("127.0.0.1", "0.0.0.0")
    return host
  end

  for _, way in ipairs({ "stomp", "nng", "http" }) do
    it("is refused without credentials: " .. way, function()
      local host = exposed(way):launch()
      assert.not_equal(0, host.process:wait())
      assert.matches("MOONBEAN_TOKEN", host:log())
    end)
  end

  it("keeps its users if a reload would remove the last", function()
    local host = exposed("stomp", { config = { users = users() } }):restart()
    host:configure({})
    assert.matches("loopback", host:reload())
    assert.has_error(function() stomp.connect(host) end)
    stomp.connect(host, { passcode = token("producer") }):send("q", "x")
  end)
end)

describe("a port that is in use", function()
  for _, way in ipairs({ "stomp", "nng" }) do
    it("is named in the error: " .. way, function()
      local first, second = Host.start(), Host.new()
      second[way .. "_url"] = first[way .. "_url"]
      assert.not_equal(0, second:launch().process:wait())
      assert.matches(first[way .. "_port"] .. ".*in use", second:log())
    end)
  end
end)
