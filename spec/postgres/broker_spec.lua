-- PostgreSQL as a broker: moonbean.send, and what holds across hosts.
local Host = require("spec.support.host")
local Postgres = require("spec.support.postgres")
local json = require("dkjson")
local pretty = require("pl.pretty")
local system = require("spec.support.system")

describe("PostgreSQL as a broker #concurrent", function()
  local server, db

  setup(function() server = Postgres.start({ settings = "max_prepared_transactions = 2" }) end)

  before_each(function()
    db = server:database():install()
    db:query("CREATE TABLE seen (n serial, who text, body bytea, note text, at timestamptz DEFAULT clock_timestamp())")
  end)

  --- `code` runs first, and may set `note`.
  local function listener(who, activation, code)
    activation = activation or {}
    activation.connectionFactoryLookup, activation.dataSourceLookup = "shop", "shop"
    activation.destinationLookup = activation.destinationLookup or "orders"
    activation.redeliveryDelay = activation.redeliveryDelay or 10
    return ([[return { activationConfig = %s, onMessage = function(message, ctx)
      local note
      %s
      ctx.db:write("INSERT INTO seen (who, body, note) VALUES (?, decode(?, 'hex'), ?)", %q,
        require("moonbean.crypto").hex(message.body), note)
    end }]]):format(pretty.write(activation), code or "", who)
  end

  local function new_host(listeners, config)
    config = config or {}
    config.connections = { shop = db.connection }
    return Host.new({ listeners = listeners, config = config })
  end

  local function start(listeners, config)
    local host = new_host(listeners, config):restart()
    host:eventually(function()
      for _, link in ipairs(host:status().connections) do
        assert(link.state == "connected", pretty.write(link))
      end
    end)
    return host
  end

  local function seen(host, count, column, condition)
    local sql = ("SELECT %s FROM seen WHERE %s ORDER BY n"):format(column or "body", condition or "true")
    return host:eventually(function()
      local values = db:column(sql)
      assert(#values == count, ("%d rows, not %d"):format(#values, count))
      return values
    end, 60)
  end

  local function refusal(sql, ...)
    local ok, problem = pcall(db.query, db, sql, ...)
    assert(not ok, sql)
    return problem
  end

  local function await_empty(host)
    host:eventually(function() return db:value("SELECT count(*) FROM moonbean.messages") == 0 end, 60)
  end

  it("sends if and only if the transaction commits, from a trigger and a prepared one too", function()
    local host, session = start({ orders = listener("a") }), db:session()
    session:query("BEGIN; SELECT moonbean.send('orders', 'undone'); ROLLBACK")
    session:query([[CREATE TABLE orders (id int);
      CREATE FUNCTION announce() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN PERFORM moonbean.send('orders', to_json(NEW)); RETURN NULL; END $$;
      CREATE TRIGGER announce AFTER INSERT ON orders FOR EACH ROW EXECUTE FUNCTION announce()]])
    session:query("BEGIN; SELECT moonbean.send('orders', 'prepared'); PREPARE TRANSACTION 'one'")
    session:query("INSERT INTO orders VALUES (7)")
    seen(host, 1)
    session:query("COMMIT PREPARED 'one'")
    assert.same({ '{"id":7}', "prepared" }, seen(host, 2))
    await_empty(host)
  end)

  it("keeps text, json and bytea bodies byte for byte, and gives the id that the handler sees", function()
    local host = start({ orders = listener("a", { maxSession = 1 },
      'note = message.id .. " " .. tostring(message.contentType)') })
    local text, document, bytes = "\239\187\191é\r\n\\ ", '{ "b":1.50,\n"a":"\\u00e9", "b":2}', {}
    for byte = 0, 255 do
      bytes[byte + 1] = string.char(byte)
    end
    local ids = {
      db:value("SELECT moonbean.send('orders', $1::text)", text),
      db:value("SELECT moonbean.send('orders', $1::json)", document),
      db:value("SELECT moonbean.send('orders', string_agg(set_byte('x', 0, n), '')) FROM generate_series(0, 255) n"),
      db:value([[SELECT moonbean.send('orders', '[1,2]'::jsonb, '{"content-type": "x/y"}')]]),
      db:value("SELECT moonbean.send('orders', NULL, NULL)"),
    }
    assert.same({ text, document, table.concat(bytes), "[1, 2]", "" }, seen(host, 5))
    assert.same({ ids[1] .. " nil", ids[2] .. " application/json", ids[3] .. " nil", ids[4] .. " x/y",
      ids[5] .. " nil" }, seen(host, 5, "note"))
  end)

  it("takes headers as text, json or jsonb", function()
    local host = start({ orders = listener("a", { messageSelector = "amount > 1.25 AND urgent" }, [[
      local p = message.properties
      note = table.concat({ message.correlationId, message.replyTo, message.type, message.groupId, message.priority,
        p.amount, p["é \"x\""], tostring(p.absent), message.destination }, "|")]]) })
    local headers = [[{"correlation-id": "c", "reply-to": "/queue/r", "type": "t", "JMSXGroupID": 7, "priority": 6,
      "amount": 1.50, "urgent": true, "é \"x\"": "a\nb", "absent": null}]]
    for _, type in ipairs({ "text", "varchar", "json", "jsonb" }) do
      db:query("SELECT moonbean.send('orders', '', $1::" .. type .. ")", headers)
    end
    local expected = "c|/queue/r|t|7|6|1.50|a\nb|nil|/queue/orders"
    assert.same({ expected, expected, expected, expected }, seen(host, 4, "note"))
  end)

  it("refuses bad headers by name, in the sender's transaction", function()
    for headers, text in pairs({
      ['{"priority": 10}'] = "priority: expected 0 to 9, got '10'",
      ['{"delay": "5s"}'] = "delay: expected a whole number of milliseconds, got '5s'",
      ['{"ttl": -1}'] = "ttl: expected a whole number", ['{"expires": 1.5}'] = "expires: expected a whole number",
      ['{"persistent": "yes"}'] = "persistent: expected true or false",
      ['{"tags": [1]}'] = "headers: tags: expected a string, a number or a boolean",
      ['{"": 1}'] = "headers: a name is empty", ['{"destination": "x"}'] = "headers: destination:",
      ["[1]"] = "headers: expected a JSON object", ["{priority: 1}"] = "headers: not JSON",
      ['{"delay": 9, "ttl": 9}'] = "would expire before its delay of 9 ms",
    }) do
      assert.matches(text, refusal("SELECT moonbean.send('orders', 'x', $1)", headers), 1, true)
    end
    db:query([[SELECT moonbean.send('orders', 'x', '{"delay": 99999999999999999999999999}')]])
    assert.equal(1, db:value("SELECT count(*) FROM moonbean.messages"))
  end)

  it("reads a destination in SQL as a host does", function()
    math.randomseed(14)
    local parts = { "", "/", "java:", "jms/", "JMS/", "queue/", "Topic/", "topic://", "queue://", "temp-queue/",
      "global/", "comp/", "env/", "module/", "jboss/", "exported/",
      "a", "b.c", "é", " ", ".*", "#", "\t", ("x"):rep(130) }
    local spellings = {}
    for index = 1, 400 do
      spellings[index] = ""
      for _ = 1, math.random(4) do
        spellings[index] = spellings[index] .. parts[math.random(#parts)]
      end
      spellings[index] = spellings[index] .. "z"
    end
    local host = start({ sender = [[return { activationConfig = { destinationLookup = "in", maxSession = 1 },
      onMessage = function(message, ctx) ctx:send(message.body, message.body, { connection = "shop" }) end }]] })
    db:query("INSERT INTO moonbean.queues VALUES ('/subscription/all', '/topic/#', '')")
    local session, messages, expected = db:session(), {}, {}
    for index, spelling in ipairs(spellings) do
      local ok, name = pcall(session.value, session, "SELECT moonbean.destination($1)", spelling)
      messages[index], expected[#expected + 1] = { "in", spelling }, ok and spelling .. " " .. name or nil
    end
    host:send_all(messages)
    host:eventually(function() return host:depth("in") + host:depth("/outbound/shop") == 0 end)
    assert.is_true(#expected > 100 and #expected < 400)
    assert.same(expected, db:column(
      "SELECT convert_from(body, 'UTF8') || ' ' || coalesce(topic, queue) FROM moonbean.messages ORDER BY place"))
  end)

  it("delivers by priority, after a delay, once for each dedup id, and not past expiry", function()
    local function send(body, headers)
      return db:value("SELECT moonbean.send('orders', $1, $2)", body, json.encode(headers))
    end
    send("low", { priority = 0 })
    send("later", { delay = 1500, priority = 9 })
    send("stale", { ttl = 1 })
    assert.is_string(send("once", { ["dedup-id"] = "d" }))
    assert.is_nil(send("twice", { ["dedup-id"] = "d" }))
    send("high", { priority = 8 })
    local host = start({ orders = listener("a", { maxSession = 1 },
      "note = message.deliveryTime - message.timestamp") }, { destinations = { orders = { expiryQueue = "late" } } })
    seen(host, 4)
    assert.same({ "high", "once", "low" }, seen(host, 3, "body", "body <> 'later'"))
    assert.same({ "1500" }, seen(host, 1, "note", "body = 'later'"))
    assert.is_true(db:value([[SELECT extract(epoch FROM at) * 1000 >= 1500 + (SELECT sent_at FROM moonbean.dedup) - 500
      FROM seen WHERE body = 'later']]))
    local letter = host:eventually(function() return host:json({ "dlq", "show" }).messages[1] end)
    assert.same({ "stale", "expired", "/queue/late", "shop" },
      { letter.body, letter.properties.deadLetterReason, letter.queue, letter.connection })
  end)

  it("misses nothing, and keeps a group's order, when serial numbers commit out of order", function()
    local host, slow = start({ orders = listener("a") }), db:session()
    local SEND = [[SELECT moonbean.send('orders', $1, '{"JMSXGroupID": "g"}')]]
    slow:query("BEGIN")
    slow:query(SEND, "slow")
    for number = 1, 5 do
      db:query(SEND, number)
      seen(host, number)
      system.sleep(0.15)
    end
    slow:query("COMMIT")
    slow:query(SEND, "after")
    assert.same({ "1", "2", "3", "4", "5", "slow", "after" }, seen(host, 7))
  end)

  it("keeps each group in order over three hosts, through retries", function()
    local hosts = {}
    for index = 1, 3 do
      hosts[index] = start({ orders = listener("h" .. index, { maxSession = 4 }, [[
        note = message.groupId
        if tonumber(message.body) % 10 == 0 then ctx:sleep(2) end
        assert(tonumber(message.body) % 97 > 0 or message.deliveryCount > 1, "not yet")]]) })
    end
    for first = 1, 3000, 100 do
      db:query([[SELECT moonbean.send('orders', n::text, json_build_object('JMSXGroupID', n / 40 % 30))
        FROM generate_series($1::int, $1::int + 99) n]], first)
    end
    seen(hosts[1], 3000)
    assert.equal(0, db:value([[SELECT count(*) FROM (
      SELECT number, lag(number) OVER (PARTITION BY note ORDER BY n) AS before
      FROM seen, CAST(convert_from(body, 'UTF8') AS int) number) t WHERE number <= before]]))
    assert.is_true(db:value("SELECT count(DISTINCT who) FROM seen") > 1)
  end)

  it("lets other groups pass a long one that waits for a retry", function()
    local host = start({ orders = listener("a", { redeliveryDelay = "1h" }, 'assert(message.groupId ~= "stuck")') })
    db:query([[SELECT moonbean.send('orders', 'x', '{"JMSXGroupID": "stuck"}') FROM generate_series(1, 2000)]])
    db:query([[SELECT moonbean.send('orders', 'free', '{"JMSXGroupID": "free"}')]])
    assert.same({ "free" }, seen(host, 1))
    assert.is_true(db:value("SELECT sum(cardinality(held)) FROM moonbean.holders") < 1000)
  end)

  it("leaves on a queue what a selector does not want, for a listener on any host", function()
    local large = start({ orders = listener("large", { messageSelector = "amount > 100" }) })
    db:query("SELECT moonbean.send('orders', n::text, json_build_object('amount', n)) FROM generate_series(1, 103) n")
    seen(large, 3)
    local small = start({ orders = listener("small", { messageSelector = "amount <= 99" }) })
    seen(small, 99, "body", "who = 'small'")
    small:eventually(function() assert.same({ "100" }, db:column("SELECT body FROM moonbean.messages")) end)
  end)

  it("gives each subscription to a topic its copy, shared among hosts and kept while they are away", function()
    local function listeners(who)
      return {
        audit = listener("audit " .. who, { destinationLookup = "/topic/orders.#" }, "note = message.destination"),
        eu = listener("eu", { destinationLookup = "/topic/*.e+u", messageSelector = "big" }),
        cache = listener("cache", { destinationLookup = "/topic/orders", subscriptionDurability = "NonDurable" }),
      }
    end
    local one, two = start(listeners("1")), start(listeners("2"))
    db:query([[SELECT moonbean.send('/topic/' || name, name, '{"big": true}')
      FROM unnest('{orders,orders.e+u,orders.eeu,orders.e+u.x,ordersx,other}'::text[]) name;
      SELECT moonbean.send('/topic/orders.e+u', 'small')]])
    await_empty(one)
    seen(one, 5, "body", "who LIKE 'audit%'")
    assert.same({ "orders.e+u" }, seen(one, 1, "body", "who = 'eu'"))
    assert.same({ "orders", "orders" }, seen(one, 2, "body", "who = 'cache'"))
    one:stop()
    two:stop()
    db:query("TRUNCATE seen; SELECT moonbean.send('/topic/orders', 'away')")
    assert.same({ "/subscription/audit" }, db:column("SELECT queue FROM moonbean.messages"))
    assert.same({ "/topic/orders" }, seen(start(listeners("3")), 1, "note"))
  end)

  it("refuses a subscription that is in use with another selector, until its consumers have gone", function()
    local old = start({ audit = listener("old", { destinationLookup = "/topic/orders", messageSelector = "a = 1" }) })
    local new = new_host({ audit = listener("new", { destinationLookup = "/topic/orders" }) }):restart()
    new:await_log("with a different selector or topic")
    old:stop()
    db:query("SELECT moonbean.send('/topic/orders', 'x')")
    assert.same({ "new" }, seen(new, 1, "who"))
  end)

  it("keeps a message's attempts when its host is destroyed", function()
    db.connection.lease = "1s"
    local activation = { maxDeliveries = 5, redeliveryDelay = 1 }
    local doomed = start({ orders = listener("a", activation,
      'if message.deliveryCount == 4 then return ctx:snooze("1h") end error("no")') })
    db:query("SELECT moonbean.send('orders', 'x')")
    doomed:eventually(function() return db:value("SELECT attempts FROM moonbean.messages") == 3 end)
    doomed:kill()
    local heir = start({ orders = listener("b", activation, "note = message.deliveryCount") })
    assert.same({ "4" }, seen(heir, 1, "note"))
  end)

  it("lets go of a group whose message was finished while the link was down", function()
    local host = start({ orders = listener("a", {}, 'while not io.open("go") do ctx:sleep(10) end') })
    local gate = db:session()
    db:query([[SELECT moonbean.send('orders', 'x', '{"JMSXGroupID": "g"}')]])
    host:eventually(function() return host:listener("orders").busy == 1 end)
    gate:query("BEGIN; SELECT moonbean.lock_queue('/queue/orders')")
    host:write("go", "")
    seen(host, 1)
    for _ = 1, 2 do
      host:eventually(function()
        return db:value("SELECT pg_cancel_backend(pid) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted")
      end)
    end
    gate:query("COMMIT")
    host:eventually(function() return db:value("SELECT sum(cardinality(held)) FROM moonbean.holders") == 0 end)
  end)

  it("ends a message that kills every host, and none of its neighbours", function()
    db.connection.lease = "1s"
    db:query([[SELECT moonbean.send('orders', CASE n WHEN 1 THEN 'poison' ELSE 'x' END) FROM generate_series(1, 40) n]])
    local source = listener("a", {}, 'if message.body == "poison" then io.open("die", "w"):close() end ctx:sleep(50)'
      .. ' while io.open("die") do ctx:sleep(50) end')
    local deaths = -1
    local host
    repeat
      deaths, host = deaths + 1, new_host({ orders = source }):restart()
      local dying = host:eventually(function()
        if io.open(host.dir .. "/die") then return "yes" end
        db:query("UPDATE moonbean.holders SET since = 0, until = until * (id > 0)::int WHERE since > 0")
        return db:value("SELECT count(*) FROM moonbean.messages WHERE queue = '/queue/orders'") == 0 and "no"
      end, 60) == "yes"
      if dying then host:kill() end
    until not dying or deaths > 10
    assert.equal(6, deaths)
    seen(host, 39)
    local letters = host:json({ "dlq", "show" }).messages
    assert.same({ 1, "poison" }, { #letters, letters[1].body })
    assert.matches("hosts died", letters[1].properties.deadLetterReason)
  end)

  it("keeps a suspect and its group aside until its link has been up for a while", function()
    db:query([[SELECT moonbean.send('orders', body, json_build_object('JMSXGroupID', left(body, 1)))
        FROM unnest('{a1,a2,b1}'::text[]) body;
      UPDATE moonbean.messages SET deaths = 5 WHERE body = 'a1']])
    local host = start({ orders = listener("a") })
    seen(host, 3)
    assert.same({ "a1", "a2" }, seen(host, 2, "body", [[body <> 'b1' AND extract(epoch FROM at) * 1000 >=
      (SELECT since + 5000 FROM moonbean.holders WHERE queue = '/queue/orders')]]))
  end)

  it("dead-letters a row that was not written by moonbean.send", function()
    db:query([[SELECT moonbean.send('orders', n::text) FROM generate_series(1, 4) n;
      UPDATE moonbean.messages SET record = 'junk' WHERE body = '1';
      UPDATE moonbean.messages SET headers = '{"a": {"b": 1}}' WHERE body = '2';
      UPDATE moonbean.messages SET headers = '{"priority": "high"}' WHERE body = '3']])
    local host = start({ orders = listener("a") })
    assert.same({ "4" }, seen(host, 1))
    host:eventually(function() return host:json({ "dlq", "list" }).count == 3 end)
  end)

  it("prunes what nobody needs any more", function()
    db.connection.lease = "1s"
    start({ cache = listener("a", { destinationLookup = "/topic/t", subscriptionDurability = "NonDurable" }) }):kill()
    db:query([[SELECT moonbean.send('/topic/t', 'x'), moonbean.send('replies', 'x', '{"ttl": 1, "dedup-id": "d"}')]])
    local host = start({}, { dedupWindow = "100ms" })
    host:eventually(function()
      assert.same({ messages = 0, dedup = 0, holders = 1, hosts = 1, queues = 1 }, db:query([[SELECT
        (SELECT count(*) FROM moonbean.messages) AS messages, (SELECT count(*) FROM moonbean.dedup) AS dedup,
        (SELECT count(*) FROM moonbean.holders) AS holders, (SELECT count(*) FROM moonbean.hosts) AS hosts,
        (SELECT count(*) FROM moonbean.queues WHERE name NOT LIKE '/inbound/%') AS queues]])[1])
    end)
  end)

  it("does not scan a backlog with plans that were made while the queue was short", function()
    local session = db:session()
    session:query([[ALTER TABLE moonbean.messages SET (autovacuum_enabled = off);
      SELECT moonbean.attach(1, '/queue/q', 'h', 'l', 's', false, 600000, NULL, true), moonbean.send('q', 'x')]])
    session:query("VACUUM ANALYZE moonbean.messages")
    local function round()
      local taken = session:value("SELECT taken::text FROM moonbean.exchange(1, '/queue/q', '{}', '{}', '{}', '{}', 4)")
      session:query([[SELECT moonbean.finish('/queue/q', ARRAY[place], ARRAY[uuid_send(id)]) FROM moonbean.messages
        WHERE queue = '/queue/q' AND place = ($1::int8[])[1] ]], taken)
      session:query([[SELECT moonbean.exchange(1, '/queue/q', ($1::int8[])[:2], ($1::int8[])[3:3], ($1::int8[])[4:],
        '{1}', 0)]], taken)
    end
    local function rows_read()
      return session:value([[SELECT pg_stat_get_xact_tuples_returned('moonbean.messages_pkey'::regclass)
        + pg_stat_get_xact_tuples_returned('moonbean.messages'::regclass)]])
    end
    session:query("SELECT moonbean.send('q', 'x') FROM generate_series(1, 3)")
    round()
    session:query("BEGIN; SELECT moonbean.send('q', 'x') FROM generate_series(1, 3000)")
    local before = rows_read()
    round()
    assert.is_true(rows_read() - before < 100)
  end)

  it("does not search again through what a long transaction keeps from being vacuumed", function()
    local host, long = start({ orders = listener("a") }), db:session()
    long:query("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_current_xact_id()")
    db:query("SELECT moonbean.send('orders', 'x') FROM generate_series(1, 3000)")
    await_empty(host)
    local holder = host:eventually(function()
      return db:value("SELECT id::text FROM moonbean.holders WHERE queue = '/queue/orders' AND floors[6] > 3000")
    end)
    local probe = db:session()
    probe:query("BEGIN")
    probe:query("SELECT * FROM moonbean.waits($1)", "{" .. holder .. "}")
    assert.is_true(probe:value("SELECT pg_stat_get_xact_tuples_returned('moonbean.messages_pkey'::regclass)") < 10)
  end)
end)
