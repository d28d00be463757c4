local Host = require("spec.support.host")
local program = require("spec.support.program")
local socket = require("socket")
local system = require("spec.support.system")
local uv = require("luv")

local contains, recorder = program.contains, program.recorder

local function failed_start(host, cause)
  local process = host:launch().process
  program.refused({ status = process:wait(), stderr = process:stderr() }, 1, cause)
  assert.equal(1, select(2, process:stderr():gsub(" ERROR ", "")))
end

-- Its handler does not return until the file `go` exists.
local function gated()
  return recorder("jobs", {
    activation = "maxSession = 1",
    fields = "onStop = function() print('onStop ran') end,",
    before = "print('handling') while not io.open('go') do ctx:sleep(5) end",
  })
end

describe("a host that cannot start", function()
  for _, way in ipairs({ "nng", "stomp", "http" }) do
    it("names the " .. way .. " port that is in use, and handles nothing", function()
      local host = Host.start()
      host:send("jobs", "waits")
      host:stop()
      host:write_listener("jobs", recorder("jobs", { before = "print('handling')" }))
      local taken = assert(socket.bind("127.0.0.1", host[way .. "_port"]))
      failed_start(host, host[way .. "_url"])
      taken:close()
      assert.matches("in use", host:log())
      program.lacks(host:log(), "handling")
      host:restart():eventually(function() return host:value("SELECT body FROM seen") == "waits" end)
    end)
  end

  it("names a database that it cannot write", function()
    local host = Host.new()
    host.db = host.dir .. "/absent/moonbean.db"
    failed_start(host, host.db)
    host.db = host.listeners_dir
    failed_start(host, host.db)
  end)

  it("names a database that it may only read", function()
    -- Without these capabilities, root obeys a file's mode too.
    local wrapper = uv.getuid() == 0 and { "setpriv", "--bounding-set=-dac_override" } or nil
    local host = Host.start({ wrapper = wrapper })
    host:stop()
    assert(uv.fs_chmod(host.db, tonumber("444", 8)))
    failed_start(host, host.db)
  end)

  for kind, prepare in pairs({
    ["that is not SQLite"] = function(host) host:write("moonbean.db", ("some other file\n"):rep(100)) end,
    ["of another program"] = function(host) host:query("CREATE TABLE theirs (a); INSERT INTO theirs VALUES (1)") end,
    ["of a newer format"] = function(host)
      host:restart():stop()
      host:query("UPDATE moonbean_format SET version = version + 1")
    end,
  }) do
    it("refuses a database " .. kind .. ", untouched", function()
      local host = Host.new()
      prepare(host)
      local before = system.read(host.db)
      failed_start(host, host.db)
      assert.is_true(before == system.read(host.db))
    end)
  end

  it("refuses a database that another host has, which goes on", function()
    local first, second = Host.start({ listeners = { jobs = recorder("jobs") } }), Host.new()
    second.db = first.db
    failed_start(second, "another")
    assert.equal("one", program.probe(first, "jobs"))
  end)

  it("names a listeners directory that is missing, unless it is the default", function()
    failed_start(Host.new({ args = { "--listeners", "absent" } }), "listeners directory absent: No such file")
    local host = Host.new()
    system.remove(host.listeners_dir)
    contains(host:restart():log(), "there is no listeners directory")
  end)
end)

describe("SIGTERM #concurrent", function()
  it("stops intake, lets the running handler finish, starts no other, and exits 0", function()
    local host = Host.start({ listeners = { jobs = gated() } })
    host:send_all({ { "jobs", "running" }, { "jobs", "waiting" } })
    host:await_log("handling")
    host:signal("TERM")
    host:eventually(function() return host:request("GET", "/readyz") ~= 200 end)
    host:eventually(function() return not pcall(host.send, host, "other", "late") end)
    assert.not_equal(202, (host:request("POST", "/queue/jobs", "late")))
    host:signal("TERM")
    host:signal("HUP")
    system.sleep(0.1)
    assert.is_true(host.process:running())
    host:write("go", "")
    assert.equal(0, host.process:wait())
    assert.same({ "running" }, host:column("SELECT body FROM seen"))
    contains(host:log(), "onStop ran")
    host:restart():eventually(function()
      assert.same({ "running", "waiting" }, host:column("SELECT body FROM seen"))
    end)
  end)

  it("keeps every message that a streaming producer was told is confirmed", function()
    local host = Host.start({ listeners = { jobs = recorder("jobs") } })
    local sender = system.spawn(
      { "sh", "-c", 'seq 100000000 | "$0" send jobs --lines - --url "$1"', Host.executable, host.http_url }
    )
    host:eventually(function() return host:listener("jobs").acknowledged > 0 end)
    host:stop()
    host:restart()
    local status = sender:running() and sender:kill() or sender:wait()
    local confirmed = tonumber(sender:stderr():match("%((%d+) messages? confirmed%)")) or 1
    assert.not_equal(0, status)
    host:eventually(function() return host:depth("jobs") == 0 end, 120)
    local seen = host:query("SELECT count(*) AS n, count(DISTINCT body) AS once, max(body + 0) AS last FROM seen")[1]
    assert.same({ seen.n, seen.n }, { seen.once, seen.last })
    assert.is_true(seen.n >= confirmed)
  end)

  it("can be cut short with Ctrl-C, and the message comes again", function()
    local host = Host.start({ listeners = { jobs = gated() } })
    host:send("jobs", "again")
    host:await_log("handling")
    host:signal("INT")
    host:await_log("stopping")
    host:signal("INT")
    assert.equal(130, host.process:wait())
    host:write("go", "")
    host:restart():eventually(function() return host:value("SELECT body FROM seen") == "again" end)
  end)
end)

describe("the process", function()
  it("starts on the example listeners without a warning", function()
    local host = Host.start({ args = { "--listeners", assert(uv.fs_realpath("listeners")) } })
    assert.equal("running", host:listener("orders").state)
    program.lacks(host:log(), " WARN ")
  end)

  it("tells systemd when it is ready, reloading and stopping", function()
    local path = system.temporary_directory() .. "/notify"
    local supervisor = assert(require("socket.unix").dgram())
    assert(supervisor:bind(path))
    supervisor:settimeout(30)
    local host = Host.new({ env = { NOTIFY_SOCKET = path }, listeners = { bad = "" } }):launch()
    assert.equal("READY=1", supervisor:receive())
    host:reload()
    host:stop()
    assert.same({ "RELOADING=1", "READY=1", "STOPPING=1" },
      { (supervisor:receive()), (supervisor:receive()), (supervisor:receive()) })
  end)

  it("raises its limit on descriptors", function()
    local host = Host.start({ wrapper = { "prlimit", "--nofile=256:1024" } })
    assert.matches("Max open files%s+1024%s+1024", system.read("/proc/" .. host.process.pid .. "/limits"))
  end)

  it("idles in under 15 MB, with no measurable CPU #resources", function()
    local host = Host.start({ listeners = { jobs = recorder("jobs") } })
    program.probe(host, "jobs")
    local before = host.process:cpu_seconds()
    system.sleep(1)
    assert.is_true(host.process:cpu_seconds() - before < 0.025)
    assert.is_true(host.process:figure("VmRSS") < 15000, host.process:figure("VmRSS") .. " KiB")
  end)
end)
