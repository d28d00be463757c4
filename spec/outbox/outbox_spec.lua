local Host = require("spec.support.host")
local json = require("dkjson")
local system = require("spec.support.system")
local uv = require("luv")

local INSERT = "INSERT INTO moonbean_outbox (destination, body, headers) "

local function python(host, script)
  local prelude = "import json, sqlite3, sys, time\ndb = sqlite3.connect(sys.argv[1], timeout=30)\n"
  local result = system.run({ "python3", "-c", prelude .. script, host.db })
  assert(result.status == 0, result.stderr)
  return result.stdout
end

local function await_messages(host, queue, count)
  host:eventually(function() assert.equal(count, host:depth(queue)) end)
  local _, body = host:request("GET", "/api/browse?destination=" .. queue)
  return json.decode(body).messages
end

local function waiting(host)
  return host:value("SELECT count(*) FROM moonbean_outbox")
end

local function recorder(queue, active)
  return ([[return {
    activationConfig = { destinationLookup = %q, maxSession = 1, deliveryActive = %s },
    migrations = { seen = "CREATE TABLE seen (destination, n INTEGER)" },
    onMessage = function(message, ctx)
      ctx.db:exec("INSERT INTO seen VALUES (?, ?)", message.destination, message.body)
    end,
  }]]):format(queue, tostring(active))
end

local function await_in_order(host, destination, count)
  local seen = ("FROM seen WHERE destination = '%s'"):format(destination)
  host:eventually(function() assert.equal(count, host:value("SELECT count(*) " .. seen)) end)
  assert.same({}, host:query(("SELECT * FROM (SELECT n, row_number() OVER () AS place %s) WHERE n <> place LIMIT 5")
    :format(seen)))
end

