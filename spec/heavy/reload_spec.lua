local Host = require("spec.support.host")
local program = require("spec.support.program")
local system = require("spec.support.system")

describe("a host #resources", function()
  it("has flat memory, threads and descriptors over 1,000 reloads", function()
    local host = Host.start({ listeners = { jobs = program.recorder("jobs") } })
    local function churn(from, to)
      for round = from, to do
        host:write_listener("jobs", round % 10 == 5 and "broken" or program.recorder("jobs", { tag = round }))
        host:write_listener("extra", round % 2 == 1 and program.recorder("/topic/extra") or nil)
        host:write_listener("lib/word", "return " .. round)
        host:send("jobs", tostring(round))
        assert.equal(200, (host:request("POST", "/api/reload", "{}", { ["content-type"] = "application/json" })))
      end
      host:eventually(function() return host:depth("jobs") == 0 end)
      local process = host.process
      return { kib = process:figure("VmRSS"), threads = process:figure("Threads"), descriptors = process:descriptors() }
    end
    local before, after = churn(1, 200), churn(201, 1200)
    assert.equal(1200, host:value("SELECT count(*) FROM seen"))
    assert.is_true(after.kib < before.kib + 3000, ("%d KiB, then %d"):format(before.kib, after.kib))
    assert.is_true(after.threads <= before.threads + 2, ("%d threads, then %d"):format(before.threads, after.threads))
    assert.is_true(after.descriptors <= before.descriptors + 2)
  end)

  it("holds 200 idle listeners in under 100 MB", function()
    local listeners = {}
    for number = 1, 200 do
      listeners["listener" .. number] = program.recorder("queue" .. number)
    end
    local host = Host.start({ listeners = listeners })
    for number = 1, 200 do
      host:send("queue" .. number, "wake")
    end
    host:eventually(function() return host:value("SELECT count(*) FROM seen") == 200 end)
    host:write_listener("lib/word", "return 1")
    assert.equal(200, select(2, host:reload():gsub("listener replaced", "")))
    local before = host.process:cpu_seconds()
    system.sleep(2)
    assert.is_true(host.process:cpu_seconds() - before < 0.05)
    assert.is_true(host.process:figure("VmHWM") < 100000, host.process:figure("VmHWM") .. " KiB")
  end)

  it("reloads and stops as PID 1", function()
    local wrapper = { "unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc" }
    local host = Host.start({ wrapper = wrapper })
    local parent = host.process.pid
    local pid = tonumber(system.read(("/proc/%d/task/%d/children"):format(parent, parent)))
    assert.matches("NSpid:[^\n]*%s1\n", system.read("/proc/" .. pid .. "/status"))
    require("luv").kill(pid, "sighup")
    host:await_log("reload finished")
    require("luv").kill(pid, "sigterm")
    assert.equal(0, host.process:wait())
  end)
end)
