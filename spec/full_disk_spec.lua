local Host = require("spec.support.host")
local Pipeline = require("spec.torture.pipeline")
local disk = require("spec.torture.disk")
local scale = require("spec.torture.scale")
local system = require("spec.support.system")

describe("a full disk", function()
  before_each(function() math.randomseed(scale.seed) end)

  local function produce_until_refused(producer)
    producer.refusal = nil
    producer:run_until(function() return producer.refusal end)
    assert.matches("disk", producer.refusal)
  end

  it("refuses producers clearly, loses nothing, and is got over without a restart", function()
    local pipeline = Pipeline.new(disk.wrapper())
    local host, producer = pipeline.host:restart(), pipeline.producer
    for _ = 1, scale.pick(2, 20) do
      producer:confirm(200)
      disk.set(host, "full", true)
      produce_until_refused(producer)
      producer:run_for(0.1)
      assert.equal(200, (host:request("GET", "/healthz")))
      disk.set(host, "full", false)
    end
    producer:confirm(200)
    pipeline:verify()
    assert.equal(1, select(2, host:log():gsub("moonbean is ready", "")))
  end)

  it("costs a handler no attempt", function()
    local host = Host.start({
      wrapper = disk.wrapper(),
      listeners = {
        keep = [[return {
          activationConfig = { destinationLookup = "in", maxDeliveries = 1 },
          migrations = { keep = "CREATE TABLE kept (filler, attempt)" },
          onMessage = function(message, ctx)
            while not os.rename("go", "go") do ctx:sleep(5) end
            ctx.db:exec("INSERT INTO kept VALUES (zeroblob(?), ?)", tonumber(message.body), message.deliveryCount)
          end,
        }]],
      },
    })
    -- The first fails at the commit. The second overflows the page cache, and fails in the handler.
    host:send_all({ { "in", "100000" }, { "in", "30000000" } })
    disk.set(host, "full", true)
    host:write("go", "")
    host:await_log("disk is full")
    system.sleep(0.3)
    disk.set(host, "full", false)
    host:eventually(function() assert.same({ 1, 1 }, host:column("SELECT attempt FROM kept")) end)
    assert.equal(0, host:depth("DLQ.in"))
  end)

  it("is headed off by the reserve: producers are refused while handlers drain", function()
    local pipeline = Pipeline.new(disk.wrapper())
    local host, producer = pipeline.host:restart(), pipeline.producer
    producer:confirm(200)
    disk.set(host, "low", true)
    produce_until_refused(producer)
    assert.matches("disk", host:status().refusing)
    pipeline:drain()
    disk.set(host, "low", false)
    producer:confirm(200)
    pipeline:verify()
  end)

  -- Mounting needs user namespaces, which many containers lack.
  if not scale.long then return end

  it("is got over on a real file system, with no reserve", function()
    local mount = 'mount -t tmpfs -o size=48m tmpfs data && exec "$@"'
    local pipeline = Pipeline.new({ "unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh" })
    local host, producer = pipeline.host, pipeline.producer
    system.make_directory(host.dir .. "/data")
    host.db = host.dir .. "/data/moonbean.db"
    host:configure({ diskReserve = 0 })
    host:restart()
    local filler = ("/proc/%d/root%s/data/filler"):format(host.process.pid, host.dir)
    for _ = 1, 10 do
      producer:confirm(500)
      assert.matches("No space", system.run({ "dd", "if=/dev/zero", "of=" .. filler, "bs=4096" }).stderr)
      produce_until_refused(producer)
      producer:run_for(0.5)
      assert(os.remove(filler))
    end
    producer:finish()
    -- Nothing outside the namespace can open the file, so the check runs on a backup.
    local copy = host.dir .. "/copy.db"
    host:json({ "backup", copy })
    host:stop()
    host.db, host.options.wrapper = copy, nil
    host:restart()
    scale.report("10 times full, %d messages", pipeline:verify())
  end)
end)
