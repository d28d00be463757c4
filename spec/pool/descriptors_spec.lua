local Host = require("spec.support.host")
local disk = require("spec.torture.disk")
local listeners = require("spec.support.listeners")
local stomp = require("spec.support.stomp")
local system = require("spec.support.system")

describe("more sessions than descriptors or threads", function()
  local url

  setup(function()
    local peer = system.spawn({ "/usr/bin/python3", "spec/support/slow_peer.py" })
    url = ("http://localhost:%s/"):format(system.eventually(function() return peer:stdout():match("(%d+)\n") end))
  end)

  local function start(wrapper, sessions)
    return Host.start({
      wrapper = wrapper,
      env = { no_proxy = "*" },
      listeners = {
        caller = listeners.script({ destinationLookup = "in", maxSession = sessions, maxDeliveries = 1 }, ([[
          ctx.db:peek("SELECT 1 FROM calls LIMIT 1")
          assert(ctx.http:request({ url = %q }).status == 200)
          ctx.db:exec("INSERT INTO calls VALUES (1)")]]):format(url), 'migrations = { a = "CREATE TABLE calls (x)" }'),
      },
    })
  end

  local function send(host, count)
    local messages = {}
    for index = 1, count do
      messages[index] = { "in" }
    end
    host:send_all(messages)
  end

  local function finish(host, count)
    host:eventually(function() return host:depth("in") == 0 end, 60)
    assert.equal(0, host:depth("DLQ.in"))
    assert.equal(count, host:value("SELECT count(*) FROM calls"))
  end

  it("take turns, lose no attempt, and leave the ports what they need", function()
    local host = start({ "prlimit", "--nofile=256" }, 150)
    send(host, 150)
    host:eventually(function() return host:listener("caller").acknowledged > 0 end)
    local first = stomp.connect(host)
    for _ = 1, 100 do
      stomp.open(host)
    end
    for _ = 1, 10 do
      assert.equal(200, (host:request("GET", "/healthz")))
      first:send("other", "x")
    end
    finish(host, 150)
    assert.equal(0, host:listener("caller").snoozed)
    assert.not_matches("cannot accept", host:log())
  end)

  it("leave threads for the API #resources", function()
    local host = start(disk.preload(disk.tools .. "/../pool/libfew_threads.so", "MOST_THREADS=40"), 100)
    send(host, 400)
    host:await_log("cannot start")
    host:eventually(function() return host:status() end)
    assert.is_true(host:depth("in") > 100)
    finish(host, 400)
  end)

  it("are excused while something else has taken every one #resources", function()
    local host = start({ "prlimit", "--nofile=1024" }, 4)
    local producer = stomp.connect(host)
    local function allow(count)
      local argv = { "prlimit", "--pid", tostring(host.process.pid), "--nofile=" .. count .. ":" }
      assert.equal(0, system.run(argv).status)
    end
    -- Each step lets the calls get a little further. A call may be slower to start than a step is.
    local sent = 0
    host:eventually(function()
      local used = host.process:descriptors()
      for spare = -2, 7 do
        allow(used + spare)
        producer:send("in", "x")
        sent = sent + 1
        system.sleep(0.1)
      end
      allow(1024)
      return host:listener("caller").snoozed > 0
    end)
    finish(host, sent)
  end)
end)
