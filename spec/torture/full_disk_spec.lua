local Host = require("spec.support.host")
local Scenario = require("spec.torture.scenario")
local disk = require("spec.torture.disk")
local scale = require("spec.torture.scale")
local system = require("spec.support.system")

describe("a full disk", function()
  -- Every client must be told that the disk is the cause.
  local function produce_until_refused(scenario)
    for _, client in ipairs(scenario.clients) do
      client.refusal = nil
      assert.matches("disk", scenario:await(function() return client.refusal end))
    end
  end

  local function refusable_ways()
    return Scenario.ways("stomp", "stomp_transaction", "nng", "nng_batch", "http", "http_lines", "webhook")
  end

  it("that empties within milliseconds gets no message confirmed and thrown away", function()
    local scenario = Scenario.start({ disk = true })
    scenario:endure({ blink = scale.pick(4, 200) }, 0.15)
    scenario:verify("the disk fills and empties within milliseconds")
  end)

  it("refuses producers clearly, loses nothing, and is got over without a restart", function()
    local scenario = Scenario.start({ disk = true, ways = refusable_ways() })
    for _ = 1, scale.pick(1, 20) do
      scenario:confirm(10)
      disk.set(scenario.host, "full", true)
      produce_until_refused(scenario)
      assert.equal(200, (scenario.host:request("GET", "/healthz")))
      disk.set(scenario.host, "full", false)
    end
    scenario:verify("the disk stays full until every way in is refused, 20 times")
    assert.equal(1, select(2, scenario.host:log():gsub("moonbean is ready", "")))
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
    local scenario = Scenario.start({ disk = true, ways = refusable_ways() })
    scenario:confirm(10)
    disk.set(scenario.host, "low", true)
    produce_until_refused(scenario)
    assert.matches("disk", scenario.host:status().refusing)
    assert.is_true(scenario:drain())
    disk.set(scenario.host, "low", false)
    scenario:verify()
  end)

  -- Mounting needs user namespaces, which many containers lack.
  if not scale.long then return end

  it("is got over on a real file system, with no reserve", function()
    local mount = 'mount -t tmpfs -o size=96m tmpfs data && exec "$@"'
    local scenario = Scenario.start({
      ways = refusable_ways(),
      prepare = function(host, config)
        system.make_directory(host.dir .. "/data")
        host.options.wrapper = { "unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh" }
        host.db, config.diskReserve = host.dir .. "/data/moonbean.db", 0
      end,
    })
    local host = scenario.host
    local filler = ("/proc/%d/root%s/data/filler"):format(host.process.pid, host.dir)
    for _ = 1, 10 do
      scenario:confirm(20)
      assert.matches("No space", system.run({ "dd", "if=/dev/zero", "of=" .. filler, "bs=4096" }).stderr)
      produce_until_refused(scenario)
      assert(os.remove(filler))
    end
    scenario:settle()
    -- Nothing outside the namespace can open the file, so the check runs on a backup.
    host:json({ "backup", host.dir .. "/copy.db" })
    scenario:restore(host.dir .. "/copy.db")
    scenario:verify("a real tmpfs fills, 10 times, with no reserve")
  end)
end)
