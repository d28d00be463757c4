-- Any host's commands and API show, and act on, the queues and dead letters in PostgreSQL.
local Host = require("spec.support.host")
local Postgres = require("spec.support.postgres")
local json = require("dkjson")

local LISTENER = [[return {
  activationConfig = { connectionFactoryLookup = "shop", dataSourceLookup = "shop", destinationLookup = %q,
    maxDeliveries = 2, redeliveryDelay = 1, %s },
  onMessage = function(message, ctx)
    if not ctx.db:value("SELECT true FROM cures") then
      if message.body == "reject" then return ctx:reject("no thanks") end
      assert(message.body ~= "fail", "it failed")
    end
    ctx.db:write("INSERT INTO seen VALUES (?, ?, ?)", %q, message.body, message.id)
  end,
}]]

describe("the shared queues in the commands", function()
  local server, db

  setup(function() server = Postgres.start() end)

  before_each(function()
    db = server:database():install()
    db:query("CREATE TABLE seen (listener text, body text, id text); CREATE TABLE cures ()")
  end)

  local function start(listeners, config, options)
    options, config = options or {}, config or {}
    config.connections = { shop = db.connection }
    options.config, options.listeners = config, {}
    for name, each in pairs(listeners or {}) do
      options.listeners[name] = LISTENER:format(each[1], each[2] or "", name)
    end
    return Host.start(options)
  end

  local function shared(host, name)
    for _, queue in ipairs(host:status().destinations) do
      if queue.name == name and queue.connection == "shop" then return queue end
    end
  end

  local function bodies(reply)
    local list = {}
    for index, message in ipairs(reply.messages) do
      list[index] = message.body
    end
    return list
  end

  local function refusal(host, args)
    local result = host:command(args)
    assert.not_equal(0, result.status)
    return result.stderr
  end

  it("browses, counts and purges a queue that nobody consumes", function()
    db:query([[SELECT moonbean.send('orders', n::text, json_build_object('n', n)) FROM generate_series(1, 5000) n;
      SELECT moonbean.send('orders', 'later', '{"delay": 3600000}'),
        moonbean.send('orders', 'first', '{"priority": 9}')]])
    local host = start()
    local queue = shared(host, "/queue/orders")
    assert.same({ 5002, 1, 0, "queue" }, { queue.depth, queue.delayed, queue.inFlight, queue.kind })
    assert.matches("/queue/orders%s+shop%s+5002", host:command({ "status" }).stdout)
    assert.matches('moonbean_destination_depth{destination="/queue/orders",connection="shop"} 5002\n',
      select(2, host:request("GET", "/metrics")), 1, true)

    assert.same({ "first", "1", "2" }, bodies(host:json({ "browse", "orders", "--limit", "3" })))
    local all = host:json({ "browse", "orders", "--limit", "9999" }).messages
    assert.same({ 5002, "delayed", "shop" }, { #all, all[5002].state, all[1].connection })
    assert.same({ "4999", "5000" }, bodies(host:json({ "browse", "orders", "--selector", "n > 4998" })))
    assert.same({ "7" }, bodies(host:json({ "browse", "orders", all[8].id })))

    assert.equal(4000, host:json({ "purge", "orders", "--selector", "n > 1000", "--dry-run" }).count)
    assert.equal(10, host:json({ "purge", "orders", "--limit", "10" }).count)
    assert.equal(4992, host:json({ "purge", "orders" }).count)
    assert.equal(0, db:value("SELECT count(*) FROM moonbean.messages"))
    assert.matches("there is no /queue/nothing", refusal(host, { "browse", "nothing" }))
  end)

  it("estimates the depth of a very long queue", function()
    db:query([[INSERT INTO moonbean.messages (queue, place, sent_at, id, priority, body)
      SELECT '/queue/long', n, 0, '00000000-0000-0000-0000-000000000000', 9, '' FROM generate_series(1, 300000) n]])
    local queue = shared(start(), "/queue/long")
    assert.is_true(queue.estimated)
    assert.near(300000, queue.depth, 45000)
  end)

  it("does not purge two queues that only share a name", function()
    local host = start()
    host:send("orders", "here")
    host:json({ "send", "orders", "there", "--connection", "shop" })
    assert.same({ "here", "there" }, bodies(host:json({ "browse", "orders" })))
    assert.matches("choose with --local or --connection shop", refusal(host, { "purge", "orders" }), 1, true)
    assert.equal(1, host:json({ "purge", "orders", "--connection", "shop" }).count)
    assert.same({ "here" }, bodies(host:json({ "browse", "orders", "--local" })))
    assert.matches("no PostgreSQL connection other", refusal(host, { "browse", "orders", "--connection", "other" }))
  end)

  it("leaves alone what another host holds", function()
    local busy = Host.start({ config = { connections = { shop = db.connection } }, listeners = { orders = [[return {
      activationConfig = { connectionFactoryLookup = "shop", destinationLookup = "orders" },
      onMessage = function(_, ctx) ctx:snooze("1h") end,
    }]] } })
    db:query("SELECT moonbean.send('orders', 'held')")
    local other = start()
    busy:eventually(function() return other:json({ "browse", "orders" }).messages[1].state == "retrying" end)
    assert.same({ "orders" }, shared(other, "/queue/orders").consumers)
    assert.equal(0, other:json({ "purge", "orders" }).count)
    busy:json({ "pause", "orders" })
    busy:eventually(function() return other:json({ "purge", "orders" }).count == 1 end)
  end)

  it("sends with headers, lines and dedup ids", function()
    local host, bytes = start(), "\0\255\r\n"
    host:json({ "send", "orders", "--connection", "shop", "--priority", "7", "-p", "region=EU" }, { stdin = bytes })
    assert.equal(bytes, db:value("SELECT body FROM moonbean.messages"))
    local message = host:json({ "browse", "orders" }).messages[1]
    assert.same({ 7, "EU" }, { message.priority, message.properties.region })
    for _ = 1, 2 do
      local args = { "send", "lines", "--connection", "shop", "--lines", "-", "--dedup-id", "file" }
      assert.equal(3, host:json(args, { stdin = "a\r\nb\n\nc\n" }).sent)
    end
    assert.same({ "a", "b", "c" }, bodies(host:json({ "browse", "lines" })))
    assert.matches("ttl: expected a whole",
      refusal(host, { "send", "x", "y", "--connection", "shop", "-p", "ttl=soon" }))
  end)

  it("finds a destroyed host's dead letters, and retries each for the listener that failed it", function()
    local listeners = { audit = { "/topic/orders", 'deadLetterQueue = "audit.failed"' }, billing = { "/topic/orders" } }
    local doomed, bare = start(listeners), start()
    doomed:eventually(function() return db:value("SELECT count(*) FROM moonbean.queues WHERE topic > ''") == 2 end)
    local id = db:value("SELECT moonbean.send('/topic/orders', body) FROM unnest('{fail,reject}'::text[]) body")
    doomed:eventually(function() return bare:json({ "dlq", "list" }).count == 4 end)
    assert.equal(0, doomed:json({ "dlq", "list", "--local" }).count)
    doomed:kill()

    local letters = bare:json({ "dlq", "show", id }).messages
    assert.same({ "/queue/DLQ.orders", "/queue/audit.failed" }, { letters[1].queue, letters[2].queue })
    assert.matches("it failed", letters[1].properties.deadLetterReason)
    assert.matches('moonbean_destination_dead_letters{destination="/queue/audit.failed",connection="shop"} 2\n',
      select(2, bare:request("GET", "/metrics")), 1, true)
    assert.equal(2, bare:json({ "dlq", "drop", "--selector", "deadLetterReason = 'no thanks'" }).count)

    db:query("INSERT INTO cures DEFAULT VALUES")
    assert.equal(1, bare:json({ "dlq", "retry", letters[2].letterId }).count)
    local heir = start(listeners)
    heir:eventually(function() return db:value("SELECT count(*) FROM moonbean.messages") == 1 end)
    assert.same({ { listener = "audit", body = "fail", id = id } }, db:query("SELECT * FROM seen"))
  end)

  it("deletes a subscription once it has no consumer", function()
    local host = start({ audit = { "/topic/orders.#" } })
    host:eventually(function() return shared(host, "/subscription/audit").consumers[1] == "audit" end)
    assert.matches("in use by audit", refusal(host, { "unsubscribe", "audit" }))
    host:stop()
    db:query("SELECT moonbean.send('/topic/orders.eu', 'x')")
    local other = start()
    assert.is_true(shared(other, "/subscription/audit").orphan)
    assert.equal(1, other:json({ "unsubscribe", "audit" }).count)
    db:query("SELECT moonbean.send('/topic/orders.eu', 'y')")
    assert.equal(0, db:value("SELECT count(*) FROM moonbean.messages"))
  end)

  it("keeps to the roles", function()
    db:query("SELECT moonbean.send('orders', 'x'), moonbean.send('payments', 'y')")
    local function user(role, letter) return { role = role, token = letter:rep(32), destinations = { "orders" } } end
    local host = start({}, { users = { p = user("producer", "p"), c = user("consumer", "c"), a = user("admin", "a") } })
    local function status(letter, route, args)
      return (host:request("POST", "/api/" .. route, json.encode(args),
        { authorization = "Bearer " .. letter:rep(32) }))
    end
    local function send(letter, destination)
      return status(letter, "send", { connection = "shop", destination = destination, messages = { { body = "z" } } })
    end
    assert.same({ 200, 403, 403 }, { send("p", "orders"), send("p", "payments"), send("c", "orders") })
    assert.equal(200, status("c", "browse", { destination = "orders" }))
    assert.equal(403, status("c", "browse", { destination = "payments" }))
    assert.equal(403, status("c", "purge", { destination = "orders" }))
    assert.equal(403, status("a", "browse", { destination = "/pending/events" }))
    assert.equal(403, status("a", "dlq/list", { connection = "shop" }))
    assert.equal(200, status("a", "purge", { destination = "orders" }))
    assert.same({ "/queue/payments" }, db:column("SELECT queue FROM moonbean.messages"))
  end)

  it("says what it cannot see while the server is down", function()
    local host = start()
    host:send("orders", "here")
    server:stop()
    finally(function() server:start() end)
    assert.matches("the queues of connection shop are not shown", host:command({ "status" }).stdout)
    assert.matches("%-%-local leaves out", refusal(host, { "dlq", "list" }))
    assert.same({ "here" }, bodies(host:json({ "browse", "orders", "--local" })))
  end)
end)
