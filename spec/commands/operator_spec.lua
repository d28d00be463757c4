-- What an operator is shown of trouble, and that an action hits only what was chosen.
local Host = require("spec.support.host")
local damage = require("spec.support.damaged_host")
local disk = require("spec.torture.disk")
local listeners = require("spec.support.listeners")
local program = require("spec.support.program")
local system = require("spec.support.system")
local uv = require("luv")

local contains, lacks, output = program.contains, program.lacks, program.output

local function metrics(host)
  return (select(2, host:request("GET", "/metrics")))
end

describe("the dead letters of one published message", function()
  local host, letters

  before_each(function()
    local source = listeners.script({ destinationLookup = "/topic/t", maxDeliveries = 1 }, "assert(io.open('mended'))")
    host, letters = Host.start({ listeners = { a = source, b = source, c = source } }), {}
    host:send("/topic/t", "shared")
    for _, letter in ipairs(listeners.await(host, "DLQ.t", 3)) do
      letters[letter.properties.deadLetterListener] = letter
    end
  end)

  it("each have an id that lasts, for showing, retrying, dropping and purging one", function()
    host:restart():write("mended", "")
    contains(output(host:command({ "dlq", "list" })), assert(letters.a.letterId))
    contains(output(host:command({ "browse", "DLQ.t" })), letters.b.letterId)
    local shown = output(host:command({ "dlq", "show", letters.a.letterId }))
    contains(shown, letters.a.letterId)
    lacks(shown, letters.b.letterId)
    assert.same({ count = 1, dryRun = false, missing = {} }, host:json({ "dlq", "drop", letters.a.letterId }))
    program.refused(host:command({ "dlq", "drop", letters.a.letterId }), 1, "not found: DL:")
    assert.equal(1, host:json({ "dlq", "retry", letters.b.letterId }).count)
    host:eventually(function() return host:listener("b").acknowledged == 1 end)
    assert.equal(letters.c.letterId, listeners.await(host, "DLQ.t", 1)[1].letterId)
    assert.equal(1, host:json({ "purge", "DLQ.t", letters.c.letterId }).count)
  end)

  it("all answer to the message's id", function()
    assert.equal(3, host:json({ "dlq", "drop", letters.a.id }).count)
  end)

  it("are not reported as retried when they have nowhere to go", function()
    host:write_listener("a", nil)
    host:reload()
    host:json({ "unsubscribe", "a" })
    program.refused(host:command({ "dlq", "retry", letters.a.id, "--dry-run" }), 1, "1 dead letter cannot be retried")
    assert.same({ count = 2, skipped = 1, dryRun = false, missing = {} }, host:json({ "dlq", "retry", "--all" }))
  end)
end)

describe("a damaged message", function()
  it("shows in the status until it is dropped, and in the counts for good", function()
    local host = damage.host_with_damaged_message("ledger")
    contains(output(host:command({ "status" })), "! 1 message found damaged on disk; moonbean dlq list --queue")
    contains(output(host:command({ "dlq", "list", "--queue", "/queue/DLQ.moonbean_damaged" })), "/queue/ledger")
    assert.equal(1, host:json({ "dlq", "retry", "--all" }).skipped)
    assert.equal(1, host:json({ "dlq", "drop", "--all", "--queue", "DLQ.moonbean_damaged" }).count)
    local status = output(host:restart():command({ "status" }))
    contains(status, "DAMAGED")
    lacks(status, "found damaged")
    contains(metrics(host), 'moonbean_destination_damaged_total{destination="/queue/ledger"} 1\n')
  end)
end)

describe("a host that refuses producers", function()
  local function readyz(host)
    return (host:request("GET", "/readyz"))
  end

  it("is unready for as long as commits fail, and ready again with no producer's help", function()
    local host = Host.start({ wrapper = disk.wrapper() })
    disk.set(host, "full", true)
    host:eventually(function() return host:request("POST", "/queue/q", "x") ~= 202 and readyz(host) == 503 end)
    -- Longer than the host waits before it tries the disk again.
    local deadline_ns = uv.hrtime() + 2.6e9
    repeat
      assert.equal(503, readyz(host))
      system.sleep(0.02)
    until uv.hrtime() > deadline_ns
    program.refused(host:command({ "health" }), 1, "producers are being refused: the database's disk is full")
    contains(output(host:command({ "status" })), "not ready")
    contains(metrics(host), "moonbean_refusing 1\n")
    assert.equal(200, (host:request("GET", "/healthz")))
    disk.set(host, "full", false)
    host:eventually(function() return readyz(host) == 200 end)
    output(host:command({ "health", "--ready" }))
    assert.is_nil(host:status().refusing)
  end)

  it("is unready while the disk is below its reserve", function()
    local host = Host.new({ config = { diskReserve = "1000TiB" } }):launch():await_start()
    host:eventually(function() contains(select(2, host:request("GET", "/readyz")), "nearly full") end)
  end)

  it("keeps a pause whose commit failed, and stores it once it can", function()
    local host = Host.start({ wrapper = disk.wrapper(), listeners = { a = program.recorder("a") } })
    -- Some other commit may take the fault.
    host:eventually(function()
      output(host:command({ "resume", "a" }))
      disk.plan(host, "write", 1)
      program.refused(host:command({ "pause", "a" }), 1, "done, but")
    end)
    host:write_listener("a", program.recorder("a", { tag = "'two'" }))
    host:reload()
    assert.equal("paused", host:listener("a").state)
    host:eventually(function() return host:value("SELECT 1 FROM moonbean_values WHERE key = 'paused/a'") == 1 end)
    assert.equal("paused", host:restart():listener("a").state)
  end)
end)
