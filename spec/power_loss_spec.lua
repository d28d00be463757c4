local Pipeline = require("spec.torture.pipeline")
local disk = require("spec.torture.disk")
local scale = require("spec.torture.scale")

describe("on a disk that keeps only what was synced", function()
  local pipeline, host, producer
  before_each(function()
    math.randomseed(scale.seed)
    pipeline = Pipeline.new(disk.wrapper())
    host, producer = pipeline.host, pipeline.producer
  end)

  local function die_in_sync(nth)
    disk.plan(host, "cut", nth)
    producer:run_until(function() return not host.process:running() end)
    assert(host.process:stderr():find("faulty disk: cut"), host.process:stderr():sub(-3000))
    producer:read()
  end

  it("a power cut loses no confirmed message, whether it drops writes or tears them", function()
    local cuts, unsynced = scale.pick(12, 500), 0
    for cut = 1, cuts do
      host:restart()
      if cut % 2 == 0 then
        die_in_sync(math.random(40))
      else
        producer:run_for(math.random() * 0.1)
        host:kill()
      end
      unsynced = unsynced + disk.cut_power(host, ({ 0, 0.5, 0.98 })[cut % 3 + 1])
    end
    host:restart()
    assert.is_true(unsynced > 0)
    scale.report("%d power cuts, %d unsynced writes, %d messages", cuts, unsynced, pipeline:verify())
  end)

  it("a duplicate is not confirmed on the strength of a commit that was killed before its sync", function()
    for _ = 1, scale.pick(3, 50) do
      host:restart()
      die_in_sync(math.random(10))
      host:restart()
      producer:finish()
      host:kill()
      disk.cut_power(host, 0)
    end
    host:restart()
    assert.is_true(pipeline:verify() > 0)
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

  for _, kind in ipairs({ "write", "sync" }) do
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
