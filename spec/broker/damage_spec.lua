-- Damage in the file of a stopped host.
local Host = require("spec.support.host")
local program = require("spec.support.program")
local recorder = require("spec.support.recorder")
local scale = require("spec.torture.scale")
local stomp = require("spec.support.stomp")
local system = require("spec.support.system")

local PAGE, COUNT, DAMAGED = 4096, 1000, "DLQ.moonbean_damaged"

local function body(number)
  return ("seq=%06d amount=1000 %s"):format(number, ("x"):rep(100))
end

local function overwrite(host, offset, bytes)
  local file = assert(io.open(host.db, "r+b"))
  assert(file:seek("set", offset) and file:write(bytes))
  file:close()
end

-- Pages that have been split keep stale copies, so every copy is changed.
local function damage_near(host, text, distance, bytes)
  for position in system.read(host.db):gmatch("()" .. text) do
    overwrite(host, position - 1 + distance, bytes)
  end
end

local function flip_amount(host, number)
  damage_near(host, ("seq=%06d"):format(number), #"seq=000000 amount=", "9")
end

local function pages(host, name, kind)
  local query = "SELECT pageno FROM dbstat WHERE name = '%s' AND pagetype = '%s' ORDER BY path"
  return host:column(query:format(name, kind))
end

local function zero_page(host, number)
  overwrite(host, (number - 1) * PAGE, ("\0"):rep(PAGE))
end

-- With `apart`, neighbours differ in their delay, which gives each a segment and a run of its own.
local function stopped_with_backlog(apart)
  local host, messages = Host.start(), {}
  for number = 1, COUNT do
    local delay = apart and 1 + number % 2 * 20 or nil
    messages[number] = { "a", body(number), { ["dedup-id"] = number, delay = delay } }
  end
  host:send_all(messages)
  recorder.await_status(host, "a", { depth = COUNT, delayed = 0 })
  host:stop()
  return host
end

local function drain(host)
  host:write_listener("a", program.recorder("a", { activation = "maxSession = 1" }))
  host:launch()
  host:eventually(function() return host:depth("a") == 0 and host:listener("a") end)
  -- Finding damage may have restarted it.
  host:eventually(function() host:send("other", "goes on") end)
  host:eventually(function() return host:request("GET", "/readyz") == 200 end)
  return host:column("SELECT body FROM seen ORDER BY rowid")
end

-- Nothing is handled twice or altered, and whatever was not handled is counted.
local function assert_accounted(host, handled)
  local seen = {}
  for _, text in ipairs(handled) do
    local number = tonumber(text:match("^seq=(%d+)"))
    assert.equal(body(number), text)
    assert.is_nil(seen[number])
    seen[number] = true
  end
  recorder.await_status(host, "a", { depth = 0, damaged = COUNT - #handled })
end

describe("a damaged message", function()
  it("is set aside alone, shown as it was found, and can be dropped but not retried", function()
    local host = stopped_with_backlog()
    flip_amount(host, 500)
    local expected = {}
    for number = 1, COUNT do
      expected[#expected + 1] = number ~= 500 and body(number) or nil
    end
    assert.same(expected, drain(host))
    recorder.await_status(host:restart(), "a", { damaged = 1 })
    program.contains(program.output(host:command({ "dlq", "list" })), "damaged on disk while it waited in /queue/a")
    assert.equal(0, recorder.api(host, "dlq/retry", { all = true }).count)
    local client = stomp.connect(host)
    client:subscribe(DAMAGED, { ack = "client" })
    program.contains(client:message().body, "seq=000500 amount=9000")
    host:restart()
    assert.equal(1, recorder.api(host, "dlq/drop", { all = true }).count)
    assert.equal(0, host:value("SELECT count(*) FROM moonbean_segments WHERE instr(messages, CAST('seq=' AS BLOB))"))
  end)

  it("costs no other when its header is the damaged part", function()
    local host = stopped_with_backlog()
    damage_near(host, "seq=000500", -80, ("\255"):rep(80))
    local handled = drain(host)
    assert.equal(COUNT - 1, #handled)
    assert_accounted(host, handled)
  end)

  for way, look in pairs({
    ["a selective consumer"] = function(host) stomp.connect(host):subscribe("a", { selector = "x = 1" }) end,
    browse = function(host) program.lacks(program.output(host:command({ "browse", "a", "--limit", "9" })), "9000") end,
    purge = function(host)
      program.output(host:command({ "purge", "a" }))
      recorder.await_status(host, "a", { depth = 0 })
    end,
  }) do
    it("is found by " .. way, function()
      local host = stopped_with_backlog()
      flip_amount(host, 2)
      look(host:restart())
      recorder.await_status(host, "a", { damaged = 1 })
      assert.equal(1, host:depth(DAMAGED))
    end)
  end
end)

describe("damage to the host's tables", function()
  before_each(function() math.randomseed(scale.seed) end)

  for _, case in ipairs({
    { "moonbean_segments", "leaf" },
    { "moonbean_segments", "overflow" },
    { "moonbean_segments", "leaf", apart = true, last = true },
    { "moonbean_segments", "internal", apart = true },
    { "moonbean_runs", "leaf", apart = true },
    { "moonbean_runs_segment", "leaf", apart = true },
    { "moonbean_dedup_log", "leaf" },
    { "moonbean_outbox", "leaf" },
  }) do
    local name, kind = unpack(case)
    it(("is mended when %s %s page of %s is zeroed"):format(case.last and "the last" or "one", kind, name), function()
      local host = stopped_with_backlog(case.apart)
      local all = pages(host, name, kind)
      zero_page(host, all[case.last and #all or math.random(#all)])
      local handled = drain(host)
      assert_accounted(host, handled)
      assert.equal(COUNT - #handled, host:depth(DAMAGED))
      assert.is_true(kind == "internal" or #handled > COUNT * 0.7, #handled)
      host:query("INSERT INTO moonbean_outbox (destination, body) VALUES ('b', 'sent')")
      host:eventually(function() return host:depth("b") == 1 end)
    end)
  end

  it("loses only the damaged pages' messages when there are several", function()
    local host = stopped_with_backlog(true)
    local all = pages(host, "moonbean_segments", "leaf")
    local doomed = { all[2], all[20], all[21], all[40] }
    local lost = host:value(("SELECT sum(ncell) FROM dbstat WHERE pageno IN (%s)"):format(table.concat(doomed, ",")))
    for _, page in ipairs(doomed) do
      zero_page(host, page)
    end
    local handled = drain(host)
    assert.equal(COUNT - lost, #handled)
    assert_accounted(host, handled)
  end)

  it("sets aside the messages of a run with a flipped bit, which can be retried", function()
    local host = stopped_with_backlog()
    host:query("UPDATE moonbean_runs SET present = present & ~4 WHERE key = (SELECT min(key) FROM moonbean_runs)")
    local handled = drain(host)
    assert_accounted(host, handled)
    program.contains(program.output(host:command({ "dlq", "list" })), "may have been handled already")
    assert.equal(COUNT - #handled, recorder.api(host, "dlq/retry", { all = true }).count)
    host:eventually(function() return host:value("SELECT count(DISTINCT body) FROM seen") == COUNT end)
  end)

  it("keeps every message when the list of queues is lost", function()
    local host = stopped_with_backlog()
    zero_page(host, pages(host, "moonbean_queues", "leaf")[1])
    assert.equal(COUNT, recorder.api(host:restart(), "dlq/retry", { all = true }).count)
    assert.equal(COUNT, host:depth("a"))
  end)
end)

describe("damage to a listener's table", function()
  it("fails that listener's messages, and no others", function()
    local host = Host.start({
      listeners = {
        a = [[return {
          activationConfig = { destinationLookup = "a", maxDeliveries = 2, redeliveryDelay = 10 },
          migrations = { a = "CREATE TABLE t (x)" },
          onMessage = function(message, ctx) pcall(ctx.db.exec, ctx.db, "INSERT INTO t VALUES (?)", message.body) end,
        }]],
        b = program.recorder("b"),
      },
    })
    host:stop()
    zero_page(host, pages(host, "t", "leaf")[1])
    local messages = {}
    for number = 1, 60 do
      messages[number] = { number % 20 == 0 and "a" or "b", tostring(number) }
    end
    host:restart():send_all(messages)
    recorder.await_status(host, "a", { depth = 0, deadLettered = 3 })
    recorder.await_status(host, "b", { depth = 0, failed = 0 })
    assert.equal(57, host:value("SELECT count(*) FROM seen"))
    program.contains(program.output(host:command({ "dlq", "list" })), "damaged")
    program.lacks(host.process:stderr(), "the database is failing")
  end)
end)
