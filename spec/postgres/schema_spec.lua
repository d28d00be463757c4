-- The schema moonbean: who makes it, its version, and the least grants.
local Host = require("spec.support.host")
local Postgres = require("spec.support.postgres")
local common = require("spec.brokers.common")
local listeners = require("spec.support.listeners")
local system = require("spec.support.system")

local FORWARDER = listeners.script(
  { connectionFactoryLookup = "shop", dataSourceLookup = "shop", destinationLookup = "/topic/orders" }, [[
  if message.body == "bad" then return ctx:reject("bad") end
  ctx:once(message.body)
  ctx:send("shipping", message.body, { connection = "shop", dedupId = message.body })
  ctx:send("here", message.body)]])

describe("the schema moonbean", function()
  local server, db

  setup(function()
    server = Postgres.start()
    server:query("CREATE ROLE app LOGIN PASSWORD 'secret'; CREATE ROLE shop_web")
  end)

  before_each(function() db = server:database() end)

  local function new_host(user)
    local connection = user
      and { adapter = "postgres", url = server:url(db.name, user), password = "secret", lease = "1s" }
    return Host.new({ listeners = { orders = FORWARDER },
      config = { connections = { shop = connection or db.connection } } })
  end

  local function grants(role)
    for block in system.read("docs/cluster.md"):gmatch("```sql\n(.-)```") do
      if block:find("^GRANT.* TO " .. role .. ";") then return block end
    end
  end

  it("is made once by hosts that race, whatever the default isolation", function()
    server:query(("ALTER DATABASE %s SET default_transaction_isolation = serializable"):format(db.name))
    local hosts = { new_host(), new_host(), new_host(), new_host() }
    for _, host in ipairs(hosts) do
      host:launch()
    end
    for _, host in ipairs(hosts) do
      host:await_start():eventually(function() return common.link(host, "inbound", "shop").state == "connected" end)
      assert.not_matches("schema moonbean", host:log())
    end
    assert.same({ 1 }, db:install():column("SELECT version FROM moonbean.version"))
  end)

  it("is refused by name, and left alone, when it is newer", function()
    db:install():query("UPDATE moonbean.version SET version = 99")
    new_host():launch():await_log("the schema moonbean is at version 99, and this moonbean knows version 1")
    assert.equal(99, db:install():value("SELECT version FROM moonbean.version"))
  end)

  it("can be made by its owner, for accounts that have only the manual's grants", function()
    local host = new_host("app"):launch()
    host:await_log("have its owner run what `moonbean schema --postgres` prints")
    db:install():query(grants("app") .. grants("shop_web"))
    host:eventually(function() return common.link(host, "inbound", "shop").state == "connected" end)

    local web = db:session()
    web:query("SET ROLE shop_web")
    web:query("SELECT moonbean.send('/topic/orders', 'good'), moonbean.send('/topic/orders', 'bad', '{\"a\": 1}')")
    for _, sql in ipairs({ "SELECT FROM moonbean.messages", "SELECT moonbean.census()", "SELECT moonbean.sweep(0)",
      "SELECT moonbean.remove('/queue/shipping', '{1}')" }) do
      assert.matches("permission denied", select(2, pcall(web.query, web, sql)))
    end
    host:eventually(function() return host:depth("here") == 1 and host:json({ "dlq", "list" }).count == 1 end)
    assert.equal(1, host:json({ "dlq", "drop", "--all" }).count)
    assert.equal(1, host:json({ "send", "shipping", "x", "--connection", "shop" }).sent)
    assert.equal(2, host:json({ "purge", "shipping" }).count)
    host:eventually(function() return db:value("SELECT count(*) FROM moonbean.dedup") == 1 end)
    assert.equal("connected", common.link(host, "relay", "shop").state)
  end)

  it("lets nobody send who has not been granted that", function()
    db:install():query("GRANT USAGE ON SCHEMA moonbean TO shop_web")
    assert.matches("permission denied for function enqueue",
      select(2, pcall(db.query, db, "SET ROLE shop_web; SELECT moonbean.send('orders', 'x')")))
  end)
end)
