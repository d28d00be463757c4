-- Timers and steps for messages that an outside system has lent, and among hosts.
local Host = require("spec.support.host")
local Kafka = require("spec.brokers.kafka")
local Nats = require("spec.brokers.nats")
local Postgres = require("spec.brokers.postgres")
local common = require("spec.brokers.common")
local listeners = require("spec.support.listeners")
local recorder = require("spec.support.recorder")
local stand_ins = require("spec.brokers.stand_ins")
local system = require("spec.support.system")

-- Its files are shared by all the hosts of a test. `hang` keeps a call waiting after its step, and
-- `shut` makes it fail there.
local PAYER = [[
  local shared = ctx.settings.shared
  local charge = ctx:step("charge", function()
    local file = io.open(shared .. "/charges", "a")
    file:write(message.body, " ")
    file:close()
    return { charge = message.body }
  end)
  io.open(shared .. "/stepped " .. message.body, "w"):close()
  while io.open(shared .. "/hang") do ctx:sleep(5) end
  assert(not io.open(shared .. "/shut"), "the warehouse is shut")
  ctx:schedule("remind " .. message.body, 1, "reminders", charge.charge)]]
local REMINDER = listeners.script({ destinationLookup = "reminders" },
  [[ctx.db:exec("INSERT INTO reminded VALUES (?)", message.body)]],
  [[migrations = { reminded = "CREATE TABLE reminded (body TEXT)" }]])

describe("timers and steps", function()
  local shop

  setup(function() shop = Postgres.new():start() end)

  local function start(scripts, connections, db, shared)
    local config = { connections = connections, listeners = {} }
    connections.shop = db and db.connection
    for name in pairs(scripts) do
      config.listeners[name] = { settings = { shared = shared },
        activationConfig = { dataSourceLookup = db and "shop" } }
    end
    return Host.start({ listeners = scripts, config = config })
  end

  local function new_database()
    local db = shop.server:database():install()
    db.connection.lease = "1s"
    return db
  end

  for _, source in ipairs({
    { name = "nats", new = Nats.new, shares = true },
    { name = "postgres", new = Postgres.new, shares = true },
    { name = "files", new = stand_ins.files },
    { name = "stomp", new = stand_ins.stomp },
    { name = "kafka", new = Kafka.new },
  }) do
    describe("from #" .. source.name .. (source.name == "kafka" and "" or " #concurrent"), function()
      local broker

      setup(function()
        broker = source.new()
        broker:start()
        if source.shares then broker.connection.lease = "1s" end
      end)

      for _, data_source in ipairs({ "SQLite", "PostgreSQL" }) do
        it("on " .. data_source .. " outlast their host and their dead letter, and then go", function()
          local name, shared = common.name(), system.temporary_directory()
          local db = data_source == "PostgreSQL" and new_database() or nil
          local function new_host()
            local payer = listeners.script({ destinationLookup = name, connectionFactoryLookup = "outside",
              maxDeliveries = 3, redeliveryDelay = 1 }, PAYER)
            return start({ payer = payer, reminder = REMINDER }, { outside = broker.connection }, db, shared)
          end
          broker:create(name)
          local host = new_host()
          local function await_kept(count)
            host:eventually(function()
              assert.equal(count, host:value("SELECT count(*) FROM moonbean_steps")
                + (db and db:value("SELECT count(*) FROM moonbean.steps") or 0))
            end)
          end
          local function await_letters(count)
            host:eventually(function() return recorder.api(host, "dlq/list", { limit = 1 }).count == count end)
          end
          system.write(shared .. "/hang", "")
          system.write(shared .. "/shut", "")
          broker:publish(name, { { "1" } })
          host:eventually(function() return io.open(shared .. "/stepped 1") ~= nil end)
          -- Kafka's group takes long to miss a member that is killed.
          if source.name ~= "kafka" then host:kill() end
          os.remove(shared .. "/hang")
          host = db and source.shares and new_host() or host:restart()
          await_letters(1)
          await_kept(1)
          recorder.api(host, "dlq/drop", { all = true })
          await_kept(0)
          broker:publish(name, { { "2" } })
          await_letters(1)
          os.remove(shared .. "/shut")
          recorder.api(host, "dlq/retry", { all = true })
          host:eventually(function() assert.same({ "2" }, (db or host):column("SELECT body FROM reminded")) end)
          await_kept(0)
          assert.equal("1 2 ", system.read(shared .. "/charges"))
        end)
      end
    end)
  end

  it("fire once among hosts, though the hosts that set them are dead #concurrent", function()
    local db, count = new_database(), 600
    local scripts = {
      reminder = REMINDER,
      shared = REMINDER:gsub('destinationLookup%s*=%s*"reminders"', '%0, connectionFactoryLookup = "shop"'),
      setter = listeners.script({ destinationLookup = "set", connectionFactoryLookup = "shop" }, [[
        local n = tonumber(message.body)
        if n < 0 then return ctx:cancel("distant " .. -n) end
        ctx:schedule("distant " .. n, "1h", "reminders", "cancelled")
        ctx:schedule(n, n * 4, "reminders", message.body, { connection = n % 2 == 0 and "shop" or nil })]]),
    }
    local hosts = {}
    for index = 1, 3 do
      hosts[index] = start(scripts, {}, db)
    end
    local function timers() return db:value("SELECT count(*) FROM moonbean.timers WHERE key LIKE 'distant%'") end
    db:query("SELECT moonbean.send('set', n::text) FROM generate_series(1, $1::int) n", count)
    hosts[1]:eventually(function() return timers() == count end)
    for index = 1, 2 do
      hosts[index]:kill()
    end
    db:query("SELECT moonbean.send('set', (-n)::text) FROM generate_series(1, $1::int) n", count)
    hosts[3]:eventually(function()
      return db:value("SELECT count(*) FROM moonbean.timers WHERE message IS NOT NULL") == 0
    end)
    -- Each may have had some of the messages in its own store.
    for index = 1, 2 do
      hosts[index]:restart()
    end
    hosts[3]:eventually(function() return db:value("SELECT count(*) FROM moonbean.timers") == 0 end)
    assert.same({ { all = count, different = count, cancelled = 0 } }, db:query([[SELECT count(*) AS "all",
      count(DISTINCT body) AS different, count(*) FILTER (WHERE body = 'cancelled') AS cancelled FROM reminded]]))
  end)
end)
