-- What a listener on PostgreSQL sends, and the dead letters that it leaves there.
local Host = require("spec.support.host")
local Postgres = require("spec.support.postgres")
local common = require("spec.brokers.common")
local listeners = require("spec.support.listeners")

describe("a PostgreSQL listener's sends #concurrent", function()
  local server, db

  setup(function() server = Postgres.start() end)

  before_each(function()
    db = server:database():install()
    db.connection.lease = "1s"
  end)

  local function sender(code, activation)
    activation = activation or { connectionFactoryLookup = "shop", destinationLookup = "orders", maxSession = 1 }
    activation.dataSourceLookup = "shop"
    return listeners.script(activation, code)
  end

  local function new_host(scripts, config)
    config = config or {}
    config.connections = config.connections or {}
    config.connections.shop = db.connection
    return Host.new({ listeners = scripts, config = config })
  end

  local function order(count)
    db:query("SELECT moonbean.send('orders', n::text) FROM generate_series(1, $1::int) n", count)
  end

  local function count(queue)
    return db:value("SELECT count(*) FROM moonbean.messages WHERE queue LIKE $1", queue or "%")
  end

  local function bodies(host, queue)
    local list = {}
    for index, message in ipairs(host:json({ "browse", queue, "--local", "--limit", "99999" }).messages) do
      list[index] = tonumber(message.body)
    end
    return list
  end

  local function upto(last)
    local list = {}
    for number = 1, last do
      list[number] = number
    end
    return list
  end

  local function stomp(broker)
    return { adapter = "stomp", url = broker.stomp_url, lease = "2s" }
  end

  it("keep every field and each property's type, by every route", function()
    local other = server:database()
    local function describer(connection)
      return listeners.script({ connectionFactoryLookup = connection, destinationLookup = "out" }, [[
        local p = message.properties
        ctx.db:exec("INSERT INTO seen VALUES (?)", table.concat({ message.body, message.correlationId, message.replyTo,
          message.type, message.contentType, message.groupId, message.priority, message.deliveryMode,
          message.expiration - message.timestamp, message.deliveryTime - message.timestamp, message.destination,
          tostring(p.big), type(p.yes), type(p.half), type(p.digits), p.raw }, "|"))]],
        'migrations = { seen = "CREATE TABLE IF NOT EXISTS seen (text)" }')
    end
    local scripts = { here = describer(nil), same = describer("shop"), other = describer("other") }
    scripts.orders = sender([[
      for _, connection in ipairs({ false, "shop", "other" }) do
        ctx:send("out", "\0\255", { connection = connection or nil, correlationId = "c", replyTo = "r", type = "t",
          contentType = "x/y", groupId = "g\255", priority = 7, deliveryMode = "NON_PERSISTENT", timeToLive = "1h",
          deliveryDelay = 200,
          properties = { big = 9007199254740993LL, yes = true, half = 0.5, digits = "1", raw = "\0\1" } })
      end]])
    local host = new_host(scripts, { connections = { other = other.connection } }):restart()
    order(1)
    common.await_count(host, 3)
    local expected = "\0\255|c|r|t|x/y|g\255|7|NON_PERSISTENT|3600000|200|/queue/out|"
      .. "9007199254740993|boolean|number|string|\0\1"
    assert.same({ (expected:gsub(".", function(byte) return ("%02X"):format(byte:byte()) end)) },
      host:column("SELECT DISTINCT hex(text) FROM seen"))
  end)

  it("fail only their own handler when PostgreSQL cannot take the name, and honour dedup ids", function()
    local host = new_host({ orders = sender([[
      ctx:send(message.body == "2" and "/no/such" or "out", message.body,
        { connection = "shop", dedupId = tonumber(message.body) % 3 })]],
      { connectionFactoryLookup = "shop", destinationLookup = "orders", maxSession = 1, maxDeliveries = 1 }) })
    order(9)
    host:restart():eventually(function() return count("/queue/orders") == 0 end)
    assert.same({ "1", "3", "5" },
      db:column("SELECT body FROM moonbean.messages WHERE queue = '/queue/out' ORDER BY place"))
    assert.matches("must start with", host:json({ "dlq", "list" }).groups[1].reason)
  end)

  it("answer a request on the host that it came to", function()
    local scripts = { echo = sender('ctx:reply(message.body .. "!")', { destinationLookup = "echo" }) }
    for index, host in ipairs({ new_host(scripts):restart(), new_host(scripts):restart() }) do
      assert.equal(index .. "!", host:command({ "request", "echo", tostring(index) }).stdout:match("%S+"))
    end
  end)

  it("reach the local store once and in order, through kills", function()
    local host = new_host({ orders = sender([[
      ctx:send("out", message.body)
      if tonumber(message.body) % 3 == 0 then ctx:sleep(1) end]]) })
    order(1200)
    for round = 1, 5 do
      host:restart():eventually(function() return host:depth("out") >= round * 150 end, 60)
      host:kill()
    end
    host:restart():eventually(function() return count("/pending/%") + count("/queue/orders") == 0 end, 60)
    host:eventually(function() assert.same(upto(1200), bodies(host, "out")) end)
  end)

  -- The trigger stops a handover in its second step, before or after that has taken effect.
  for _, case in ipairs({ { "before", "RAISE 'stop'" }, { "after", "PERFORM pg_advisory_xact_lock(1)" } }) do
    it("reach one store, if a host dies " .. case[1] .. " the handover and returns after a takeover", function()
      local scripts, gate = { orders = sender('ctx:send("out", message.body)') }, db:session()
      gate:query(([[SELECT pg_advisory_lock(1);
        CREATE FUNCTION stop() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN %s; RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER stop AFTER INSERT ON moonbean.receipts INITIALLY DEFERRED
          FOR EACH ROW EXECUTE FUNCTION stop()]]):format(case[2]))
      order(1)
      local first = new_host(scripts):restart()
      first:eventually(function()
        return first:log():find("stop")
          or db:value("SELECT count(*) FROM pg_locks WHERE objid = 1 AND NOT granted") == 1
      end)
      first:kill()
      gate:query("SELECT pg_advisory_unlock(1)")
      gate:query("DROP TRIGGER stop ON moonbean.receipts")
      local second = new_host(scripts):restart()
      second:eventually(function() return count() == 0 and db:value("SELECT count(*) FROM moonbean.hosts") == 1 end)
      first:restart():eventually(function() return common.link(first, "relay", "shop").state == "connected" end)
      first:eventually(function()
        assert.same(case[1] == "before" and { 0, 1 } or { 1, 0 }, { first:depth("out"), second:depth("out") })
      end)
    end)
  end

  it("wait in PostgreSQL for a full destination, and hold up no other", function()
    local host = new_host({ orders = sender('ctx:send("small", message.body) ctx:send("large", message.body)') },
      { destinations = { small = { maxDepth = 10 } } })
    order(200)
    host:restart():eventually(function() return host:depth("large") == 200 and host:depth("small") == 10 end)
    assert.equal(190, count("/pending/%"))
    host:configure({ connections = { shop = db.connection } })
    host:reload()
    host:eventually(function() assert.same(upto(200), bodies(host, "small")) end)
  end)

  it("go from a destroyed host to one that has its listener, and to no other", function()
    local scripts = { orders = sender('ctx:send("out", message.body, { deliveryDelay = "2s" })') }
    local stranger = new_host({ other = sender("", { destinationLookup = "other" }) }):restart()
    order(5)
    local doomed = new_host(scripts):restart()
    doomed:eventually(function() return count("/pending/%") == 5 end)
    doomed:kill()
    stranger:eventually(function()
      return db:value("SELECT max(due_at) + 500 < moonbean.now_ms() FROM moonbean.messages")
    end)
    assert.matches("/pending/~%x+%s+shop%s+5", stranger:command({ "status" }).stdout)
    local heir = new_host(scripts):restart()
    heir:eventually(function() assert.same(upto(5), bodies(heir, "out")) end)
  end)

  it("wait in PostgreSQL for another broker, and are forwarded in order by any host", function()
    local broker = Host.new()
    local function config() return { connections = { events = stomp(broker) } } end
    local doomed = new_host({ orders = sender([[
      ctx:send(message.body == "301" and "/no such/place" or "/queue/out", message.body,
        { connection = "events" })]]) }, config())
    order(301)
    doomed:restart():eventually(function() return count("/pending/events") == 301 end)
    assert.equal(301, #doomed:json({ "browse", "/pending/events", "--limit", "999" }).messages)
    doomed:kill()
    broker:restart()
    db:query("SELECT moonbean.end_lease(id, true) FROM moonbean.holders")
    assert.equal(0, db:value("SELECT max(deaths) FROM moonbean.messages"))
    local heir = new_host({}, config()):restart()
    heir:eventually(function() return count("/pending/%") == 0 end)
    assert.same(upto(300), bodies(broker, "out"))
    local letter = heir:json({ "dlq", "show" }).messages[1]
    assert.same({ "301", "/queue/DLQ.events", "shop" }, { letter.body, letter.queue, letter.connection })
    heir:json({ "dlq", "retry", "--all" })
    heir:eventually(function() return heir:json({ "dlq", "show" }).messages[1].letterId ~= letter.letterId end)
  end)

  it("keep a group waiting until its dead letter is stored, since that message could come again", function()
    local gate = db:session()
    gate:query("BEGIN; LOCK moonbean.letter_queues IN SHARE MODE")
    db:query([[SELECT moonbean.send('orders', body, json_build_object('JMSXGroupID', left(body, 1)))
      FROM unnest(array['a1', 'a2', 'b1']) AS body]])
    local host = new_host({ orders = sender([[
      if message.body == "a1" then return ctx:reject("no") end
      ctx:send("done", message.body, { connection = "shop" })]],
      { connectionFactoryLookup = "shop", destinationLookup = "orders" }) }):restart()
    host:eventually(function() return db:value("SELECT count(*) FROM pg_locks WHERE NOT granted") > 0 end)
    host:eventually(function() return count("/queue/done") == 1 and host:listener("orders").busy == 0 end)
    assert.equal(1, host:listener("orders").acknowledged)
    gate:query("COMMIT")
    host:eventually(function() return count("/queue/done") == 2 and count("/queue/DLQ.orders") == 1 end)
  end)

  it("leave each kind of dead letter in PostgreSQL once, before an outside broker is acknowledged", function()
    local broker, gate = Host.start(), db:session()
    local function start()
      return new_host({ orders = sender([[
        if not io.open("cured") then
          if message.body == "rejected" then return ctx:reject("no") end
          if message.body == "expired" then return ctx:snooze("1s") end
          error("spent")
        end
        ctx:send("done", message.body, { connection = "shop" })]],
        { connectionFactoryLookup = "events", destinationLookup = "orders", maxDeliveries = 2, redeliveryDelay = 1 }) },
        { connections = { events = stomp(broker) }, limits = { body = 1000 },
          destinations = { orders = { expiryQueue = "late" } } }):restart()
    end
    gate:query("BEGIN; LOCK moonbean.letter_queues IN SHARE MODE")
    broker:send_all({ { "orders", "rejected" }, { "orders", "spent" }, { "orders", ("x"):rep(2000) } })
    local doomed = start()
    doomed:eventually(function() return db:value("SELECT count(*) FROM pg_locks WHERE NOT granted") > 0 end)
    assert.equal(3, broker:depth("orders"))
    -- What it has sent commits after its death, so the next host finds some of the letters made.
    doomed:kill()
    gate:query("COMMIT")
    local heir = start()
    heir:eventually(function() return broker:depth("orders") == 0 end)
    broker:send("orders", "expired", { ttl = 900 })
    heir:eventually(function() return broker:depth("orders") == 0 end)
    assert.same({ 3, 1, 0 }, { count("/queue/DLQ.orders"), count("/queue/late"),
      heir:json({ "dlq", "list", "--local" }).count })

    heir:write("cured", "")
    assert.equal(3, heir:json({ "dlq", "retry", "--all", "--queue", "DLQ.orders" }).count)
    heir:eventually(function() return count("/queue/done") == 2 and count("/queue/DLQ.orders") == 1 end)
  end)
end)
