-- Three hosts that keep nothing, on one PostgreSQL data source, and the faults that they must survive.
--
--   orders --> effects      --> receipts, on PostgreSQL    --> received
--          \-> dead letters \-> copies, on the same broker --> received
--
-- An order is a number, which also decides its group and its fate. No table has a key that would hide a repeat.
local Host = require("spec.support.host")
local Postgres = require("spec.support.postgres")
local common = require("spec.brokers.common")
local scale = require("spec.torture.scale")
local socket = require("socket")
local system = require("spec.support.system")

local Cluster = {}
Cluster.__index = Cluster

local HOSTS, GROUPS, BACKLOG = 3, 31, 300
local REJECTED, HOPELESS, FAILS_ONCE = 41, 97, 23
local CUTS = { "before", "late", "after", "any" }
local STALL_SECONDS = 90

local ORDERS = [[
local ffi = require("ffi")
ffi.cdef("int usleep(unsigned);")
return {
  activationConfig = { connectionFactoryLookup = "$source", destinationLookup = "$orders", dataSourceLookup = "shop",
    maxDeliveries = 4, redeliveryDelay = 5, timeout = "3s" },
  migrations = { ["001_tables"] = [=[
    CREATE TABLE effects (position bigserial, number int, host text);
    CREATE TABLE received (number int, way text);
    CREATE TABLE counter AS SELECT 0 AS value]=] },
  onMessage = function(message, ctx)
    local number = tonumber(message.body)
    local insert = number % 2 == 0 and ctx.db.exec or ctx.db.write
    insert(ctx.db, "INSERT INTO effects (number, host) VALUES (?, ?)", number, os.getenv("HOST_NAME"))
    ctx:send("receipts", message.body, { connection = "shop" })
    ctx:send("$copies", message.body, { connection = "$source" })
    if $counts then ctx.db:exec("UPDATE counter SET value = ?", ctx.db:row("SELECT value FROM counter").value + 1) end
    ffi.C.usleep(300)
    if number % $REJECTED == 0 then return ctx:reject("rejected") end
    if number % $HOPELESS == 0 or number % $FAILS_ONCE == 0 and message.deliveryCount == 1 then error("failed") end
  end,
}]]

local RECEIVER = [[return {
  activationConfig = { connectionFactoryLookup = %q, destinationLookup = %q, dataSourceLookup = "shop" },
  onMessage = function(message, ctx) ctx.db:exec("INSERT INTO received VALUES (?, %s)", tonumber(message.body)) end,
}]]

local function is_doomed(number)
  return number % REJECTED == 0 or number % HOPELESS == 0
end

function Cluster:add_standby(port)
  self.standby = Postgres.new({ standby_of = self.primary,
    settings = ("port = %d\nsynchronous_standby_names = '*'"):format(port) })
  self.standby.port = port
  self.standby:start()
  system.eventually(function()
    return self.primary:query("SELECT FROM pg_stat_replication WHERE sync_state = 'sync'")[1] ~= nil
  end, 120)
end

