local Host = require("spec.support.host")
local nng = require("spec.support.nng")
local stomp = require("spec.support.stomp")
local system = require("spec.support.system")

local KiB, MiB = 2 ^ 10, 2 ^ 20

describe("the default limits, under a memory cap #resources", function()
  local host

  setup(function()
    host = Host.start({ wrapper = { "prlimit", "--data=" .. 600 * MiB } })
  end)

  -- Processor time stands in for the clock, which depends on what else the machine is doing.
  local function assert_refused(cause, attempt)
    local before = host.process:cpu_seconds()
    local reply = attempt()
    assert.equal("too_large", reply.headers.code, reply.body)
    assert.matches(cause, reply.body)
    assert.is_true(host.process:cpu_seconds() - before < 1)
    assert.equal(0, host:depth("q"))
  end

  local SEND = "SEND\ndestination:q\n"
  for cause, text in pairs({
    ["body.*16777216"] = function() return SEND .. "content-length:99999999999999\n\n" end,
    ["the body.*16777216"] = function() return SEND .. "\n" .. ("x"):rep(16 * MiB + 1) end,
    ["headers.*65536"] = function() return SEND .. "k:" .. ("x"):rep(64 * KiB) end,
    ["the headers.*65536"] = function() return SEND .. ("k:\n"):rep(MiB) end,
  }) do
    it("refuses an unfinished frame on both ports: " .. cause, function()
      assert_refused(cause, function()
        local client = stomp.connect(host)
        client:raw(text())
        return client:read()
      end)
      assert_refused(cause, function() return nng.connect(host):request(text()) end)
    end)
  end

  it("refuses a transaction or a request past the batch limit", function()
    local large, tiny = (SEND .. "transaction:t\n\n" .. ("x"):rep(MiB) .. "\0"):rep(65), (SEND .. "\n\0"):rep(MiB)
    assert_refused("transaction.*67108864", function()
      local client = stomp.connect(host)
      client:raw("BEGIN\ntransaction:t\n\n\0" .. large)
      return client:read()
    end)
    assert_refused("request.*67108864", function() return nng.connect(host):request(large) end)
    assert_refused("request.*67108864", function() return nng.connect(host):request(tiny) end)
  end)

  it("refuses an NNG request that is far too large from its length alone", function()
    assert_refused("request.*67108864", function()
      local connection = nng.connect(host)
      connection:write(SEND, 2 ^ 32)
      return connection:read()
    end)
  end)

  it("carries a body at the limit", function()
    local client, body = stomp.connect(host), ("\0\1\2\3"):rep(4 * MiB)
    client:send("largest", body)
    assert.is_true(client:subscribe("largest"):message().body == body)
  end)
end)

describe("configured limits", function()
  it("apply to selectors, and to what moonbean send is told", function()
    local limits = { selector = "1KiB", body = "1KiB", batch = "8KiB" }
    local host = Host.start({ config = { limits = limits } })
    local reply = stomp.connect(host):try("SUBSCRIBE", { destination = "q", selector = ("a = 1 OR "):rep(200) .. "b" })
    assert.equal("too_large", reply.headers.code)
    local function send(body)
      return host:command({ "send", "q", "--url", host.nng_url }, { stdin = body }).stderr
    end
    assert.matches("limit of 1024 bytes", send(("x"):rep(1025)))
    assert.matches("limit of 8192 bytes", send(("x"):rep(MiB)))
    assert.equal("too_large", nng.request(host.nng_url, ("x"):rep(4 * MiB)).headers.code)
  end)
end)

