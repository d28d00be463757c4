local Postgres = require("spec.support.postgres")
local disk = require("spec.torture.disk")
local listeners = require("spec.support.listeners")
local shop = require("spec.transaction.shop")
local system = require("spec.support.system")

describe("a message from the host's store takes effect in PostgreSQL once #concurrent", function()
  local server, db
  setup(function() server = Postgres.start() end)
  before_each(function() db = shop.database(server) end)

  local function await_looking()
    shop.await_wait(db, "advisory")
  end

  for name, code in pairs({ ["its SQL"] = "put()", ["a call that has blocked"] = "ctx:sleep(1); put()" }) do
    it("when the host dies during the commit of " .. name, function()
      local host, release = shop.host(db), shop.hold_commits(db)
      host:send_all(shop.messages(1, 1, code .. "; ctx:send('out', 'x'); " .. shop.STALL))
      shop.await_wait(db, "PgSleep")
      host:kill()
      shop.restart(host)
      await_looking()
      release()
      shop.drain(host)
      assert.same({ 1 }, shop.seen(db))
      assert.same({ 1 }, shop.calls(host))
      assert.equal(1, host:listener("work").repeatsSkipped)
      listeners.await(host, "out", 1)
    end)
  end

  it("when the listener is renamed meanwhile", function()
    local host, release = shop.host(db), shop.hold_commits(db)
    host:send_all(shop.messages(1, 1, "put(); " .. shop.STALL))
    shop.await_wait(db, "PgSleep")
    host:kill()
    release()
    host:write_listener("work", shop.script({}, "name = 'renamed'"))
    shop.drain(shop.restart(host))
    assert.same({ 1 }, shop.seen(db))
  end)

  it("when the connection is cut during a commit that then succeeds", function()
    local cutter = shop.cutter(db)
    local host, release = shop.host(db), shop.hold_commits(db)
    host:send_all(shop.messages(1, 1, "put(); " .. shop.STALL))
    shop.await_wait(db, "PgSleep")
    cutter:signal("USR1")
    await_looking()
    release()
    shop.drain(host)
    assert.same({ 1 }, shop.seen(db))
    assert.same({ 1 }, shop.calls(host))
  end)

  it("when the server ends the session during the commit", function()
    local host, release = shop.host(db), shop.hold_commits(db)
    host:send_all(shop.messages(1, 1, "put(); " .. shop.STALL))
    db:query("SELECT pg_terminate_backend($1, 20000)", shop.await_wait(db, "PgSleep"))
    release()
    shop.drain(host)
    assert.same({ { n = 1, attempt = 1 } }, db:query("SELECT n, attempt FROM seen"))
  end)

  it("when the store cannot commit its acknowledgement #resources", function()
    local host, release = shop.host(db, {}, {}, { wrapper = disk.wrapper() }), shop.hold_commits(db)
    host:send_all(shop.messages(1, 1, "put(); " .. shop.STALL))
    shop.await_wait(db, "PgSleep")
    disk.set(host, "nowrite", true)
    release()
    host:eventually(function() return host:status().refusing end)
    disk.set(host, "nowrite", false)
    shop.drain(host)
    assert.same({ 1 }, shop.calls(host))
    assert.same({ 1 }, shop.seen(db))
  end)

  describe("in a batch", function()
    local function start()
      return shop.host(db, {}, {}, { listeners = { work = shop.batch_script(10) } })
    end

    it("that is split for a write that fails", function()
      local host = start()
      shop.send_together(host, shop.messages(1, 20, function(n)
        return n == 7 and "post(); ctx.db:write('INSERT INTO counters VALUES (1, 0)')" or "post()"
      end))
      shop.drain(host)
      assert.same(shop.range(1, 20, { [7] = true }), shop.seen(db))
      assert.matches("duplicate key", shop.letters(host)[7])
    end)

    it("that comes again with others, and has set one aside", function()
      local host, release = start(), shop.hold_commits(db)
      local UNLESS_COUNTED = "put();"
        .. " if ctx.db:value('SELECT sum(total) FROM counters') == 0 then message:reject('no') end"
      shop.send_together(host, shop.messages(1, 4, function(n)
        return n == 2 and UNLESS_COUNTED or "post(); " .. shop.STALL
      end))
      shop.await_wait(db, "PgSleep")
      host:request("POST", "/api/pause?listener=work", "")
      host:send_all(shop.messages(5, 8, "post()"))
      host:kill()
      release()
      shop.restart(host):request("POST", "/api/resume?listener=work", "")
      shop.drain(host)
      assert.same(shop.range(1, 8), shop.seen(db))
      assert.same({ [2] = "no" }, shop.letters(host))
      db:query("UPDATE counters SET total = 1")
      assert.equal(0, host:command({ "dlq", "retry", "--all" }).status)
      host:eventually(function() return #shop.seen(db) == 9 end)
      assert.same({}, shop.letters(host))
    end)
  end)

  it("through cuts and kills at random, whether it writes or only sends", function()
    math.randomseed(14)
    local cutter = shop.cutter(db)
    -- One that is running at two kills in a row pays an attempt for them.
    local host = shop.host(db, { maxDeliveries = 3, redeliveryDelay = 1 })
    for round = 0, 11 do
      host:send_all(shop.messages(round * 60 + 1, round * 60 + 60, function(n)
        return ({ "put()", "post()", "ctx:send('out', tostring(n))" })[n % 3 + 1]
      end))
      system.sleep(math.random() * 0.02)
      if round % 4 == 3 then
        host:kill()
        shop.restart(host)
      else
        cutter:signal("USR1")
      end
    end
    shop.drain(host)
    assert.same({ count = 480, different = 480 },
      db:query("SELECT count(*), count(DISTINCT n) AS different FROM seen")[1])
    local bodies = {}
    for _, sent in ipairs(listeners.await(host, "out", 240)) do
      assert.is_nil(bodies[sent.body])
      bodies[sent.body] = true
    end
    assert.same({}, shop.letters(host))
  end)

  it("for each subscription of a topic, and each host, while another's commit is in doubt", function()
    local topic = { destinationLookup = "/topic/news" }
    local host, other, release = shop.host(db, topic), shop.host(db, topic), shop.hold_commits(db)
    host:write_listener("second", shop.script({ destinationLookup = "/topic/news", deliveryActive = false }))
    host:reload()
    host:send_all(shop.messages(1, 1, "put(); " .. shop.STALL, "/topic/news"))
    shop.await_wait(db, "PgSleep")
    host:kill()
    release()
    other:send_all(shop.messages(1, 1, "put()", "/topic/news"))
    other:eventually(function() return #shop.seen(db) == 2 end)
    other:stop()
    host:write_listener("second", shop.script(topic))
    shop.restart(host):eventually(function()
      return host:listener("work").repeatsSkipped == 1 and host:listener("second").acknowledged == 1
    end)
    assert.same({ 1, 1, 1 }, shop.seen(db))
  end)

  it("when its dead letter is retried", function()
    local host = shop.host(db)
    host:send_all(shop.messages(1, 1, "put(); assert(ctx.db:value('SELECT sum(total) FROM counters') > 0)"))
    listeners.await(host, "DLQ.work", 1)
    db:query("UPDATE counters SET total = 1")
    assert.equal(0, host:command({ "dlq", "retry", "--all" }).status)
    host:eventually(function() return #shop.seen(db) == 1 end)
  end)

  it("and leaves no entries or expired once keys behind", function()
    local host, sent = shop.host(db), 0
    host:send_all(shop.messages(1, 300, "assert(ctx:once(n, 1)); assert(ctx:once('kept' .. n)); post()"))
    shop.drain(host)
    host:eventually(function()
      sent = sent + 1
      host:send_all(shop.messages(1, 1, ("ctx:once('later%d', 1)"):format(sent)))
      shop.drain(host)
      return db:value("SELECT count(*) FROM moonbean.once WHERE expires_at IS NOT NULL") <= 1
    end)
    host:send_all(shop.messages(1, 300, "if ctx:once('kept' .. n) then post() end"))
    shop.drain(host)
    host:stop()
    assert.same(shop.range(1, 300), shop.seen(db))
    assert.equal(0, db:value("SELECT count(*) FROM moonbean.ledger"))
  end)

  it("after an outage, during which the server is not hammered and no attempt is paid", function()
    local cutter = shop.cutter(db)
    local host = shop.host(db)
    server:stop()
    system.defer(function() if not server.process:running() then server:start() end end)
    local started, before = system.now(), #cutter:stdout()
    host:send_all(shop.messages(1, 200, "put()"))
    local function hold() return host:listener("work").holds[1] end
    assert.equal("dataSource", host:eventually(hold).reason)
    system.sleep(1)
    local tries = select(2, cutter:stdout():sub(before + 1):gsub("\n", ""))
    assert.is_true(tries < 10 + 10 * (system.now() - started))
    server:start()
    shop.drain(host)
    assert.same(shop.range(1, 200), shop.seen(db))
    host:eventually(function() return not hold() end)
  end)

  it("after a privilege that was missing is granted, with one warning and no attempt paid", function()
    db:query(("CREATE ROLE clerk LOGIN PASSWORD 'secret'; GRANT CREATE ON DATABASE %s TO clerk"):format(db.name))
    db.connection.url, db.connection.password = server:url(db.name, "clerk"), "secret"
    local host = shop.host(db)
    host:send_all(shop.messages(1, 50, function(n) return n % 2 == 0 and "pcall(put)" or "post()" end))
    host:eventually(function() return (shop.calls(host)[1] or 0) >= 4 end)
    assert.matches("permission denied for table seen", host:listener("work").holds[1].cause)
    db:query("GRANT ALL ON seen, seen_position_seq TO clerk")
    shop.drain(host)
    assert.same(shop.range(1, 50), shop.seen(db))
    assert.equal(1, select(2, host:log():gsub("permission denied", "")))
  end)

  describe("or as often as its mode says", function()
    local CONTENDED = [[
      ctx:transaction(function()
        local total = ctx.db:value("SELECT total FROM counters WHERE id = 1")
        ctx.db:exec("UPDATE counters SET total = ? WHERE id = 1", total + 1)
      end)
    ]]

    it("NOT_SUPPORTED keeps what had returned", function()
      local host = shop.host(db, { transactionAttribute = "NOT_SUPPORTED" })
      host:send_all(shop.messages(1, 1, "put(); post(); ctx:send('out', 'x'); error('late')"))
      listeners.await(host, "DLQ.work", 1)
      assert.same({ 1, 1 }, shop.seen(db))
      listeners.await(host, "out", 1)
    end)

    it("BEAN rolls back one transaction, and goes on", function()
      local host = shop.host(db, { transactionManagement = "BEAN" })
      host:send_all(shop.messages(1, 1, [[
        for _, sql in ipairs({ "INSERT INTO counters VALUES (1, 0)", "INSERT INTO children VALUES (99)" }) do
          for _, method in ipairs({ "exec", "write" }) do
            assert(not pcall(ctx.transaction, ctx, function() put(); ctx.db[method](ctx.db, sql) end))
          end
        end
        ctx:transaction(function() post(); ctx:send("out", "x") end)
      ]]))
      shop.drain(host)
      assert.same({}, shop.letters(host))
      assert.same({ 1 }, shop.seen(db))
      listeners.await(host, "out", 1)
    end)

    it("BEAN repeats no earlier commit for a conflict with another listener", function()
      local host = shop.host(db, { transactionManagement = "BEAN" })
      host:write_listener("other", shop.script({ destinationLookup = "other", transactionManagement = "BEAN" }))
      host:reload()
      host:send_all(shop.messages(1, 200, "put(); ctx.db:exec('UPDATE counters SET total = total + 1 WHERE id = 1');"
        .. CONTENDED))
      host:send_all(shop.messages(201, 400, "put(); " .. CONTENDED, "other"))
      shop.drain(host)
      shop.drain(host, "other")
      assert.same(shop.range(1, 400), shop.seen(db))
      assert.equal(600, db:value("SELECT sum(total) FROM counters"))
    end)

    it("onStart and onStop commit, and onStart outlasts a conflict", function()
      local host, session = shop.host(db), db:session()
      session:query("BEGIN; UPDATE counters SET total = total + 1 WHERE id = 1")
      host:write_listener("work", shop.script({}, [[
        onStart = function(ctx) ctx.db:exec("UPDATE counters SET total = total + 10 WHERE id = 1") end,
        onStop = function(ctx) ctx.db:write("UPDATE counters SET total = total + 100 WHERE id = 1") end]]))
      host:signal("HUP")
      shop.await_wait(db, "transactionid")
      session:query("COMMIT")
      host:eventually(function() return db:value("SELECT sum(total) FROM counters") == 11 end)
      host:stop()
      assert.equal(111, db:value("SELECT sum(total) FROM counters"))
    end)
  end)
end)

describe("a commit that the synchronous standby has not confirmed", function()
  it("is not acknowledged, although it shows", function()
    local server = Postgres.start()
    local db = shop.database(server)
    local host = shop.host(db)
    host:send_all(shop.messages(1, 1, "put()"))
    shop.drain(host)
    local function require_standby(name)
      server:query(("ALTER SYSTEM SET synchronous_standby_names = '%s'"):format(name))
      server:query("SELECT pg_reload_conf()")
    end
    require_standby("absent")
    system.defer(function() require_standby("") end)
    -- The checkpointer puts the setting into force, a moment after it shows.
    local probe = system.eventually(function()
      local psql = system.spawn({ Postgres.programs .. "psql", db.url, "-c", "INSERT INTO children VALUES (1)" })
      return system.eventually(function()
        return db:value("SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'") or not psql:running() and 0
      end) > 0 and psql
    end)
    db:query("SELECT pg_cancel_backend($1)", shop.await_wait(db, "SyncRep"))
    probe:wait()
    local function await_standby_wait()
      return system.eventually(function()
        return db:value("SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'")
      end)
    end
    host:send_all(shop.messages(2, 2, "put()"))
    local first = await_standby_wait()
    db:query("SELECT pg_cancel_backend($1)", first)
    host:eventually(function() return #shop.seen(db) == 2 and await_standby_wait() ~= first end)
    assert.equal(1, host:depth("work"))
    require_standby("")
    shop.drain(host)
    assert.same({ 1, 2 }, shop.seen(db))
  end)
end)
