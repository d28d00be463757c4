local Host = require("spec.support.host")
local disk = require("spec.torture.disk")
local scale = require("spec.torture.scale")
local system = require("spec.support.system")

describe("the store of dedup ids", function()
  local function check_model(ids, window)
    local path = system.temporary_directory() .. "/model.db"
    local result = system.run({ disk.tools .. "/dedup_model", path, scale.seed, ids, window }, { seconds = 600 })
    assert(result.status == 0, result.stderr)
    local left = system.run({ "sqlite3", path, [[SELECT count(*) FROM (
      SELECT key FROM moonbean_dedup_log UNION ALL SELECT key FROM moonbean_dedup_buckets UNION ALL
      SELECT key FROM moonbean_dedup_filters UNION ALL SELECT key FROM moonbean_dedup_sealed)]] })
    assert.equal("0\n", left.stdout)
    local half, whole = result.stdout:match("(%d+)\n(%d+)")
    return tonumber(half), tonumber(whole)
  end

  it("agrees with a model through failed commits and restarts, when generations fill up", function()
    check_model(scale.pick(700000, 8000000), 1e9)
  end)

  it("agrees with it when ids leave the window, and then stops growing", function()
    local half, whole = check_model(scale.pick(800000, 20000000), scale.pick(100000, 2000000))
    scale.report("dedup: %d bytes half way, %d at the end", half, whole)
    assert.is_true(whole < half * 1.3)
  end)

  it("keeps a host from storing a repeat across kill -9", function()
    local host, messages = Host.start({ config = { dedupWindow = "1h" } }), {}
    for n = 1, 3000 do
      messages[n] = { n % 2 == 0 and "a" or "b", "", { ["dedup-id"] = "id" .. math.ceil(n / 2) } }
    end
    host:send_all(messages)
    host:kill()
    host:restart():send_all(messages)
    assert.same({ 1500, 1500 }, { host:depth("a"), host:depth("b") })
  end)

  it("lets a host accept an id again after the window", function()
    local host = Host.start({ config = { dedupWindow = "300ms" } })
    local started = system.now()
    host:eventually(function()
      host:send("a", "", { ["dedup-id"] = "same" })
      return host:depth("a") == 2
    end)
    assert.is_true(system.now() - started >= 0.299)
  end)
end)