describe("a peer that stalls", function()
  local host

  before_each(function()
    host = Host.start({ config = { limits = { stallTimeout = "300ms" } } })
  end)

  it("is cut off before CONNECT and in mid-frame, while an idle one stays", function()
    local idle, silent, halfway = stomp.connect(host), stomp.open(host), stomp.connect(host)
    halfway:raw("SEND\ndestination:q\n\nunfini")
    for _, client in ipairs({ silent, halfway }) do
      assert.matches("timed out", client:expect("ERROR").body)
      assert.same({ nil, "closed" }, { client:read() })
    end
    idle:send("idle", "x")
    assert.equal(0, host:depth("q"))
  end)

  it("is cut off before its first NNG request and in the middle of any, while an idle one stays", function()
    local idle, request = nng.connect(host), "SEND\ndestination:idle\n\n"
    idle:request(request)
    local halfway = nng.connect(host)
    halfway:write("SEND\n", 1000)
    assert.same({ nil, "closed" }, { halfway:read() })
    assert.equal("RECEIPT", idle:request(request).command)
    idle:write("SEND\n", 1000)
    assert.same({ nil, "closed" }, { idle:read() })
  end)

  it("is no longer read, and then cut off, if it never reads its receipts #resources", function()
    local client, before = stomp.connect(host), host.process:figure("VmRSS")
    local frames = stomp.frame("SEND", { destination = "/topic/unheard", receipt = ("r"):rep(8 * KiB) }):rep(128)
    local sent = 0
    while client:raw(frames) do
      sent = sent + #frames
      assert(sent < 4096 * MiB, "the host kept the connection")
    end
    assert.is_true(host.process:figure("VmHWM") - before < 20 * KiB)
    host:await_log("has read nothing")
  end)

  it("costs bounded memory as a consumer, and loses nothing that was not written #resources", function()
    local count, body = 800, ("x"):rep(64 * KiB)
    stomp.connect(host):raw(stomp.frame("SEND", { destination = "heavy" }, body):rep(count))
    host:eventually(function() return host:depth("heavy") == count end)
    host:restart()
    local before, slow = host.process:figure("VmRSS"), stomp.connect(host)
    slow:write("SUBSCRIBE", { destination = "heavy" })
    host:eventually(function() return host:depth("heavy") < count end)
    system.sleep(0.7)
    assert.is_true(host:depth("heavy") > count / 2)
    assert.is_true(host.process:figure("VmRSS") - before < 25 * KiB)
    slow:write("DISCONNECT")
    local received = 0
    while slow:read() do
      received = received + 1
    end
    host:eventually(function() assert.equal(count - received, host:depth("heavy")) end)
  end)
end)

describe("too many connections", function()
  it("wait until one closes", function()
    local host = Host.start({ config = { limits = { connections = 2 } } })
    local first, _, waiting = stomp.connect(host), stomp.connect(host), stomp.open(host)
    waiting:write("CONNECT")
    assert.same({ nil, "timeout" }, { waiting:read(0.1) })
    first:close()
    waiting:expect("CONNECTED")

    local request, requesters = "SEND\ndestination:q\n\n", {}
    for index = 1, 2 do
      requesters[index] = nng.connect(host)
      requesters[index]:request(request)
    end
    waiting = stomp.open(host.nng_port).socket
    waiting:settimeout(0.1)
    assert.equal("timeout", select(2, waiting:receive(1)))
    requesters[1].socket:close()
    waiting:settimeout(30)
    assert.truthy(waiting:receive(8))
  end)

  it("leave descriptors for the database", function()
    local host = Host.start({ wrapper = { "prlimit", "--nofile=128" } })
    local first = stomp.connect(host)
    for _ = 1, 200 do
      stomp.open(host)
    end
    host:await_log("reached its limit")
    first:send("q", "x")
    assert.equal(1, host:depth("q"))
  end)

  it("do not make the host spin when descriptors run out #resources", function()
    local host = Host.start()
    local function allow(count)
      local argv = { "prlimit", "--pid", tostring(host.process.pid), "--nofile=" .. count .. ":" }
      assert.equal(0, system.run(argv).status)
    end
    allow(host.process:descriptors() - 1)
    local waiting = {}
    for index = 1, 4 do
      waiting[index] = stomp.open(host)
      stomp.open(host.nng_port)
    end
    host:await_log("cannot accept")
    local before = host.process:cpu_seconds()
    system.sleep(0.5)
    assert.is_true(host.process:cpu_seconds() - before < 0.1)
    allow(1000)
    waiting[4]:write("CONNECT")
    waiting[4]:expect("CONNECTED")
    assert.equal("RECEIPT", nng.request(host.nng_url, "SEND\ndestination:q\n\n").command)
  end)
end)
