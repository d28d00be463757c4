local Host = require("spec.support.host")
local Scenario = require("spec.torture.scenario")
local disk = require("spec.torture.disk")
local scale = require("spec.torture.scale")

describe("on a disk that keeps only what was synced", function()
  it("a power cut loses no confirmed message, whether it drops writes or tears them", function()
    local scenario = Scenario.start({ disk = true })
    scenario:endure({ cut = scale.pick(6, 500) })
    -- A few cuts may all fall between commits, and prove nothing.
    for _ = 1, 30 do
      if scenario.unsynced == 0 then scenario:endure({ cut = 2 }) end
    end
    scenario:verify("power cuts that drop or tear unsynced writes, half of them during an fsync")
    assert.is_true(scenario.unsynced > 0)
  end)

  it("nor does one while large commits are being checkpointed", function()
    local scenario = Scenario.start({ disk = true, ways = Scenario.ways("stomp", "nng_batch"), padding = 30000 })
    scenario:endure({ checkpoint_cut = scale.pick(3, 100) })
    scenario:verify("power cuts while large commits are checkpointed")
  end)

  it("the same check fails with synchronous=OFF", function()
    local scenario = Scenario.start({ disk = true, ways = Scenario.ways("stomp") })
    disk.set(scenario.host, "nosync", true)
    scenario:crash()
    scenario:confirm(50)
    scenario:crash(0)
    assert.error_matches(function() scenario:verify() end, "^lost: ")
  end)

  it("the host carries on by itself after failed reads, writes and syncs, and loses nothing", function()
    local scenario, count = Scenario.start({ disk = true }), scale.pick(2, 150)
    scenario:endure({ read = count, write = count, sync = count, cut = scale.pick(2, 75) })
    scenario:verify("reads, half-done writes and fsyncs fail, with power cuts")
  end)
end)

describe("a read that fails while a backlog drains", function()
  it("costs no message its effect, and none an attempt", function()
    local host = Host.start({ wrapper = disk.wrapper(), listeners = { a = [[return {
      activationConfig = { destinationLookup = "q", deliveryActive = false },
      migrations = { ["001"] = "CREATE TABLE seen (n, count)" },
      onMessage = function(message, ctx)
        ctx.db:exec("INSERT INTO seen VALUES (?, ?)", message.properties.n, message.deliveryCount)
      end,
    }]] } })
    local rounds, each = scale.pick(4, 100), 500
    math.randomseed(scale.seed)
    for round = 1, rounds do
      local messages = {}
      for n = 1, each do
        messages[n] = { "q", ("x"):rep(10000), { n = round * each + n } }
      end
      host:json({ "pause", "a" })
      host:send_all(messages)
      host:restart() -- empties the cache
      disk.plan(host, "read", math.random(100, 1000))
      -- The read may strike the commit that records this, which is then stored later.
      host:command({ "resume", "a" })
      host:eventually(function() return host:depth("q") == 0 end)
      assert.matches("faulty disk: read", host.process:stderr())
    end
    assert.same({ { rows = rounds * each, different = rounds * each, attempts = 1 } },
      host:query("SELECT count(*) rows, count(DISTINCT n) different, max(count) attempts FROM seen"))
  end)
end)

describe("a pipelining producer whose commit fails", function()
  it("has nothing stored after the refused message, so that resending keeps its order", function()
    local host = Host.start({ wrapper = disk.wrapper() })
    for round = 1, scale.pick(4, 50) do
      local queue, messages = "q" .. round, {}
      for n = 1, 20000 do
        messages[n] = { queue, "", { n = n } }
      end
      disk.plan(host, "commit", 1)
      assert.has_error(function() host:send_all(messages) end)
      host:eventually(function() host:send("barrier") end)
      local later = ("n > %d"):format(host:depth(queue))
      assert.same({}, host:json({ "browse", queue, "--selector", later, "--limit", "1" }).messages)
    end
  end)
end)

describe("a commit that was killed before its sync", function()
  it("is synced before a duplicate is confirmed on the strength of it", function()
    local host = Host.start({ wrapper = disk.wrapper() })
    host:send("q", "first", { ["dedup-id"] = "first" })
    disk.plan(host, "cut", 1)
    assert.has_error(function() host:send("q", "second", { ["dedup-id"] = "second" }) end)
    host.process:wait()
    assert.equal(2, host:restart():depth("q"))
    host:send("q", "second", { ["dedup-id"] = "second" })
    host:kill()
    disk.cut_power(host, 0)
    assert.equal(2, host:restart():depth("q"))
  end)
end)
