local Host = require("spec.support.host")
local Scenario = require("spec.torture.scenario")
local system = require("spec.support.system")
local uv = require("luv")

describe("a backup #concurrent", function()
  it("taken under load restores to a host that has everything confirmed before it began", function()
    local scenario = Scenario.start({ ways = Scenario.ways("stomp") })
    local host, client = scenario.host, scenario.clients.stomp
    host:query("CREATE TABLE ballast AS SELECT zeroblob(1000000) FROM generate_series(1, 20)")
    scenario:confirm(300)
    local copy, confirmed = host.dir .. "/copy.db", client.confirmed
    local backup = host:spawn({ "backup", copy })
    scenario:await(function() return not backup:running() end)
    assert(backup.status == 0, backup:stderr())
    scenario:restore(copy)
    -- What came later is sent again, and the copy's dedup ids drop the part that it holds.
    client:doubt_from(confirmed + 1)
    scenario:verify()
  end)

  it("of a sample, for `check`, names a table that it cannot read", function()
    local host = Host.start()
    host:query("CREATE TABLE ledger AS SELECT 1")
    host:stop()
    local page = host:value("SELECT rootpage FROM sqlite_schema WHERE name = 'ledger'")
    local file = assert(io.open(host.db, "r+b"))
    assert(file:seek("set", (page - 1) * 4096) and file:write(("\0"):rep(4096)) and file:close())
    host:write_listener("any", 'return { activationConfig = { destinationLookup = "in" }, onMessage = print,'
      .. ' migrations = { a = "CREATE TABLE a (x)" } }')
    local result = host:command({ "check", "--conf", "moonbean.lua", "--db", host.db })
    assert.not_equal(0, result.status)
    assert.matches("cannot read the table ledger", result.stdout .. result.stderr, 1, true)
  end)

  it("never overwrites, and leaves nothing behind when it fails", function()
    local host = Host.start()
    local directory = system.temporary_directory()
    system.write(directory .. "/taken.db", "precious")
    system.write(directory .. "/stale.db-wal", "left over")
    for target, reason in pairs({
      [directory .. "/taken.db"] = "already exists",
      [directory .. "/stale.db"] = "stale.db-wal already exists",
      [directory .. "/absent/copy.db"] = "No such file or directory",
      [host.db] = "already exists",
    }) do
      local result = host:command({ "backup", target })
      assert.not_equal(0, result.status)
      assert.matches(reason, result.stderr, 1, true)
    end
    local size = host:json({ "backup", directory .. "/copy.db" }).bytes
    assert.equal(uv.fs_stat(directory .. "/copy.db").size, size)
    assert.equal("copy.db\nstale.db-wal\ntaken.db\n", system.run({ "ls", directory }).stdout)
    assert.equal("precious", system.read(directory .. "/taken.db"))
  end)
end)
