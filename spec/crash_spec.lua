local Pipeline = require("spec.torture.pipeline")
local scale = require("spec.torture.scale")

describe("a pipeline of topics, groups, retries, the outbox and reloads #concurrent", function()
  local pipeline, host, producer
  before_each(function()
    math.randomseed(scale.seed)
    pipeline = Pipeline.new()
    host, producer = pipeline.host:restart(), pipeline.producer
  end)

  it("applies each message once and in group order through kill -9 at random moments", function()
    local stop_writer = Pipeline.start_writer(host, "in", 0.01)
    local kills = scale.pick(20, 1000)
    for _ = 1, kills do
      -- One kill in five may land in start-up and recovery.
      if math.random(5) == 1 then
        producer:run_for(math.random() * 0.04)
      else
        producer:confirm(1)
        producer:run_for(math.random() * 0.08)
        if math.random(3) == 1 and host.process:stderr():find("moonbean is ready") then pipeline:reload() end
        producer:run_for(math.random() * 0.04)
      end
      assert(host.process:running(), host.process:stderr():sub(-3000))
      host:kill()
      host:launch()
    end
    host:await_start()
    stop_writer()
    scale.report("%d kills, %d reloads, %d messages", kills, pipeline.reloads, pipeline:verify())
    assert.equal(pipeline.migrations, host:value("SELECT count(*) FROM migrated"))
  end)

  it("does the same through orderly restarts", function()
    for _ = 1, scale.pick(3, 50) do
      producer:confirm(math.random(300))
      host:restart()
    end
    assert.is_true(pipeline:verify() > 0)
  end)
end)
