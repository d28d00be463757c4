local Host = require("spec.support.host")
local Pipeline = require("spec.torture.pipeline")
local disk = require("spec.torture.disk")
local scale = require("spec.torture.scale")
local system = require("spec.support.system")
local uv = require("luv")

describe("on a disk that keeps only what was synced", function()
  local pipeline, host, producer
  before_each(function()
    math.randomseed(scale.seed)
    pipeline = Pipeline.new(disk.wrapper())
    host, producer = pipeline.host, pipeline.producer
  end)

  it("a power cut loses no confirmed message, whether it drops writes or tears them", function()
    local cuts, unsynced = scale.pick(12, 500), 0
    for cut = 1, cuts do
      host:restart()
      if cut % 2 == 0 then
        disk.plan(host, "cut", math.random(40))
        producer:run_until(function() return not host.process:running() end)
        assert.matches("faulty disk: cut", host.process:stderr())
      else
        producer:run_for(math.random() * 0.1)
        host:kill()
      end
      producer:read()
      unsynced = unsynced + disk.cut_power(host, ({ 0, 0.5, 0.98 })[cut % 3 + 1])
    end
    host:restart()
    assert.is_true(unsynced > 0)
    scale.report("%d power cuts, %d unsynced writes, %d messages", cuts, unsynced, pipeline:verify())
  end)

  it("nor does one while large commits are being checkpointed on another thread", function()
    local function checkpointing()
      local tasks = "/proc/" .. host.process.pid .. "/task"
      for task in uv.fs_scandir_next, assert(uv.fs_scandir(tasks)) do
        local _, name = pcall(system.read, ("%s/%s/comm"):format(tasks, task))
        if name == "checkpoint\n" then return true end
      end
      return false
    end
    pipeline.padding = 30000
    local cuts = scale.pick(4, 100)
    for cut = 1, cuts do
      host:restart()
      producer:run_until(checkpointing)
      disk.plan(host, "cut", math.random(12))
      producer:run_until(function() return not host.process:running() end)
      producer:read()
      disk.cut_power(host, ({ 0, 0.5, 0.98 })[cut % 3 + 1])
    end
    host:restart()
    scale.report("%d power cuts under large commits, %d messages", cuts, pipeline:verify())
  end)

  it("the same check fails with synchronous=OFF", function()
    host:restart():stop()
    disk.set(host, "nosync", true)
    host:restart()
    producer:confirm(50)
    host:kill()
    disk.cut_power(host, 0)
    host:restart()
    assert.error_matches(function() pipeline:verify() end, "lost: ")
  end)

  for _, kind in ipairs({ "read", "write", "sync" }) do
    it(("the host carries on by itself after a failed %s, and loses nothing"):format(kind), function()
      local failures = scale.pick(4, 200)
      host:restart()
      for failure = 1, failures do
        local seen = #host.process:stderr()
        disk.plan(host, kind, math.random(30))
        producer:run_until(function() return host.process:stderr():find("faulty disk", seen + 1) end)
        producer:confirm(250)
        if failure % 2 == 0 then
          host:kill()
          disk.cut_power(host, 0.5)
          host:restart()
        end
      end
      scale.report("%d failed %ss, %d messages", failures, kind, pipeline:verify())
    end)
  end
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
      host:json({ "resume", "a" })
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
      disk.plan(host, "write", 1)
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
