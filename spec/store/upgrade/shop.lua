-- A host with some of everything that a database holds: `fill` puts it there, and `verify` checks that
-- it is all still there and still works. format_1.sql is what `fill` left when 0.1.0 ran it.
local assert = require("luassert")
local Host = require("spec.support.host")
local recorder = require("spec.support.recorder")
local stomp = require("spec.support.stomp")

local shop = {}

local YEAR_MS = 365 * 24 * 3600 * 1000
local BINARY = "\0\255\r\n\0"

local PAY = [[return {
  activationConfig = { destinationLookup = "pay" },
  migrations = { paid = "CREATE TABLE paid (id)" },
  onMessage = function(message, ctx)
    if ctx:once(message.body) then ctx.db:exec("INSERT INTO paid VALUES (?)", message.body) end
  end,
}]]

function shop.host()
  local durable = { destinationLookup = "/topic/news", subscriptionDurability = "Durable" }
  local listeners = recorder.listeners({
    left = durable,
    right = durable,
    orders = { destinationLookup = "orders", maxSession = 1 },
    flaky = { destinationLookup = "flaky", redeliveryDelay = 1000 },
    stuck = { destinationLookup = "stuck", redeliveryDelay = YEAR_MS, maxRedeliveryDelay = YEAR_MS },
  })
  listeners.pay = PAY
  return Host.new({ listeners = listeners, config = { dedupWindow = YEAR_MS } })
end

local function numbered(prefix, count)
  local bodies = {}
  for number = 1, count do
    bodies[number] = prefix .. number
  end
  return bodies
end

local function pause(host, listener)
  recorder.api(host, "pause", { listener = listener })
end

function shop.fill(host)
  host:send("pay", "p1")
  host:send("/topic/news", "bad", { reject = "no thanks", region = "EU" })
  host:send_all({ { "stuck", "first", { fail = 9, JMSXGroupID = "g" } }, { "stuck", "second", { JMSXGroupID = "g" } } })
  recorder.await_status(host, "pay", { acknowledged = 1 })
  recorder.await_status(host, "DLQ.news", { depth = 2 })
  recorder.await_status(host, "stuck", { retrying = 1 })
  host:send("flaky", "again", { fail = 1 })
  recorder.await_status(host, "flaky", { retrying = 1 })
  for _, listener in ipairs({ "flaky", "orders", "right" }) do
    pause(host, listener)
  end
  local backlog = {}
  for index, body in ipairs(numbered("o", 70)) do
    backlog[index] = { "orders", body, { ["dedup-id"] = body } }
  end
  host:send_all(backlog)
  host:send("orders", "urgent", { priority = 9 })
  host:send("orders", "soon", { delay = 300, priority = 0 })
  host:send("orders", "some day", { delay = YEAR_MS })
  host:send("/topic/news", "good")
  recorder.await(host, "left", { "good" })
  -- A finished message leaves a hole in its segment.
  host:send_all({ { "raw", "taken" }, { "raw", BINARY, { ["correlation-id"] = "c", ttl = YEAR_MS, colour = "red" } } })
  assert.equal(0, host:command({ "receive", "raw", "--limit", "1" }).status)
  host:query("CREATE VIEW broken AS SELECT * FROM missing")
end

local function verify_dead_letters(host)
  local letters = recorder.api(host, "dlq/show", { queue = "DLQ.news" }).messages
  assert.equal(2, #letters)
  assert.equal(letters[1].id, letters[2].id)
  assert.not_equal(assert(letters[1].letterId), assert(letters[2].letterId))
  assert.same({ "no thanks", "EU" }, { letters[1].properties.deadLetterReason, letters[1].properties.region })
  recorder.open_gate(host, "no thanks")
  assert.equal(2, recorder.api(host, "dlq/retry", { all = true }).count)
  recorder.await(host, "left", { "good", "bad" })
  recorder.await(host, "right", { "good", "bad" })
end

function shop.verify(host)
  for _, listener in ipairs({ "flaky", "orders", "right" }) do
    assert.equal("paused", host:listener(listener).state)
  end
  recorder.await_status(host, "orders", { depth = 73, delayed = 1, damaged = 0 })
  host:send("orders", "repeated", { ["dedup-id"] = "o7" })
  host:send_all({ { "pay", "p1" }, { "pay", "p2" } })
  for _, listener in ipairs({ "flaky", "orders", "right" }) do
    recorder.api(host, "resume", { listener = listener })
  end
  local orders = numbered("o", 70)
  table.insert(orders, 1, "urgent")
  table.insert(orders, "soon")
  recorder.await(host, "orders", orders)
  recorder.await(host, "flaky", { "again" })
  assert.equal(2, host:value("SELECT count FROM seen WHERE body = 'again'"))
  recorder.await_status(host, "pay", { acknowledged = 2 })
  assert.same({ "p1", "p2" }, host:column("SELECT id FROM paid"))
  recorder.await(host, "right", { "good" })
  verify_dead_letters(host)
  recorder.await_status(host, "orders", { depth = 1, delayed = 1 })
  recorder.await_status(host, "stuck", { depth = 2, retrying = 1 })
  assert.same({}, recorder.seen(host, "stuck"))

  local client = stomp.connect(host)
  client:subscribe("raw")
  local raw = client:message()
  assert.same({ BINARY, "c", "red" }, { raw.body, raw.headers["correlation-id"], raw.headers.colour })
  assert.equal(YEAR_MS, raw.headers.expires - raw.headers.timestamp)
end

return shop
