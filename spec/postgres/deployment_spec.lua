-- Migrations on PostgreSQL, and listeners whose server is not ready for them.
local Host = require("spec.support.host")
local Postgres = require("spec.support.postgres")
local certificates = require("spec.support.certificates")
local listeners = require("spec.support.listeners")
local pretty = require("pl.pretty")
local socket = require("socket")
local system = require("spec.support.system")
local uv = require("luv")

local TABLE = "CREATE TABLE orders (body text, attempt int)"
local STORE = [[ctx.db:write("INSERT INTO orders VALUES (?, ?)", message.body, message.deliveryCount)]]
local LOCAL = listeners.script({ destinationLookup = "local" }, [[ctx:send("echo", message.body)]])

local function orders(migrations, activation, members)
  activation = activation or {}
  activation.destinationLookup, activation.dataSourceLookup = activation.destinationLookup or "orders", "shop"
  return listeners.script(activation, STORE,
    "migrations = " .. pretty.write(migrations or { ["001"] = TABLE }, "") .. (members and "," .. members or ""))
end

local function config(url, more)
  more = more or {}
  more.adapter, more.url = "postgres", url
  return { connections = { shop = more } }
end

local function count(text, wanted)
  return select(2, text:gsub(wanted, ""))
end

describe("a PostgreSQL data source #concurrent", function()
  local server, db, pair

  setup(function()
    pair = certificates.new("DNS:localhost")
    server = Postgres.new({ settings = "ssl = on\nssl_ca_file = 'server.crt'" })
    for name, path in pairs({ ["server.crt"] = pair.certificate, ["server.key"] = pair.key }) do
      assert(uv.fs_chmod(Postgres.own(system.write(server.data .. "/" .. name, system.read(path))), 384))
    end
    system.write(server.data .. "/pg_hba.conf", "hostssl all test 127.0.0.1/32 cert\n"
      .. system.read(server.data .. "/pg_hba.conf"))
    server:start()
  end)

  before_each(function() db = server:database() end)

  local function await_stored(host, expected, database)
    host:eventually(function() assert.same(expected, (database or db):query("SELECT * FROM orders ORDER BY body")) end)
  end

  local function await_state(host, name, state)
    host:eventually(function() assert.equal(state, host:listener(name).state) end)
  end

  local function assert_serves(host)
    host:send("local", "x")
    host:eventually(function() return host:depth("echo") == 1 end)
    assert.equal(200, host:request("GET", "/readyz"))
    assert.is_true(host:status().ready)
  end

  -- It serves the rest, says why once, and loses nothing.
  local function assert_waits(host, cause)
    host:restart()
    host:send("/topic/orders", "early")
    assert_serves(host)
    local listener = host:listener("orders")
    assert.same({ "held", "dataSource" }, { listener.state, listener.holds[1].reason })
    assert.matches(cause, listener.holds[1].cause)
    assert.matches(cause, host:command({ "status" }).stdout)
    assert.matches('listener_held{listener="orders",reason="dataSource"} 1',
      (select(2, host:request("GET", "/metrics"))))
  end

  local function waiting_host(settings)
    return Host.new({ config = settings, listeners = { ["local"] = LOCAL, orders = orders(nil,
      { destinationLookup = "/topic/orders" },
        [[onStart = function(ctx) ctx.db:exec("INSERT INTO orders VALUES ('start')") end]]) } })
  end

  local function assert_recovers(host)
    await_stored(host, { { body = "early", attempt = 1 }, { body = "start" } })
    await_state(host, "orders", "running")
  end

  it("applies migrations once and in order, while hosts race to", function()
    local hosts = {}
    for index = 1, 3 do
      hosts[index] = Host.new({ config = config(db.url), listeners = {
        a = orders({ ["002"] = "INSERT INTO orders VALUES ('second')" }),
        b = orders({ ["001"] = TABLE .. [[; SELECT pg_sleep(0.2); CREATE TEMP TABLE scratch (n int);
          CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT 1; SELECT CASE WHEN true THEN 2 END; END;
          DO $$ BEGIN INSERT INTO orders VALUES ('first?', f()); END $$]] }),
      } }):launch()
    end
    for _, host in ipairs(hosts) do
      host:await_log("moonbean is ready")
      assert.not_matches("ERROR", host:log())
    end
    await_stored(hosts[1], { { body = "first?", attempt = 2 }, { body = "second" } })
  end)

  it("gives a listener no message until the others' migrations have had their turn", function()
    local host = Host.new({ config = config(db.url),
      listeners = { orders = orders({ ["001"] = "SELECT" }, { deliveryActive = false }) } })
    host:restart():send("orders", "a")
    host:stop()
    host:write_listener("orders", orders({ ["001"] = "SELECT" }))
    host:write_listener("tables",
      orders({ ["002"] = "SELECT pg_sleep(0.3); " .. TABLE }, { destinationLookup = "other" }))
    await_stored(host:restart(), { { body = "a", attempt = 1 } })
  end)

  it("keeps the old version when a migration fails, has changed or is refused", function()
    local host = Host.start({ config = config(db.url), listeners = { orders = orders() } })
    for problem, migrations in pairs({
      ['migration 003: relation "nowhere" does not exist'] = { ["002"] = "DROP TABLE orders",
        ["003"] = "TABLE nowhere" },
      ["migration 001 has changed since it was applied"] = { ["001"] = "CREATE TABLE other ()" },
      ["migration 002: BEGIN, COMMIT"] = { ["002"] = "DROP TABLE orders; COMMIT" },
      ["migration 002: the schema moonbean belongs to the host"] = { ["002"] = "DROP SCHEMA moonbean CASCADE" },
      ["migration 002: it ran for more than 300 ms"] = { ["002"] = "DROP TABLE orders; SELECT pg_sleep(60)" },
    }) do
      host:write_listener("orders", orders(migrations, { timeout = problem:find("300") and 300 or nil }))
      host:reload()
      host:eventually(function() assert.matches(problem, host:listener("orders").loadError, 1, true) end)
    end
    host:send("orders", "a")
    await_stored(host, { { body = "a", attempt = 1 } })
    host:write_listener("orders", orders({ ["001"] = "\239\187\191" .. TABLE .. "\r\n", ["002"] = "TRUNCATE orders" }))
    assert.equal(0, host:command({ "reload" }).status)
    await_stored(host, {})
  end)

  it("leaves out a new listener whose migration fails", function()
    local host = Host.new({ config = config(db.url),
      listeners = { orders = orders({ ["001"] = "CREATE TABEL t ()" }) } })
    assert.matches("failed to load: orders", host:launch():await_start():log())
    assert.equal("failed", host:listener("orders").state)
    assert.matches("orders.lua:%d+: migration 001: syntax error", host:listener("orders").loadError)
  end)

  it("waits out a wrong password, and shows no secret", function()
    server:query("CREATE ROLE guarded LOGIN SUPERUSER PASSWORD 'right-secret'")
    local host = waiting_host(config(server:url(db.name, "guarded:wrong-secret")))
    assert_waits(host, "password authentication failed")
    host:eventually(function() return count(server:log(), 'failed for user "guarded"') > 4 end)
    host:configure(config(server:url(db.name, "guarded"), { password = "right-secret" }))
    host:reload()
    assert_recovers(host)
    assert.equal(1, count(host:log(), " ERROR "))
    assert.not_matches("secret", host:log() .. select(2, host:request("GET", "/api/status")))
  end)

  it("waits for each missing privilege, and keeps an account named moonbean out of our schema", function()
    server:query("CREATE ROLE moonbean LOGIN PASSWORD 'x'")
    local host = waiting_host(config(server:url(db.name, "moonbean"), { password = "x" }))
    assert_waits(host, "cannot create the schema moonbean: permission denied")
    db:query("GRANT CREATE ON DATABASE " .. db.name .. " TO moonbean")
    host:await_log("migration 001: permission denied for schema public")
    db:query("GRANT CREATE ON SCHEMA public TO moonbean")
    assert_recovers(host)
  end)

  it("waits for a server that is down, at the start and later", function()
    server:stop()
    local host = waiting_host(config(db.url))
    assert_waits(host, "cannot connect to shop: .*refused")
    server:start()
    assert_recovers(host)
    server:stop()
    host:send("/topic/orders", "late")
    await_state(host, "orders", "held")
    assert.equal(200, host:request("GET", "/readyz"))
    server:start()
    await_stored(host, { { body = "early", attempt = 1 }, { body = "late", attempt = 1 }, { body = "start" } })
    await_state(host, "orders", "running")
  end)

  it("serves, reloads and stops while a server accepts connections and says nothing", function()
    local silent = assert(socket.bind("127.0.0.1", 0))
    system.defer(function() silent:close() end)
    local _, port = silent:getsockname()
    local host = waiting_host(config(("postgresql://127.0.0.1:%d/x?connect_timeout=600"):format(port)))
    assert_serves(host:restart())
    assert.matches("waiting: connecting", host:command({ "reload" }).stdout)
    host:stop()
  end)

  it("cancels a query at the timeout, and stops while a session is frozen", function()
    local host = Host.start({ config = config(db.url), listeners = {
      hasty = listeners.probe({ destinationLookup = "hasty", dataSourceLookup = "shop", timeout = "500ms" }),
      patient = listeners.probe({ destinationLookup = "patient", dataSourceLookup = "shop", timeout = "1h" }),
    } })
    local SLEEPERS = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"
    assert.matches("timeout", (listeners.fail(host, "hasty", [[ctx.db:peek("SELECT pg_sleep(600)")]])))
    host:eventually(function() return not db:value(SLEEPERS) end)
    host:send("patient", [[ctx.db:exec("SELECT pg_sleep(600)")]])
    local pid = host:eventually(function() return db:value(SLEEPERS) end)
    uv.kill(pid, "sigstop")
    system.defer(function() uv.kill(pid, "sigcont") end)
    host:stop()
    assert.same({}, host:query("SELECT * FROM moonbean_retries"))
  end)

  it("takes a session that ignores a cancellation for lost, at no cost in attempts", function()
    local host = Host.start({ config = config(db.url), listeners = { probe = listeners.probe(
      { destinationLookup = "probe", dataSourceLookup = "shop", timeout = "2s" },
        [[migrations = { a = "CREATE TABLE t ()" }]]) } })
    for _, method in ipairs({ "query", "peek" }) do
      local locker = db:session()
      locker:query("BEGIN; LOCK t")
      host:send("probe", ("ctx.db:%s('TABLE t'); return message.deliveryCount"):format(method),
        { ["correlation-id"] = method })
      local pid = host:eventually(function()
        return db:value("SELECT pid FROM pg_stat_activity WHERE query = 'TABLE t' AND wait_event = 'relation'")
      end)
      uv.kill(pid, "sigstop")
      system.defer(function() uv.kill(pid, "sigcont") end)
      locker:query("COMMIT")
      host:eventually(function() return count(host:log(), "does not answer") > 0 and method == "query"
        or host:listener("probe").snoozed > 0 end)
      uv.kill(pid, "sigcont")
      assert.equal('{"value":1}',
        listeners.await(host, "results", 1, ("JMSCorrelationID = '%s'"):format(method))[1].body)
    end
  end)

  it("finds the primary among several hosts", function()
    local standby = Postgres.start({ standby_of = server, settings = "" })
    local host = Host.start({ listeners = { orders = orders() }, config = config(
      ("postgres://postgres@127.0.0.1:%d,127.0.0.1:%d,127.0.0.1:%d/%s"):format(system.free_port(), standby.port,
        server.port, db.name)) })
    host:send("orders", "a")
    await_stored(host, { { body = "a", attempt = 1 } })
  end)

  it("moves to another database at a reload, and migrates that first", function()
    local other = server:database()
    local host = Host.start({ config = config(db.url), listeners = { orders = orders() } })
    host:configure(config(other.url))
    host:reload()
    host:send("orders", "a")
    await_stored(host, { { body = "a", attempt = 1 } }, other)
    host:eventually(function()
      return db:value("SELECT count(*) FROM pg_stat_activity WHERE datname = $1 AND application_name = 'moonbean'",
        db.name) == 0
    end)
  end)

  it("keeps within poolSize", function()
    local host = Host.start({ config = config(db.url, { poolSize = 1 }), listeners = {
      probe = listeners.probe({ destinationLookup = "probe", dataSourceLookup = "shop", maxSession = 8 }) } })
    local messages = {}
    for index = 1, 16 do
      messages[index] = { "probe", [[ctx:sleep(1); ctx.db:exec("SELECT pg_sleep(0.01)")
        return ctx.db:peek("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()")[1].count]] }
    end
    host:send_all(messages)
    for _, result in ipairs(listeners.await(host, "results", 16)) do
      assert.is_true(tonumber(result.body:match("%d+")) <= 3, result.body)
    end
  end)

  it("shares the connections that it has when the server allows no more", function()
    server:query("CREATE ROLE limited LOGIN PASSWORD 'x' CONNECTION LIMIT 2")
    server:query(("ALTER DATABASE %s OWNER TO limited"):format(db.name))
    local host = Host.start({ config = config(server:url(db.name, "limited:x")), listeners = {
      probe = listeners.probe({ destinationLookup = "probe", dataSourceLookup = "shop", maxSession = 8 }) } })
    local messages = {}
    for index = 1, 24 do
      messages[index] = { "probe", [[ctx:sleep(1); ctx.db:peek("SELECT pg_sleep(0.02)")]] }
    end
    host:send_all(messages)
    listeners.await(host, "results", 24)
    host:await_log("too many connections")
    await_state(host, "probe", "running")
  end)

  it("verifies the server with tls, and presents a certificate", function()
    server:query("CREATE ROLE test LOGIN SUPERUSER")
    local url = ("postgresql://test@localhost:%d/%s"):format(server.port, db.name)
    local tls = { ca = pair.certificate, certificate = pair.certificate, key = pair.key }
    local probe = listeners.probe({ destinationLookup = "probe", dataSourceLookup = "shop" })
    local host = Host.start({ config = config(url, { tls = tls }), listeners = { probe = probe } })
    assert.same({ "/CN=test", 3000000 }, listeners.run(host, "probe", [[local big = ("x"):rep(3000000)
      for _ = 1, 3 do ctx.db:write("SELECT ?::bytea", big) end
      return { ctx.db:value("SELECT client_dn FROM pg_stat_ssl WHERE pid = pg_backend_pid()"),
        #ctx.db:value("SELECT ?", big) }]]))
    for cause, settings in pairs({
      ["certificate verify failed"] = config(url, { tls = true }),
      ["does not match host name"] = config(url:gsub("localhost", "127.0.0.1") .. "?sslmode=disable", { tls = tls }),
    }) do
      assert.matches(cause, Host.new({ config = settings, listeners = { probe = probe } }):launch():await_start():log())
    end
  end)

  it("refuses settings that cannot work, without quoting a URL", function()
    for problem, case in pairs({
      ["expected a URL such as postgresql://"] = { config("mysql://app:secret@db/shop") },
      ["has an @ or / in its user or password"] = { config("postgresql://app:a@secret@db/shop") },
      ["invalid percent-encoded token"] = { config("postgresql://app:%secret@db/shop") },
      ["has no connection shop; did you mean"] = { { connections = { shops = db.connection } } },
      ["isolation: expected"] = { config(db.url), { isolation = "snapshot" } },
    }) do
      local host = Host.new({ config = case[1], listeners = { orders = orders(nil, case[2]) } })
      local result = host:command({ "check", "--conf", "moonbean.lua" })
      assert.matches(problem, result.stderr, 1, true)
      assert.not_matches("secret", result.stderr)
    end
  end)
end)
