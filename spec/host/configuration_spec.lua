local Host = require("spec.support.host")
local json = require("dkjson")
local program = require("spec.support.program")
local system = require("spec.support.system")
local uv = require("luv")

local contains, lacks, recorder, refused = program.contains, program.lacks, program.recorder, program.refused

local function check(options)
  return Host.new(options):command({ "check", "--conf", "moonbean.lua" }, { env = options.env })
end

local function utf16(text)
  return "\255\254" .. text:gsub(".", "%0\0")
end

describe("the configuration", function()
  it("is not needed", function()
    local host = Host.new({ listeners = { jobs = recorder("jobs") } })
    os.remove(host.dir .. "/moonbean.lua")
    host.process = host:spawn({ "run", "--stomp", host.stomp_url, "--nng", "off", "--http=off" })
    host:await_start()
    assert.equal("one", program.probe(host, "jobs"))
  end)

  it("takes a flag over a variable over the file over the default", function()
    local function database(config, env, args)
      local host = Host.new({ config = config })
      env.MOONBEAN_CONF, env.MOONBEAN_NNG, env.MOONBEAN_STOMP, env.MOONBEAN_HTTP = "moonbean.lua", "off", "off", "off"
      host.process = host:spawn({ "run", unpack(args) }, { env = env })
      host:await_start():stop()
      for _, name in ipairs({ "moonbean.db", "file.db", "variable.db", "flag.db" }) do
        if uv.fs_stat(host.dir .. "/" .. name) then return name end
      end
    end
    assert.equal("moonbean.db", database({}, {}, {}))
    assert.equal("file.db", database({ db = "file.db" }, { MOONBEAN_DB = "" }, {}))
    assert.equal("variable.db", database({ db = "file.db" }, { MOONBEAN_DB = "variable.db" }, {}))
    assert.equal("flag.db", database({ db = "file.db" }, { MOONBEAN_DB = "variable.db" }, { "--db", "flag.db" }))
  end)

  it("counts relative paths from its own directory", function()
    local host = Host.new({
      files = { ["etc/host.lua"] = 'return { listenersDirectory = "beans" }', ["etc/beans/a.lua"] = recorder("a") },
    })
    assert.equal("etc/beans/a.lua", host:json({ "check", "--conf", "etc/host.lua" }).listeners[1].file)
  end)

  it("ignores the variables that Kubernetes makes for a service named moonbean", function()
    local host = Host.start({
      env = {
        MOONBEAN_PORT = "tcp://10.0.0.7:7480",
        MOONBEAN_PORT_7480_TCP = "tcp://10.0.0.7:7480",
        MOONBEAN_SERVICE_HOST = "10.0.0.7",
        MOONBEAN_SERVICE_PORT_HTTP = "7480",
      },
    })
    assert.is_true(host:json({ "status" }, { env = host.options.env }).ready)
    lacks(host:log(), "WARN")
  end)

  it("has an annotated example whose commented settings are valid too", function()
    local example = system.read("conf/moonbean.lua")
    assert.equal(0, check({ config = example }).status)
    local config = example:gsub("\n    %-%- ", "\n    ")
    local result = check({ config = config, env = { SHOP_TOKEN = "a-token" } })
    assert.equal(0, result.status, result.stderr)
  end)

  for source, cause in pairs({
    ['return {\n  -- dedupWindw = 1,\n  dedupWindw = "1h",\n}'] =
      "moonbean.lua:3: dedupWindw: unknown key; did you mean dedupWindow?",
    ['return {\n  limits = {\n    body = "lots" } }'] = "moonbean.lua:3: limits.body: expected a size",
    ['return { limits = { body = "128MiB" } }'] = "limits.body: is more than limits.batch",
    ['return { dedupWindow = "5 fortnights" }'] = 'dedupWindow: expected a duration, such as "250ms"',
    ["return { dedupWindow = 0/0 }"] = "dedupWindow: expected a duration",
    ['return { logLevel = "loud" }'] = "logLevel: expected debug, info, warn or error",
    ['return { stomp = "127.0.0.1:61613" }'] = 'stomp: expected "off" or a URL such as tcp://127.0.0.1:61613',
    ['return { listeners = "beans" }'] = "the directory is listenersDirectory",
    ['return { users = {\n a = { token = "x", role = "admin" },\n b = { token = "y", role = "boss" } } }'] =
      "moonbean.lua:3: users.b.role: expected producer, consumer or admin",
    ['return { users = { a = { token = os.getenv("UNSET"), role = "admin" } } }'] = "users.a.token: is required",
    ['return { users = { a = { token = "x", role = "admin" }, b = { token = "x", role = "producer" } } }'] =
      "users.b: has the same token as a",
    ['return { users = { a = { token = "x", role = "admin", destinations = "jobs" } } }'] =
      "users.a.destinations: expected a table",
    ['return { destinations = {\n ["orders.eu"] = {\n maxDepth = 0 } } }'] =
      "moonbean.lua:3: destinations.orders.eu.maxDepth: expected at least 1",
    ['return { destinations = { a = {}, ["/queue/a"] = {} } }'] = "destinations.a: is the same as /queue/a",
    ['return { destinations = { "orders" } }'] = "destinations: expected entries such as name = ...",
    ['return { webhooks = { github = "events" } }'] = "webhooks.github: expected a path",
    ["return { listeners = { a = { settings = { f = print } } } }"] = "listeners.a.settings.f: expected text",
    ["return { listeners = { a = { activationConfig = { maxSesions = 1 } } } }"] = "did you mean maxSession?",
    ['return { http = "https://127.0.0.1:7480" }'] = "http: https://127.0.0.1:7480 needs tls",
    ['return { tls = { certificate = "none.crt", key = "none.key" } }'] = "none.crt",
    ['return { schedules = { a = { cron = "soon", destination = "a" } } }'] = "moonbean.lua:1: schedules.a.cron",
    ['return { schedules = { a = { cron = "@daily", destination = "a", headers = { n = 1/0 } } } }'] =
      "schedules.a.headers.n: ",
    ['return { connections = { a = { adapter = "kafka", url = "" } } }'] = "connections.a.url: expected a URL",
    ['db = "a.db"'] = "moonbean.lua: must return a table",
    ['return {\n db = "a.db"\n watch = true }'] = "moonbean.lua:3:",
    [utf16("return {}")] = "moonbean.lua is saved as UTF-16",
  }) do
    it("is refused with: " .. cause, function() refused(check({ config = source }), 1, cause) end)
  end

  for source, cause in pairs({
    ['users = { a = { token = "hunter 2", role = "admin" } }'] = "users.a.token: expected a token",
    ['users = { a = "hunter2" }'] = "users.a: expected a table",
    ['connections = { a = "nats://me:hunter2@localhost" }'] = "connections.a: expected a table",
    ['listeners = { a = { settings = "hunter2" } }'] = "listeners.a.settings: expected a table",
    ['http = "https://me:hunter2@127.0.0.1:7480"'] = "http: must not hold credentials",
    ['users = { a = { token = "hunter2 } }\n'] = "moonbean.lua:1: unfinished string",
    ["users = { a = { token: 'hunter2' } }"] = "moonbean.lua:1: '<name>' expected",
    ["users = { a = { token = 2hunter } }"] = "moonbean.lua:1: malformed number",
    ["users = { a = { token = 1 [[hunter2]] } }"] = "moonbean.lua:1: '}' expected",
  }) do
    it("quotes no secret with: " .. cause, function()
      local result = check({ config = "return { " .. source .. " }" })
      refused(result, 1, cause)
      lacks(result.stderr, "hunter")
    end)
  end

  it("names the variable or the flag that is wrong", function()
    local host = Host.new()
    refused(host:command({ "check" }, { env = { MOONBEAN_WATCH = "perhaps" } }), 1, "MOONBEAN_WATCH: expected true")
    refused(host:command({ "run", "--log-level", "loud" }), 2, "--log-level: expected debug")
    refused(host:command({ "run", "--conf", "absent.lua" }), 1, "cannot read absent.lua: No such file")
  end)

  it("reads files with a byte order mark, CRLF and blank lines", function()
    local function windows(text)
      return "\239\187\191\r\n" .. text:gsub("\n", "\r\n") .. "\r\n\r\n"
    end
    local host = Host.start({
      config = windows('return {\n tokenFile = "token",\n listeners = { a = { settings = { tag = "set" } } },\n}'),
      files = { token = windows("secret") },
      token = "secret",
      listeners = {
        a = windows(recorder("a", { tag = "require('suffix')(ctx.settings.tag)" })),
        ["lib/suffix"] = windows("return function(text)\n return text .. '!'\nend"),
      },
    })
    assert.equal("set!", program.probe(host, "a"))
    assert.equal(401, (host:request("GET", "/api/status", nil, { authorization = "Bearer wrong" })))
  end)

  it("generates a token file once, which clients read too", function()
    local host = Host.start({ env = { MOONBEAN_TOKEN_FILE = "token" } })
    local token = system.read(host.dir .. "/token")
    assert.matches("^" .. ("%x"):rep(64) .. "\n$", token)
    assert.equal(tonumber("600", 8), uv.fs_stat(host.dir .. "/token").mode % 512)
    lacks(host:log(), token:sub(1, 64))
    refused(host:command({ "status" }), 1, "set MOONBEAN_TOKEN")
    host:restart()
    assert.equal(token, system.read(host.dir .. "/token"))
    program.output(host:command({ "send", "jobs", "x" }, { env = host.options.env }))
  end)

  it("generates no token when one is given", function()
    local host = Host.start({ env = { MOONBEAN_TOKEN_FILE = "token", MOONBEAN_TOKEN = "given" } })
    assert.is_nil(uv.fs_stat(host.dir .. "/token"))
    assert.is_true(host:json({ "reload" }, { env = host.options.env }).ok)
  end)

  it("logs JSON, one line an event", function()
    local host = Host.new({ config = { logFormat = "JSON" }, listeners = { bad = 'error("two\\nlines")' } })
    host:launch():await_start():stop()
    local events = {}
    for line in host:log():gmatch("[^\n]+") do
      local event = assert(json.decode(line), line)
      events[event.text] = event
    end
    contains(events["listener failed to load"].error, "bad.lua:1: two\nlines")
    assert.equal(0, events["moonbean is not ready"].listeners)
  end)

  it("sets the limits", function()
    local host = Host.start({ config = { limits = { body = "1KiB" } } })
    host:send("jobs", ("x"):rep(1024))
    assert.has_error(function() host:send("jobs", ("x"):rep(1025)) end)
  end)
end)

