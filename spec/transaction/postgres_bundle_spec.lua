local Postgres = require("spec.support.postgres")
local listeners = require("spec.support.listeners")
local shop = require("spec.transaction.shop")
local system = require("spec.support.system")

local INCREMENT = [[
  local id = n %% %d + 1
  local total = ctx.db:value("SELECT total FROM counters WHERE id = ?", id)
  ctx.db:exec("UPDATE counters SET total = ? WHERE id = ?", total + 1, id)
]]

local MISHAPS = {
  "error('before')", "put(); error('after')", "ctx.db:write('INSERT INTO counters VALUES (1, 0)')",
  "ctx.db:write('INSERT INTO children VALUES (99)')", "ctx:sleep(1)", "ctx.db:peek('SELECT 1')",
  "ctx.db:write('UPDATE counters SET total = total + 1')",
}

describe("messages that share a PostgreSQL transaction #concurrent", function()
  local server, db
  setup(function() server = Postgres.start() end)
  before_each(function() db = shop.database(server) end)

  local function total()
    return db:value("SELECT sum(total) FROM counters")
  end

  it("take effect once each, with their sends, in far fewer transactions", function()
    local host = shop.host(db)
    shop.send_together(host, shop.messages(1, 600, "post(); ctx:send('out', tostring(n))"))
    shop.drain(host)
    assert.same(shop.range(1, 600), shop.seen(db))
    assert.is_true(db:value("SELECT count(DISTINCT xact) FROM seen") < 300)
    listeners.await(host, "out", 600)
  end)

  local FAULTS = {
    { "an error after a statement", "put(); error('on purpose')", "on purpose" },
    { "a rejection", "post(); ctx:send('out', 'no'); ctx:reject('unwanted')", "unwanted" },
    { "a statement", "put(); ctx.db:exec('INSERT INTO counters VALUES (1, 0)')", "duplicate key" },
    { "a write", "ctx.db:write('INSERT INTO counters VALUES (1, 0)'); post()", "duplicate key" },
    { "a write, found by a caught read",
      "ctx.db:write('INSERT INTO counters VALUES (1, 0)'); pcall(put)", "duplicate key" },
    { "a write, found by ctx:once",
      "ctx.db:write('INSERT INTO counters VALUES (1, 0)'); ctx:once(n)", "duplicate key" },
    { "a deferred constraint", "put(); ctx.db:exec('INSERT INTO children VALUES (99)')", "foreign key" },
    { "a slow query", "put(); ctx.db:exec('SELECT pg_sleep(60)')", "timeout" },
    { "a slow write", "post(); ctx.db:write('SELECT pg_sleep(60)')", "timeout" },
    { "a call that is stuck in C", "put(); os.execute('exec sleep 3')", "timeout" },
    { "a loop", "put(); while true do end", "timeout" },
  }
  for _, fault in ipairs(FAULTS) do
    local name, code, reason = unpack(fault)
    it("fail alone for " .. name, function()
      local guilty = reason == "timeout" and { [45] = true } or { [20] = true, [45] = true, [46] = true }
      local host = shop.host(db, { timeout = reason == "timeout" and "1s" or nil })
      shop.send_together(host, shop.messages(1, 80, function(n)
        return guilty[n] and code or (n % 8 == 0 and "put()" or "post()") .. "; ctx:send('out', 'yes')"
      end))
      shop.drain(host)
      local innocent, letters = shop.range(1, 80, guilty), shop.letters(host)
      assert.same(innocent, shop.seen(db))
      for n in pairs(guilty) do
        assert.matches(reason, letters[n])
      end
      listeners.await(host, "out", #innocent)
    end)
  end

  it("charge a retry that keeps failing, although new messages go first", function()
    local host = shop.host(db, { maxDeliveries = 4, redeliveryDelay = 1, maxSession = 2 })
    shop.send_together(host, shop.messages(1, 3000, function(n)
      return n == 5 and "ctx.db:exec('INSERT INTO counters VALUES (1, 0)')" or "put()"
    end))
    shop.drain(host)
    assert.matches("duplicate key", shop.letters(host)[5])
    assert.is_true(shop.calls(host)[5] < 40)
  end)

  it("go on after a failure that they catch", function()
    local host = shop.host(db)
    shop.send_together(host, shop.messages(1, 200, [[
      post()
      local ok, problem = pcall(ctx.db.exec, ctx.db, "INSERT INTO counters VALUES (1, 0)")
      assert(not ok and problem.sqlstate == "23505")
      ctx.db:exec("INSERT INTO children VALUES (1)")
    ]]))
    shop.drain(host)
    assert.same(shop.range(1, 200), shop.seen(db))
    assert.equal(200, db:value("SELECT count(*) FROM children"))
  end)

  it("do not see each other's SET LOCAL", function()
    local host = shop.host(db)
    shop.send_together(host, shop.messages(1, 100, function(n)
      return n % 10 == 0 and "ctx.db:value([[SELECT set_config('app.tenant', 'a', true)]]); put()"
        or "assert(ctx.db:value([[SELECT current_setting('app.tenant', true)]]) ~= 'a'); put()"
    end))
    shop.drain(host)
    assert.same(shop.range(1, 100), shop.seen(db))
  end)

  it("pay no attempt for sharing now()", function()
    db:query("CREATE TABLE moments (at timestamptz PRIMARY KEY DEFAULT now())")
    local host = shop.host(db, { maxSession = 1 })
    shop.send_together(host, shop.messages(1, 40, function(n)
      return ("ctx.db:%s('INSERT INTO moments DEFAULT VALUES'); post()"):format(n % 3 == 0 and "exec" or "write")
    end))
    shop.drain(host)
    assert.same(shop.range(1, 40), shop.seen(db))
  end)

  it("never repeat a call that has blocked, for a neighbour's failure or conflict", function()
    local host = shop.host(db, { maxSession = 8 })
    local MARK = "local file = io.open('blocked', 'a'); file:write('x'); file:close(); "
    shop.send_together(host, shop.messages(1, 150, function(n)
      if n % 5 == 0 then return "ctx:sleep(1); " .. MARK .. INCREMENT:format(1) end
      return n % 5 == 3 and "put(); error('no')" or INCREMENT:format(1)
    end))
    shop.drain(host)
    assert.equal(120, total())
    assert.equal(30, host:depth("DLQ.work"))
    assert.equal(30, #system.read(host.dir .. "/blocked"))
  end)

  it("share commits after their steps, and repeat no step for a neighbour's failure", function()
    local host = shop.host(db, { maxSession = 16 })
    local STEP = [[ctx:step("mark", function()
      local file = io.open("stepped", "a"); file:write("x"); file:close()
    end); ]]
    local SLOW = "ctx.db:exec('SELECT pg_sleep(0.002)'); "
    local guilty = { [100] = "put(); error('no')", [160] = "ctx.db:write('INSERT INTO counters VALUES (1, 0)')",
      [220] = "ctx.db:write('INSERT INTO children VALUES (99)')" }
    shop.send_together(host, shop.messages(1, 300, function(n)
      local innocent = n % 3 == 0 and "" or SLOW .. INCREMENT:format(1) .. "post(); "
      return STEP .. (guilty[n] or innocent .. "ctx:send('out', 'x')")
    end))
    shop.drain(host)
    assert.equal(197, total())
    assert.equal(197, db:value("SELECT count(DISTINCT n) FROM seen"))
    assert.is_true(db:value("SELECT count(DISTINCT xact) FROM seen") < 197)
    assert.equal(300, #system.read(host.dir .. "/stepped"))
    assert.equal(3, host:depth("DLQ.work"))
    listeners.await(host, "out", 297)
  end)

  it("see, after their steps, whatever was committed before", function()
    local host = shop.host(db, { maxSession = 16 })
    local session = db:session()
    for n = 1, 60 do
      session:query("INSERT INTO stalls VALUES ($1)", n)
      host:send_all(shop.messages(n, n, [[
        ctx:step("nothing", function() end)
        assert(ctx.db:value("SELECT n FROM stalls, pg_sleep(0.005) WHERE n = ?", n))
        post()
      ]]))
    end
    shop.drain(host)
    assert.same(shop.range(1, 60), shop.seen(db))
  end)

  it("lose no update between hosts, and pay no attempt for a conflict", function()
    local hosts = { shop.host(db), shop.host(db), shop.host(db) }
    for _, host in ipairs(hosts) do
      host:request("POST", "/api/pause?listener=work", "")
      host:send_all(shop.messages(1, 400, INCREMENT:format(5)))
    end
    for _, host in ipairs(hosts) do
      host:request("POST", "/api/resume?listener=work", "")
    end
    for _, host in ipairs(hosts) do
      shop.drain(host)
    end
    assert.equal(1200, total())
  end)

  it("lose no update between listeners", function()
    local host = shop.host(db)
    host:write_listener("other", shop.script({ destinationLookup = "other" }))
    host:reload()
    local messages = {}
    for n = 1, 600 do
      messages[n] = { n % 2 == 0 and "work" or "other", INCREMENT:format(3), { n = n } }
    end
    host:send_all(messages)
    shop.drain(host)
    shop.drain(host, "other")
    assert.equal(600, total())
  end)

  it("get at a row that another program is always updating", function()
    local host = shop.host(db)
    db:query([[CREATE PROCEDURE hog() LANGUAGE plpgsql AS $$ BEGIN
      WHILE (SELECT count(*) FROM seen) < 20 LOOP
        UPDATE counters SET total = total WHERE id = 1;
        PERFORM pg_sleep(0.005);
        COMMIT;
      END LOOP;
    END $$]])
    local hogs = {}
    for index = 1, 2 do
      hogs[index] = system.spawn({ Postgres.programs .. "psql", db.url, "-c", "CALL hog()" })
    end
    shop.await_wait(db, "transactionid")
    host:send_all(shop.messages(1, 20, function(n)
      return (n % 2 == 0 and INCREMENT:format(1)
        or "ctx.db:write('UPDATE counters SET total = total + 1 WHERE id = 1')") .. " post()"
    end))
    shop.drain(host)
    assert.equal(20, total())
    assert.same({ 0, 0 }, { hogs[1]:wait(), hogs[2]:wait() })
    assert.is_true(host:listener("work").conflicts > 0)
  end)

  it("pay no attempt for a deadlock under read committed", function()
    local host = shop.host(db, { isolation = "read committed" })
    shop.send_together(host, shop.messages(1, 300, [[
      for _, id in ipairs({ n % 5 + 1, (n + 2) % 5 + 1 }) do
        ctx.db:exec("UPDATE counters SET total = total + 1 WHERE id = ?", id)
      end
    ]]))
    shop.drain(host)
    assert.equal(600, total())
  end)

  for _, mode in ipairs({ "strict", "grouped" }) do
    it("keep " .. mode .. " order through random failures", function()
      math.randomseed(14)
      local host = shop.host(db, { maxSession = mode == "strict" and 1 or 4, maxDeliveries = 3, redeliveryDelay = 1 })
      shop.send_together(host, shop.messages(1, 400, function(n)
        return ("if message.deliveryCount == 1 then %s end; post()"):format(MISHAPS[math.random(60)] or ""),
          mode == "grouped" and { JMSXGroupID = "g" .. n % 7 } or nil
      end))
      shop.drain(host)
      assert.same(shop.range(1, 400), shop.seen(db))
      assert.equal(0, db:value(("SELECT count(*) FROM (SELECT n < lag(n) OVER (PARTITION BY n %% %d ORDER BY position)"
        .. " AS late FROM seen) AS s WHERE late"):format(mode == "strict" and 1 or 7)))
    end)
  end

  it("show a peek the work of those that are ordered before it", function()
    local host = shop.host(db, { maxSession = 1 })
    shop.send_together(host, shop.messages(1, 60,
      "if n % 7 == 0 then assert(#ctx.db:peek('SELECT n FROM seen') == n - 1) end; post()"))
    shop.drain(host)
    assert.same(shop.range(1, 60), shop.seen(db))
  end)

  it("leave SQLite's listeners to go on while they wait", function()
    local host = shop.host(db)
    host:write_listener("plain", listeners.probe({ destinationLookup = "plain" }))
    host:reload()
    local release = shop.hold_commits(db)
    host:send_all(shop.messages(1, 20, shop.STALL .. "; put()"))
    shop.await_wait(db, "PgSleep")
    assert.equal(2, listeners.run(host, "plain", "return ctx.db:value('SELECT 1 + 1')"))
    release()
    shop.drain(host)
    assert.same(shop.range(1, 20), shop.seen(db))
  end)
end)
