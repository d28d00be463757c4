local Nats = require("spec.brokers.nats")
local Postgres = require("spec.support.postgres")
local common = require("spec.brokers.common")
local shop = require("spec.transaction.shop")
local tables = require("lua.moonbean.common.tables")

describe("a message from an outside broker takes effect in PostgreSQL once #concurrent", function()
  local server, nats, db, subject
  setup(function() server, nats = Postgres.start(), Nats.new():start() end)
  before_each(function()
    db, subject = shop.database(server), common.name()
    nats:create(subject)
  end)

  local function activation(more)
    return tables.merged({ connectionFactoryLookup = "events", destinationLookup = subject }, more)
  end

  local function start(more, config, options)
    config = tables.merged({ connections = { events = nats.connection } }, config)
    return shop.host(db, activation(more), config, options)
  end

  local function publish(first, last, code, headers)
    local messages = {}
    for index, message in ipairs(shop.messages(first, last, code)) do
      messages[index] = { message[2], tables.merged(message[3], headers) }
    end
    nats:publish(subject, messages)
  end

  local function await_finished(hosts, count)
    hosts[1]:eventually(function()
      local finished = 0
      for _, host in ipairs(hosts) do
        local listener = host:listener("work")
        finished = finished + listener.acknowledged + listener.repeatsSkipped
      end
      return finished == count
    end, 60)
  end

  local function inbox_size()
    return db:value("SELECT count(*) FROM moonbean.inbox")
  end

  it("when a host is destroyed during the commit, and another gets it", function()
    local doomed, release = start(), shop.hold_commits(db)
    publish(1, 1, "ctx:sleep(1); put(); " .. shop.STALL)
    shop.await_wait(db, "PgSleep")
    doomed:kill()
    release()
    local heir = start()
    await_finished({ heir }, 1)
    assert.same({ 1 }, shop.seen(db))
    assert.same({}, shop.calls(heir))
  end)

  it("when the connection is cut during the commit", function()
    local cutter = shop.cutter(db)
    local host, release = start(), shop.hold_commits(db)
    publish(1, 1, "put(); " .. shop.STALL)
    shop.await_wait(db, "PgSleep")
    cutter:signal("USR1")
    shop.await_wait(db, "advisory")
    release()
    await_finished({ host }, 1)
    assert.same({ 1 }, shop.seen(db))
    assert.same({ 1 }, shop.calls(host))
  end)

  -- With a subscription each, both hosts get every message.
  for _, isolation in ipairs({ "serializable", "read committed" }) do
    it("when two hosts run it at once, " .. isolation, function()
      local hosts = {}
      for index, name in ipairs({ "one", "two" }) do
        hosts[index] = start({ subscriptionName = name, isolation = isolation })
      end
      publish(1, 600, function(n)
        return ({ "put()", "post()", "ctx:send('out', tostring(n))" })[n % 3 + 1]
      end)
      await_finished(hosts, 1200)
      assert.same({ count = 400, different = 400 },
        db:query("SELECT count(*), count(DISTINCT n) AS different FROM seen")[1])
      hosts[1]:eventually(function() return hosts[1]:depth("out") + hosts[2]:depth("out") == 200 end)
    end)
  end

  it("and pays no attempt when the other host's work is what makes it fail", function()
    local release = shop.hold_commits(db)
    local hosts = { start({ subscriptionName = "one", isolation = "read committed" }),
      start({ subscriptionName = "two", isolation = "read committed" }) }
    publish(1, 1, "ctx.db:exec('INSERT INTO counters VALUES (9, 0)'); " .. shop.STALL)
    shop.await_wait(db, "transactionid")
    release()
    await_finished(hosts, 2)
    assert.not_matches("dead%-lettered", hosts[1]:log() .. hosts[2]:log())
  end)

  it("for each listener, and under its identity after a rename", function()
    local host = start({}, {}, { listeners = { work = shop.script(activation()), other = shop.script(activation()) } })
    publish(1, 5, "put()")
    host:eventually(function() return #shop.seen(db) == 10 end)
    local renamed = start({}, {}, { listeners = {
      renamed = shop.script(activation({ subscriptionName = "fresh" }), "identity = 'work'") } })
    host:stop()
    publish(6, 6, "put()")
    renamed:eventually(function() return #shop.seen(db) == 11 end)
    renamed:eventually(function() return renamed:listener("renamed").repeatsSkipped == 5 end)
  end)

  it("when its batch has set it aside, and the host dies before its dead letter", function()
    local batches = { listeners = { work = shop.batch_script(10, activation()) } }
    local doomed, release = start({}, {}, batches), shop.hold_commits(db)
    publish(1, 1, "put(); message:reject('no'); " .. shop.STALL)
    shop.await_wait(db, "PgSleep")
    doomed:kill()
    release()
    local heir = start({}, {}, batches)
    heir:eventually(function()
      return db:value("SELECT count(*) FROM moonbean.messages WHERE queue = $1", "/queue/DLQ." .. subject) == 1
    end)
    assert.same({ 1 }, shop.seen(db))
  end)

  it("and leaves the inbox once dedupWindow has passed", function()
    local host, sent = start({}, { dedupWindow = "1s" }), 200
    publish(1, sent, "post()")
    await_finished({ host }, sent)
    host:eventually(function()
      sent = sent + 1
      publish(sent, sent, "post()")
      await_finished({ host }, sent)
      return inbox_size() < sent - 200
    end)
  end)

  it("but not for time in which no host ran", function()
    local host = start()
    publish(1, 20, "post()")
    await_finished({ host }, 20)
    host:stop()
    db:query([[UPDATE moonbean.inbox SET at = at - interval '3 days';
      UPDATE moonbean.inbox_horizons
      SET horizon = horizon - interval '3 days', moved_at = moved_at - interval '3 days']])
    shop.restart(host)
    publish(21, 21, "post()")
    host:eventually(function()
      return db:value("SELECT moved_at > now() - interval '1 day' FROM moonbean.inbox_horizons")
    end)
    assert.equal(21, inbox_size())
  end)
end)