describe("moonbean check", function()
  local function activation(text)
    return ("return {\n  onMessage = print,\n  activationConfig = {\n    %s,\n  },\n}"):format(text)
  end

  for source, cause in pairs({
    [activation('destinationLookup = "a",\n maxSesion = 1')] =
      "listeners/a.lua:5: activationConfig.maxSesion: unknown key; did you mean maxSession?",
    [activation('destinationLokup = "a"')] = "destinationLokup: unknown key; did you mean destinationLookup?",
    [activation('selector = "a = 1"')] = "did you mean messageSelector?",
    [activation("maxSession = 1")] = "a.lua:3: activationConfig.destinationLookup: is required",
    [activation('destinationLookup = "a",\n messageSelector = "a = = 1"')] =
      "a.lua:5: activationConfig.messageSelector: ",
    [activation('destinationLookup = "a.*"')] = "only a subscription to a topic may use",
    [activation('destinationLookup = "/queue/a", destinationType = "topic"')] = "says topic, but /queue/a is a queue",
    [activation('destinationLookup = "/topic/a", destinationType = "queue"')] = "says queue, but /topic/a is a topic",
    [activation('destinationLookup = "a", maxSession = 1.5')] = "maxSession: expected a whole number, got 1.5",
    [activation('destinationLookup = "a", timeout = "-1s"')] = "timeout: expected a duration",
    [activation('destinationLookup = "a", deadLetterQueue = "a"')] = "is the listener's own queue",
    [activation('destinationLookup = "a", transactionAttribute = "REQUIRES_NEW"')] = "REQUIRED or NOT_SUPPORTED",
    [activation('destinationLookup = "a",\n connectionFactoryLookup = "absent"')] = "a.lua:5: ",
    ['return { activationConfig = { destinationLookup = "a" } }'] = "a.lua: onMessage: is required",
    ["return {\n onmessage = print }"] = "a.lua:2: onmessage: unknown key; did you mean onMessage?",
    ['return { onMessage = "print" }'] = "onMessage: expected a function",
    ['return { onMessage = print, migrations = { "CREATE TABLE t (a)" } }'] = "migrations: expected entries",
    [recorder("a"):gsub("CREATE TABLE", "CREATE TABEL")] = "listeners/a.lua:3: migration",
    ["local helper = {}"] = "shared code belongs in lib/",
    ["return {\n\n  onMessage = function( end }"] = "listeners/a.lua:3:",
    ['\nrequire("absent")'] = "module 'absent' not found",
    [utf16(recorder("a"))] = "listeners/a.lua is saved as UTF-16",
  }) do
    it("reports: " .. cause, function()
      local result = check({ listeners = { a = source } })
      assert.equal(1, result.status)
      contains(result.stderr, cause)
    end)
  end

  it("finds the key that a slip of the fingers was meant to be", function()
    local keys = { "destinationLookup", "messageSelector", "subscriptionDurability", "maxDeliveries", "memoryLimit",
      "redeliveryDelay", "maxRedeliveryDelay", "writerTimeout", "deliveryActive", "transactionAttribute" }
    math.randomseed(7)
    local listeners, meant = {}, {}
    for number = 1, 100 do
      local key = keys[math.random(#keys)]
      local at = math.random(2, #key - 1)
      local slips = { "", "q", key:sub(at, at) .. "z", key:sub(at, at):upper() .. "_" }
      meant["l" .. number] = key
      listeners["l" .. number] = activation(key:sub(1, at - 1) .. slips[math.random(4)] .. key:sub(at + 1) .. " = 1")
    end
    local report = json.decode(Host.new({ listeners = listeners }):command({ "check", "--json" }).stdout)
    assert.equal(100, #report.listeners)
    for _, each in ipairs(report.listeners) do
      contains(each.error, "did you mean " .. meant[each.name] .. "?")
    end
  end)

  it("reports two listeners with one name, or with one subscription", function()
    local subscriber = recorder("/topic/t", { activation = 'subscriptionName = "s"' })
    local result = check({
      listeners = { a = recorder("a"), b = recorder("b", { fields = 'name = "a",' }), c = subscriber, d = subscriber },
    })
    refused(result, 1, "listeners/b.lua:4: name: a is taken by listeners/a.lua")
    contains(result.stderr, "d.lua:2: activationConfig.subscriptionName: s is taken by listeners/c.lua")
  end)

  it("warns of the mistakes that would otherwise stay hidden", function()
    local selective = { activation = [[messageSelector = "region = 'EU'"]] }
    local result = check({
      config = { listeners = { bena = {} } },
      listeners = {
        lonely = recorder("lonely", selective),
        picky = recorder("covered", selective),
        rest = recorder("covered"),
        bean = recorder("bean", { activation = 'transactionManagement = "BEAN"' }),
        prices = recorder("prices", { activation = 'subscriptionName = "prices"' }),
      },
    })
    assert.equal(0, result.status)
    contains(result.stderr, "every listener on /queue/lonely has a selector")
    lacks(result.stderr, "/queue/covered")
    contains(result.stderr, "listeners/bean.lua: with BEAN the acknowledgement commits apart")
    contains(result.stderr, "/queue/prices is a queue, so the subscription settings do nothing")
    contains(result.stderr, "listeners.bena, but there is no such listener; did you mean bean?")
  end)

  it("takes a JNDI name on an outside connection, with or without its kind", function()
    local outside = { activation = 'connectionFactoryLookup = "drop"' }
    program.output(check({
      config = { connections = { drop = { adapter = "files", directory = "." } } },
      listeners = { a = recorder("java:/jms/a", outside), b = recorder("java:/jms/queue/b", outside) },
    }))
  end)

  it("makes no database and runs no handler", function()
    local host = Host.new({ listeners = { a = recorder("a", { fields = "onStart = function() error('ran') end," }) } })
    assert.same({ { name = "a", file = "listeners/a.lua", result = "ok" } }, host:json({ "check" }).listeners)
    assert.is_nil(uv.fs_stat(host.db))
  end)

  it("tries migrations against a live database's tables, and leaves it alone", function()
    local host = Host.start({ listeners = { a = recorder("a") } })
    local later = '["002"] = "ALTER TABLE seen ADD COLUMN note", ["001_seen"]'
    host:write_listener("a", (recorder("a"):gsub('%["001_seen"%]', later)))
    assert.is_true(host:json({ "check" }).ok)
    assert.equal(2, host:value("SELECT count(*) FROM pragma_table_info('seen')"))
    host:write_listener("a", (recorder("a"):gsub("body TEXT", "body BLOB")))
    refused(host:command({ "check" }), 1, "listeners/a.lua:3: migration")
  end)
end)