describe("the SQL outbox #concurrent", function()
  it("sends what Python commits, with its headers and bytes, and nothing that it rolls back", function()
    local host = Host.start()
    python(host, ([[
insert = %q
db.execute(insert, ("orders", "undone", None))
db.rollback()
headers = {"priority": 7, "JMSXGroupID": "g", "type": "order", "region": "Zürich\0", "big": 2**63 + 1,
           "rush": True, "absent": None, "destination": "elsewhere", "dedup-id": "1"}
db.execute(insert, ("orders", b"\xff\0\r\n", json.dumps(headers)))
db.execute(insert, ("/queue/orders", "a repeat", '{"dedup-id": "1"}'))
for body, headers in (("é", ""), (None, "null"), (42, "\ufeff{}\r\n")):
    db.execute(insert, ("java:/jms/queue/orders", body, headers))
db.commit()]]):format(INSERT .. "VALUES (?, ?, ?)"))
    local first, text, null, number = unpack(await_messages(host, "orders", 4))
    assert.same({ "/wANCg==", 7, "g", "order" }, { first.bodyBase64, first.priority, first.groupId, first.type })
    assert.same({ priority = "7", type = "order", region = "Zürich\0", big = "9223372036854775809", rush = "true" },
      first.properties)
    assert.same({ "é", "", "42" }, { text.body, null.body, number.body })
    assert.equal(0, waiting(host))
  end)

  it("sends rows that were written before the host started, into the table that `schema` prints", function()
    local host = Host.new()
    host:query(host:command({ "schema" }).stdout .. INSERT .. "VALUES ('orders', 'early', NULL)")
    assert.equal("early", await_messages(host:restart(), "orders", 1)[1].body)
  end)

  it("dead-letters each malformed row with its reason, and sends its neighbours", function()
    local host = Host.start()
    local rows, reasons = {}, {}
    for index, case in ipairs({
      { "{oops", "not JSON" },
      { "{} {}", "not JSON" },
      { "[1]", "expected a JSON object" },
      { '{"a": {"b": 1}}', "a: expected a string" },
      { '{"": 1}', "a name is empty" },
      { '{"priority": 10}', "priority: expected 0 to 9" },
      { '{"ttl": 5, "delay": 10}', "would expire" },
    }) do
      rows[index] = ("('orders', 'bad', '%s'), ('orders', 'good', NULL)"):format(case[1])
      reasons[index] = case
    end
    host:query(INSERT .. "VALUES (NULL, 'nowhere', NULL), ('/nonsense/x', 'odd', NULL), " .. table.concat(rows, ", "))
    for index, letter in ipairs(await_messages(host, "DLQ.orders", #reasons)) do
      assert.matches(reasons[index][2], letter.properties.deadLetterReason, 1, true)
      assert.same({ "bad", reasons[index][1], "/queue/orders" },
        { letter.body, letter.properties.outboxHeaders, letter.properties.originalDestination })
    end
    local nowhere, odd = unpack(await_messages(host, "DLQ.moonbean_outbox", 2))
    assert.matches("no destination", nowhere.properties.deadLetterReason)
    assert.same({ "odd", "/nonsense/x" }, { odd.body, odd.properties.outboxDestination })
    assert.same({ #reasons, 0 }, { host:depth("orders"), waiting(host) })
  end)

  it("keeps a row that is too large for a dead letter, and says where", function()
    local host = Host.start({ config = { limits = { body = 100000 } } })
    host:query(INSERT .. [[VALUES ('orders', zeroblob(100001), NULL), ('orders', 'x', hex(zeroblob(300000))),
      ('orders', zeroblob(100000), NULL)]])
    for id, letter in ipairs(await_messages(host, "DLQ.orders", 2)) do
      local reason = letter.properties.deadLetterReason
      assert.matches("larger than the limit.*moonbean_outbox_oversize with id " .. id, reason)
    end
    assert.same({ 100001, 1 }, host:column("SELECT length(body) FROM moonbean_outbox_oversize"))
    await_messages(host, "orders", 1)
  end)

  it("holds rows for full destinations, in order, while other rows pass", function()
    local host = Host.start({
      listeners = { a = recorder("a", false), b = recorder("/topic/b", false), c = recorder("c", true) },
      config = { destinations = { a = { maxDepth = 70 }, ["/topic/b"] = { maxDepth = 300 } } },
    })
    local function write(first, last)
      host:query(INSERT .. ([[SELECT column1, value, NULL FROM generate_series(%d, %d),
        (VALUES ('a'), ('/topic/b'), ('c')) ORDER BY value]]):format(first, last))
      await_in_order(host, "/queue/c", last)
    end
    write(1, 1000)
    write(1001, 2000)
    assert.same({ 70, 4000 - 370 }, { host:depth("a"), waiting(host) })
    host:restart():json({ "resume", "a" })
    write(2001, 3000)
    await_in_order(host, "/queue/a", 3000)
    assert.equal(3000 - 300, waiting(host))
    host:json({ "resume", "b" })
    write(3001, 4000)
    await_in_order(host, "/queue/a", 4000)
    await_in_order(host, "/topic/b", 4000)
  end)

  it("goes on when waiting rows are deleted by hand", function()
    local host = Host.start({ config = { destinations = { a = { maxDepth = 1 } } } })
    host:query(INSERT .. "SELECT 'a', value, NULL FROM generate_series(1, 10)")
    await_messages(host, "a", 1)
    host:query("DELETE FROM moonbean_outbox;" .. INSERT .. "VALUES ('a', 'next', NULL), ('b', 'other', NULL)")
    await_messages(host, "b", 1)
    host:json({ "purge", "a" })
    assert.equal("next", await_messages(host, "a", 1)[1].body)
  end)

  it("sends a bulk insert in order", function()
    local host = Host.start({ listeners = { bulk = recorder("bulk", true) } })
    host:query(INSERT .. "SELECT 'bulk', value, json_object('n', value) FROM generate_series(1, 30000)")
    await_in_order(host, "/queue/bulk", 30000)
  end)
end)

describe("an idle outbox #resources", function()
  local function wake_ups(host)
    local tasks = ("/proc/%d/task/"):format(host.process.pid)
    for task in uv.fs_scandir_next, assert(uv.fs_scandir(tasks)) do
      local status = system.read(tasks .. task .. "/status")
      if status:find("Name:%s*outbox") then return tonumber(status:match("\nvoluntary_ctxt_switches:%s*(%d+)")) end
    end
  end

  it("stops polling, even with rows waiting, and is woken by the next row", function()
    local host = Host.start({ config = { destinations = { a = { maxDepth = 1 } } } })
    local function await_rest(most)
      host:eventually(function()
        local before = wake_ups(host)
        system.sleep(0.2)
        return wake_ups(host) - before <= most
      end)
    end
    await_rest(1)
    host:query(INSERT .. "VALUES ('a', '', NULL), ('a', '', NULL)")
    await_messages(host, "a", 1)
    await_rest(12)
    assert.equal(1, waiting(host))
  end)
end)
