-- PgBouncer in transaction mode, with fewer sessions than it has clients.
local Host = require("spec.support.host")
local Postgres = require("spec.support.postgres")
local behaviour = require("spec.postgres.behaviour")
local common = require("spec.brokers.common")
local listeners = require("spec.support.listeners")
local system = require("spec.support.system")

local function installed()
  return { "/usr/sbin/pgbouncer" }
end

-- It tracks prepared statements. Debian 12 can run it only on Debian 13's C library.
local function debian_13(directory)
  local function prefix(package) return common.run({ "scripts/trixie-prefix", package }):match("[^\n]+") end
  common.run({ "sh", "-c", 'mkdir "$3/lib" && cp "$1/usr/sbin/pgbouncer" "$3" && cp "$2"/usr/lib/*-gnu/*.so* "$3/lib"'
    .. ' && mv "$3"/lib/ld-linux* "$3/loader"', "sh", prefix("pgbouncer"), prefix("libc6"), directory })
  return { directory .. "/loader", "--library-path", directory .. "/lib", directory .. "/pgbouncer" }
end

-- Every name leads to the one database.
local function start_pooler(program, db)
  local directory, port = Postgres.own(system.temporary_directory()), system.free_port()
  local argv = program(directory)
  argv[#argv + 1] = system.write(directory .. "/pgbouncer.ini", ([[
[databases]
* = host=127.0.0.1 port=%d dbname=%s user=postgres
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %d
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 4
server_round_robin = 1
]]):format(db.server.port, db.name, port))
  common.await_port(port, system.spawn(Postgres.unprivileged(argv), { cwd = directory }))
  return { adapter = "postgres", url = ("postgresql://postgres@127.0.0.1:%d/shop"):format(port), lease = "5s" }
end

local ORDERS = listeners.script({ connectionFactoryLookup = "shop", dataSourceLookup = "shop",
  destinationLookup = "orders" },
  [[local n = ctx.db:value("SELECT n FROM counter")
    ctx.db:write("UPDATE counter SET n = ?", n + 1)
    ctx.db:write("INSERT INTO orders VALUES (?)", tonumber(message.body))
    ctx:send("shipping", message.body, { connection = "shop" })]],
  [[migrations = { ["001"] = "CREATE TABLE counter AS SELECT 0 AS n; CREATE TABLE orders (id int)" }]])

local server
setup(function()
  server = Postgres.start({ settings = "timezone = 'Asia/Tokyo'\nextra_float_digits = 0\nbytea_output = escape" })
end)

for name, program in pairs({ ["the installed PgBouncer"] = installed, ["Debian 13's PgBouncer"] = debian_13 }) do
  describe("a listener behind " .. name, function()
    behaviour(function() return start_pooler(program, server:database()) end)
  end)

  describe(name, function()
    local db, config
    before_each(function()
      db = server:database()
      config = { connections = { shop = start_pooler(program, db) } }
    end)

    it("serves a PostgreSQL queue to two hosts, once each, though one is killed", function()
      local hosts = {}
      for index = 1, 2 do
        hosts[index] = Host.new({ config = config, listeners = { orders = ORDERS } }):launch()
      end
      for _, host in ipairs(hosts) do
        host:await_log("moonbean is ready")
      end
      db:query("SELECT count(moonbean.send('orders', n::text)) FROM generate_series(1, 2000) AS n")
      hosts[1]:eventually(function() return db:value("SELECT n FROM counter") > 0 end)
      hosts[2]:kill()
      hosts[1]:eventually(function()
        assert.same({ { n = 2000, ids = 2000, rows = 2000, queued = 2000, sent = 2000 } }, db:query([[SELECT n,
          (SELECT count(DISTINCT id) FROM orders) AS ids, (SELECT count(*) FROM orders) AS rows,
          (SELECT count(*) FROM moonbean.messages) AS queued,
          (SELECT count(DISTINCT body) FROM moonbean.messages WHERE queue = '/queue/shipping') AS sent FROM counter]]))
      end, 90)
    end)

    it("keeps values exact, and leaves nothing in the sessions", function()
      local host = Host.start({ config = config, listeners = {
        probe = listeners.probe({ destinationLookup = "probe", dataSourceLookup = "shop" }),
        ["lib/properties"] = system.read("spec/postgres/properties.lua"),
      } })
      assert.equal(200, listeners.run(host, "probe", "return require('properties').values(ctx.db, json, 4, 200)"))
      host:stop()
      assert.equal(0, db:value("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"))
      local sql = [[SELECT count(*), current_setting('TimeZone'), current_setting('bytea_output')
        FROM pg_prepared_statements]]
      for _ = 1, 4 do
        assert.equal("0|Asia/Tokyo|escape\n",
          common.run({ Postgres.programs .. "psql", "-XAt", config.connections.shop.url, "-c", sql }))
      end
    end)

    it("is not taken for a throwaway database by a spec", function()
      local host = Host.new({ config = config, listeners = { orders = ORDERS,
        orders_spec = [[it("starts", function() require("moonbean.testing").start("orders") end)]] } })
      assert.matches("give the connection a testUrl", host:command({ "test", "--conf", "moonbean.lua" }).stdout)
      assert.is_nil(db:value("SELECT to_regclass('orders')"))
      assert.same({}, db:column("SELECT datname FROM pg_database WHERE datname LIKE 'moonbean%'"))
    end)
  end)
end