-- Returns the URL that leads through the cutter to whichever server is the primary.
function Cluster:start_servers(with_standby)
  self.primary = Postgres.start()
  self.db = self.primary:database()
  self.session = self.db:session()
  local targets = { self.primary.port }
  if with_standby then
    self.primary:query("ALTER SYSTEM SET synchronous_standby_names = '*'")
    self.primary:query("SELECT pg_reload_conf()")
    self:add_standby(system.free_port())
    table.insert(targets, 1, self.standby.port)
  end
  local control, addresses = system.free_port(), {}
  local argv = { "/usr/bin/python3", "spec/torture/commit_cutter.py", control }
  for index, target in ipairs(targets) do
    local port = system.free_port()
    argv[#argv + 1], addresses[index] = port .. ":" .. target, "127.0.0.1:" .. port
  end
  self.cutter = system.spawn(argv)
  common.await_port(control, self.cutter)
  self.control = assert(socket.connect("127.0.0.1", control))
  system.defer(function() self.control:close() end)
  return ("postgresql://postgres@%s/%s"):format(table.concat(addresses, ","), self.db.name)
end

function Cluster:new_host()
  self.made = self.made + 1
  return Host.new({ listeners = self.listeners, config = { connections = self.connections },
    env = { HOST_NAME = "host" .. self.made } }):launch()
end

--- Options:
---   broker   a started one of spec/brokers; by default the queues are in PostgreSQL too
---   standby  true for a synchronous standby, which the hosts' URL names first
---   counts   true for handlers that also read a counter and then write it
function Cluster.start(options)
  math.randomseed(scale.seed)
  local self = setmetatable({ broker = options.broker, counts = options.counts, orders = common.name(), hosts = {},
    made = 0, sent = 0, faults = {} }, Cluster)
  local source, copies = self.broker and "outside" or "shop", common.name()
  self.connections = { shop = { adapter = "postgres", url = self:start_servers(options.standby), lease = "2s" } }
  if self.broker then
    self.connections.outside = self.broker.connection
    self.broker:create(self.orders)
    self.broker:create(copies)
  end
  self.listeners = {
    orders = ORDERS:gsub("%$([%a_]+)", { source = source, orders = self.orders, copies = copies,
      counts = tostring(self.counts), REJECTED = REJECTED, HOPELESS = HOPELESS, FAILS_ONCE = FAILS_ONCE }),
    receipts = RECEIVER:format("shop", "receipts", "'receipt'"),
    copies = RECEIVER:format(source, copies, "'copy'"),
  }
  -- They race to make the schema and the tables.
  for index = 1, HOSTS do
    self.hosts[index] = self:new_host()
  end
  self:await_hosts()
  return self
end

function Cluster:logs()
  local parts = {}
  for index, host in ipairs(self.hosts) do
    parts[index] = ("\nhost %d's log ends:\n%s"):format(index, host:log():gsub("[^\n]*listener=orders m[^\n]*\n", "")
      :sub(-1000))
  end
  local _, state = pcall(self.db.value, self.db, [[SELECT concat_ws(E'\n',
    (SELECT json_agg(q) FROM (SELECT queue, count(*), min(place), max(attempts) FROM moonbean.messages GROUP BY 1) q),
    (SELECT json_agg(h) FROM (SELECT queue, host, cardinality(held) AS held, held[1] AS first, retrying, floors[6],
      settled, until - moonbean.now_ms() AS lease_left FROM moonbean.holders WHERE held <> '{}') h),
    (SELECT json_agg(a) FROM (SELECT state, wait_event, left(query, 60) FROM pg_stat_activity
      WHERE state <> 'idle') a))]])
  return ("\nthe server has:\n%s\n%s%s%s"):format(state, self.hosts[1]:command({ "dlq", "list" }).stdout,
    table.concat(parts), self.cutter:stderr())
end

function Cluster:eventually(check)
  return system.eventually(check, STALL_SECONDS, function() return self:logs() end)
end

function Cluster:await_hosts()
  for _, host in ipairs(self.hosts) do
    self:eventually(function() return host:request("GET", "/readyz") == 200 end)
  end
end

-- One by one, a STOMP broker would take them no faster than the hosts do, and no backlog would form.
local function publish_at_once(client, queue, first, last)
  client:write("BEGIN", { transaction = "t" })
  for number = first, last do
    client:write("SEND", { transaction = "t", destination = "/queue/" .. queue, persistent = "true" }, tostring(number))
  end
  client:call("COMMIT", { transaction = "t" })
  client:close()
end

function Cluster:publish(count)
  local first, last = self.sent + 1, self.sent + count
  if self.broker and self.broker.client then
    publish_at_once(self.broker:client(), self.orders, first, last)
  elseif self.broker then
    self.broker:publish(self.orders, common.numbers(first, last))
  else
    self.db:query([[SELECT count(moonbean.send($1, number::text, jsonb_build_object('JMSXGroupID', number % $4)))
      FROM generate_series($2::int, $3::int) number]], self.orders, first, last, GROUPS)
  end
  self.sent = last
end

function Cluster:count(name)
  return self.session:value("SELECT count(*) FROM " .. name)
end

-- How many orders have yet to take effect, given how many have.
function Cluster:backlog(effects)
  local function multiples(of) return math.floor(self.sent / of) end
  return self.sent - multiples(REJECTED) - multiples(HOPELESS) + multiples(REJECTED * HOPELESS) - effects
end

--- Keeps the hosts in work until they have finished some, and `done` says so.
function Cluster:feed(done)
  repeat
    local before = self:count("effects")
    if self:backlog(before) < BACKLOG then self:publish(BACKLOG) end
    self:eventually(function() return self:count("effects") > before end)
  until not done or done()
end

-- However slow the machine is, the hosts may take their time as long as they get on.
function Cluster:drain()
  local function missing() return 3 * self:backlog(0) - self:count("effects") - self:count("received") end
  local before = missing()
  while before > 0 do
    system.sleep(0.2)
    before = self:eventually(function()
      local now = missing()
      assert(now < before, now .. " effects and sends are missing")
      return now
    end)
  end
end

local FAULTS = {}

-- Every other time, it is the host that committed last. Its successor has a new, empty disk.
function FAULTS.destroy(self)
  local index = math.random(HOSTS)
  local latest = self.session:value("SELECT host FROM effects ORDER BY position DESC LIMIT 1")
  for other, host in ipairs(self.hosts) do
    if self.faults.destroy % 2 == 1 and host.options.env.HOST_NAME == latest then index = other end
  end
  assert(self.hosts[index].process:running(), "a host has exited by itself" .. self:logs())
  self.hosts[index]:kill()
  system.remove(self.hosts[index].dir)
  self.hosts[index] = self:new_host()
end

function FAULTS.cut(self)
  local wanted = self.faults.cut * #CUTS
  assert(self.control:send(table.concat(CUTS, "\n") .. "\n"))
  self:feed(function() return select(2, self.cutter:stdout():gsub("\n", "")) == wanted end)
end

-- The standby is cut off first, so the primary dies with commits that will be lost. Every other time,
-- that lasts for longer than the leases and the handlers' timeout.
function FAULTS.failover(self)
  local old, new = self.primary, self.standby
  self:publish(BACKLOG)
  new:query("ALTER SYSTEM SET primary_conninfo = ''")
  new:query("SELECT pg_reload_conf()")
  self:eventually(function() return old:query("SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep'")[1] end)
  system.sleep(self.faults.failover % 2 == 1 and 4 or 0.1)
  old:kill()
  system.remove(old.data)
  new:query("SELECT pg_promote()")
  self.primary, self.db.url = new, new:url(self.db.name)
  self.session = self.db:session()
  self:add_standby(old.port)
end

--- Makes so many of each fault, in a random order, each while the hosts are at work.
function Cluster:endure(counts)
  local plan = {}
  for _, name in ipairs({ "destroy", "cut", "failover" }) do
    for _ = 1, counts[name] or 0 do
      table.insert(plan, math.random(#plan + 1), name)
    end
  end
  for _, name in ipairs(plan) do
    self:feed()
    system.sleep(0.1 * math.random())
    self.faults[name] = (self.faults[name] or 0) + 1
    FAULTS[name](self)
  end
end

-- A few of the numbers that do not appear exactly as often as they should, or nil.
function Cluster:strays(numbers, doomed)
  local times, found = {}, {}
  for _, number in ipairs(numbers) do
    times[number] = (times[number] or 0) + 1
  end
  for number = 1, self.sent do
    if (times[number] or 0) ~= (is_doomed(number) == doomed and 1 or 0) then
      found[#found + 1] = ("%d: %d times"):format(number, times[number] or 0)
    end
  end
  return found[1] and ("%d are wrong; %s"):format(#found, table.concat(found, ", ", 1, math.min(#found, 8)))
end

local function dead_letters(host)
  local numbers = {}
  for index, letter in ipairs(host:json({ "dlq", "show", "--limit", "10000" }).messages) do
    numbers[index] = tonumber(letter.body)
    assert(is_doomed(numbers[index]), ("%s is a dead letter in %s: %s")
      :format(letter.body, letter.destination, letter.properties.deadLetterReason))
  end
  return numbers
end

function Cluster:check_once()
  local received = "SELECT number FROM received WHERE way = $1"
  for _, case in ipairs({
    { "effects", self.db:column("SELECT number FROM effects"), false },
    { "sends on PostgreSQL", self.db:column(received, "receipt"), false },
    { "sends on the broker", self.db:column(received, "copy"), false },
    { "dead letters", dead_letters(self.hosts[math.random(HOSTS)]), true },
  }) do
    local problem = self:strays(case[2], case[3])
    if problem then error(("of %d orders' %s, %s"):format(self.sent, case[1], problem), 0) end
  end
end

--- Waits for the hosts to finish, judges what they did, and prints a row for docs/guarantees.md.
function Cluster:verify(name)
  self:await_hosts()
  self:drain()
  self:eventually(function()
    system.sleep(0.2)
    self:check_once()
  end)
  -- Whatever a dead host still held comes back within its lease, and must change nothing.
  system.sleep(scale.pick(3.5, 10))
  self:check_once()
  assert(self.db:value("SELECT count(DISTINCT host) FROM effects") >= HOSTS, "the hosts did not share the work")
  if self.counts then
    local counted, effects = self.db:value("SELECT value FROM counter"), self:count("effects")
    assert(counted == effects, ("the counter is %d after %d effects"):format(counted, effects))
  end
  if not self.broker then
    local overtaken = self.db:column([[SELECT number FROM (SELECT number,
      lag(number) OVER (PARTITION BY number % $1 ORDER BY position) AS previous FROM effects) pairs
      WHERE previous > number LIMIT 8]], GROUPS)
    assert(not overtaken[1], "overtaken in their groups: " .. table.concat(overtaken, ", "))
  end
  scale.report("| %s | %d hosts destroyed, %d cuts, %d failovers | %s | |", name, self.faults.destroy or 0,
    (self.faults.cut or 0) * #CUTS, self.faults.failover or 0, scale.figure(self.sent))
end

--- Each effect, send and dead letter happens once. `options` are those of Cluster.start.
function Cluster.prove(source, options)
  local cluster = Cluster.start(options)
  if options.standby then
    cluster:endure({ destroy = scale.pick(1, 200), cut = scale.pick(1, 50), failover = scale.pick(1, 10) })
  else
    cluster:endure({ destroy = scale.pick(4, 200), cut = scale.pick(2, 50) })
  end
  cluster:verify("three hosts on " .. source .. (options.standby and ", with a synchronous standby" or ""))
end

return Cluster
