local Host = require("spec.support.host")
local json = require("dkjson")
local program = require("spec.support.program")
local system = require("spec.support.system")
local uv = require("luv")

local contains, lacks, probe, recorder = program.contains, program.lacks, program.probe, program.recorder

local function reload(host)
  local results = {}
  for _, each in ipairs(json.decode(host:command({ "reload", "--json" }).stdout).listeners) do
    results[each.name] = each.result .. (each.kept and ", kept" or "")
  end
  return results
end

local function names(host)
  local list = {}
  for index, each in ipairs(host:status().listeners) do
    list[index] = each.name
  end
  table.sort(list)
  return list
end

describe("deployment", function()
  it("takes each *.lua, follows links, and skips the rest", function()
    local host = Host.new({
      listeners = { plain = recorder("a"), file = recorder("b", { fields = 'name = "named",' }) },
      files = { ["elsewhere.lua"] = recorder("c"), ["listeners/UPPER.LUA"] = recorder("d") },
    })
    for _, name in ipairs({ ".hidden.lua", "a.lua~", "#a.lua#", "a.lua.bak", "a_spec.lua", "sub/a.lua", "README" }) do
      host:write("listeners/" .. name, "not Lua")
    end
    assert(uv.fs_symlink("../elsewhere.lua", host.listeners_dir .. "/linked.lua"))
    assert(uv.fs_symlink("nobody@machine", host.listeners_dir .. "/.#plain.lua"))
    system.make_directory(host.listeners_dir .. "/lib")
    assert(uv.fs_symlink(".", host.listeners_dir .. "/lib/loop"))
    assert.same({ "UPPER", "linked", "named", "plain" }, names(host:restart()))
  end)

  it("accepts values pasted from Java", function()
    local host = Host.start({
      listeners = {
        a = recorder("java:/jms/prices", {
          activation = [[destinationType = "jakarta.jms.Topic", maxSession = "3", shareSubscriptions = "true",
            subscriptionDurability = "DURABLE", clientId = "shop", subscriptionName = "feed", timeout = "4000",
            acknowledgeMode = "Dups-OK-acknowledge", transactionAttribute = "required", messageSelector = ""]],
        }),
        b = recorder("prices.#", { activation = 'destinationType = "TOPIC", deliveryActive = "False"' }),
      },
    })
    assert.equal(3, host:listener("a").maxSession)
    assert.equal("/topic/prices", host:destination("/subscription/shop.feed").topic)
    assert.equal("/topic/prices.#", host:destination("/subscription/b").topic)
    assert.equal("paused", host:listener("b").state)
  end)

  it("applies migrations in the order of their names, whatever their files are called", function()
    local dependent = recorder("a", { tag = "'one', 'more'" }):gsub("%?, %?", "?, ?, ?")
      :gsub('%["001_seen"%] = "[^"]*"', '["002_more"] = "ALTER TABLE seen ADD COLUMN more"')
    assert.equal("one", probe(Host.start({ listeners = { a = dependent, z = recorder("z") } }), "a"))
  end)

  it("lets no listener publish until all have subscribed", function()
    local host = Host.start()
    host:send("a", "early")
    host:write_listener("a", recorder("a", { before = "do return ctx:send('/topic/t', message.body) end" }))
    host:write_listener("m", recorder("m", { fields = "onStart = function(ctx) ctx:sleep(200) end," }))
    host:write_listener("z", recorder("/topic/t"))
    host:reload()
    host:eventually(function() assert.same({ "early" }, host:column("SELECT body FROM seen")) end)
  end)

  it("serves the others, and is not ready, until a broken listener is mended", function()
    local host = Host.new({ listeners = { good = recorder("good"), bad = "return {" } }):launch():await_start()
    assert.equal("one", probe(host, "good"))
    assert.equal(200, (host:request("GET", "/healthz")))
    program.refused(host:command({ "health", "--ready" }), 1, "failed to load: bad")
    contains(host:listener("bad").loadError, "listeners/bad.lua:1:")
    host:write_listener("bad", recorder("bad"))
    host:reload()
    assert.equal(200, (host:request("GET", "/readyz")))
    assert.is_nil(host:listener("bad").loadError)
  end)

  it("is alive, but takes no message, while the first listeners load", function()
    local wait = "onStart = function(ctx) while not io.open('go') do ctx:sleep(5) end end,"
    local host = Host.new({ listeners = { a = recorder("/topic/t", { fields = wait }) } }):launch()
    host:eventually(function() return host:request("GET", "/healthz") == 200 end)
    assert.equal(503, (host:request("GET", "/readyz")))
    assert.equal(503, (host:request("POST", "/topic/t", "early")))
    host:write("go", "")
    host:await_start()
    assert.equal(200, (host:request("GET", "/readyz")))
  end)
end)

describe("a reload #concurrent", function()
  it("adds, replaces and removes listeners, and leaves the rest alone", function()
    local counter = recorder("same", { before = "calls = (calls or 0) + 1", tag = "calls" })
    local host = Host.start({ listeners = { same = counter, edited = recorder("edited"), gone = recorder("gone") } })
    assert.equal("1", probe(host, "same"))
    host:write_listener("edited", recorder("edited", { tag = "'two'" }))
    host:write_listener("fresh", recorder("fresh"))
    host:write_listener("gone", nil)
    assert.same({ same = "unchanged", edited = "replaced", fresh = "added", gone = "removed" }, reload(host))
    assert.equal("2", probe(host, "same"))
    assert.equal("two", probe(host, "edited"))
    assert.equal("one", probe(host, "fresh"))
    host:send("gone", "waits")
    assert.same({ 1, {} }, { host:depth("gone"), host:destination("gone").consumers })
  end)

  it("rereads lib/ and the settings, and nothing changes before it", function()
    local host = Host.start({
      config = { listeners = { a = { settings = { word = "one" } } } },
      listeners = {
        a = recorder("a", { tag = "ctx.settings.word .. require('shop.marks')" }),
        ["lib/shop/marks/init"] = "return '.'",
      },
    })
    host:write_listener("lib/shop/marks/init", "return '!'")
    assert.equal("one.", probe(host, "a"))
    host:reload()
    assert.equal("one!", probe(host, "a"))
    host:configure({ listeners = { a = { settings = { word = "two" }, activationConfig = { maxSession = 9 } } } })
    host:reload()
    assert.equal("two!", probe(host, "a"))
    assert.equal(9, host:listener("a").maxSession)
  end)

  for kind, case in pairs({
    ["a syntax error"] = { "return {\n\n  = 1 }", "listeners/a.lua:3:" },
    ["an unknown key"] = { recorder("a", { activation = "maxSesion = 1" }), "listeners/a.lua:2:" },
    ["an empty file"] = { "", "listeners/a.lua: must return a table" },
    ["an edited migration"] = { (recorder("a"):gsub("tag TEXT", "tag BLOB")), "listeners/a.lua:3:" },
    ["a failing onStart"] = { recorder("a", { fields = "onStart = function() error('no') end," }), "a.lua:4: no" },
    ["a new name and a failing onStart"] = {
      recorder("a", { fields = "name = 'b', onStart = function() error('no') end," }), "a.lua:4: no",
    },
  }) do
    it("keeps the old version after " .. kind, function()
      local host = Host.start({ listeners = { a = recorder("a"), other = recorder("other") } })
      host:write_listener("a", case[1])
      host:write_listener("other", recorder("other", { tag = "'two'" }))
      contains(host:reload(), case[2])
      assert.equal("one", probe(host, "a"))
      assert.equal("two", probe(host, "other"))
      assert.equal(200, (host:request("GET", "/readyz")))
      local result = host:command({ "reload" })
      assert.equal(1, result.status)
      contains(result.stdout, "failed; the old version goes on")
      contains(result.stderr, case[2])
      host:write_listener("a", recorder("a"))
      assert.same({ a = "unchanged", other = "unchanged" }, reload(host))
    end)
  end

  it("does not let a copy of a file take its listener's name", function()
    local named = { fields = 'name = "orders",' }
    local host = Host.start({ listeners = { z = recorder("a", named) } })
    host:write_listener("copy", recorder("elsewhere", named))
    assert.same({ orders = "unchanged", copy = "failed" }, reload(host))
    host:write_listener("z", nil)
    assert.same({ orders = "replaced" }, reload(host))
  end)

  it("keeps a subscription's backlog when its listener is renamed", function()
    local host = Host.start({
      listeners = { old = recorder("/topic/t", { activation = 'subscriptionName = "s", deliveryActive = false' }) },
    })
    host:send("/topic/t", "kept")
    host:write_listener("old", nil)
    host:write_listener("new", recorder("/topic/t", { activation = 'subscriptionName = "s"' }))
    assert.same({ old = "removed", new = "added" }, reload(host))
    host:eventually(function() return host:value("SELECT body FROM seen") == "kept" end)
  end)

  it("keeps every listener if the directory has gone, and the configuration if that is broken", function()
    local host = Host.start({
      config = { listeners = { a = { settings = { word = "kept" } } } },
      listeners = { a = recorder("a", { tag = "ctx.settings.word" }) },
    })
    assert(os.rename(host.listeners_dir, host.dir .. "/moved"))
    program.refused(host:command({ "reload" }), 1, "cannot read the listeners directory listeners")
    assert.equal("kept", probe(host, "a"))
    host:configure("return { limts = {} }")
    host:write_listener("a", recorder("a", { tag = "ctx.settings.word .. '!'" }))
    program.refused(host:command({ "reload" }), 1, "moonbean.lua:1: limts: unknown key")
    assert.equal("kept!", probe(host, "a"))
  end)

  it("applies destinations, users and webhooks, and says what takes a restart", function()
    local webhook_url = "http://127.0.0.1:" .. system.free_port()
    local host = Host.start({ config = { webhookUrl = webhook_url } })
    host:configure({
      webhookUrl = webhook_url,
      webhooks = { ["/hook"] = "hooks" },
      destinations = { small = { maxDepth = 1 } },
      users = { boss = { token = "secret", role = "admin" } },
      dedupWindow = "1h",
    })
    contains(host:reload(), "dedupWindow has changed, which takes a restart")
    assert.equal(401, (host:request("GET", "/api/status")))
    host.token = "secret"
    assert.equal(1, host:destination("small").maxDepth)
    require("socket.http").request(webhook_url .. "/hook", "event")
    assert.equal(1, host:depth("hooks"))
  end)

  it("loses nothing, repeats nothing and drops no connection under load", function()
    local function version(number)
      return recorder("jobs", { tag = number, activation = "maxSession = 1" })
    end
    local host = Host.start({ listeners = { jobs = version(0) } })
    local connection = assert(require("socket").connect("127.0.0.1", host.stomp_port))
    connection:settimeout(60)
    assert(connection:send("CONNECT\naccept-version:1.2\n\n\0"))
    local rounds, each = 30, 1000
    for round = 1, rounds do
      local frames = {}
      for number = 1, each do
        frames[number] = ("SEND\ndestination:jobs\n\n%d\0"):format((round - 1) * each + number)
      end
      assert(connection:send(table.concat(frames)))
      host:write_listener("jobs", round % 7 ~= 0 and version(round) or round % 2 == 0 and "broken" or nil)
      host:reload()
    end
    assert(connection:send("DISCONNECT\nreceipt:end\n\n\0"))
    contains(assert(connection:receive("*a")), "receipt-id:end")
    host:eventually(function() return host:depth("jobs") == 0 end, 120)
    local seen = host:query([[
      SELECT count(*) AS n, sum(body + 0 = rowid) AS ordered, count(DISTINCT tag) AS tags FROM seen]])
    assert.same({ rounds * each, rounds * each }, { seen[1].n, seen[1].ordered })
    assert.is_true(seen[1].tags > 1)
  end)
end)

describe("a pause", function()
  it("lasts through reloads and restarts, until a resume", function()
    local host = Host.start({ listeners = { a = recorder("a") } })
    assert.equal("paused a\n", program.output(host:command({ "pause", "a" })))
    host:send("a", "waits")
    host:write_listener("a", recorder("a", { tag = "'two'" }))
    host:reload()
    assert.equal("paused", host:listener("a").state)
    host:kill()
    host:restart()
    assert.same({ "paused", 1 }, { host:listener("a").state, host:depth("a") })
    assert.same({ listener = "a", paused = false }, host:json({ "resume", "a" }))
    host:eventually(function() return host:value("SELECT tag FROM seen") == "two" end)
    host:write_listener("a", recorder("a", { activation = "deliveryActive = false" }))
    host:reload()
    assert.equal("paused", host:listener("a").state)
    host:json({ "resume", "a" })
    assert.equal("running", host:restart():listener("a").state)
    program.refused(host:command({ "pause", "b" }), 1, "no listener named b is deployed")
  end)

  it("takes effect while another program holds the database", function()
    local host = Host.start({ listeners = { a = recorder("a") } })
    local holder = system.spawn({ "sqlite3", "-cmd", ".timeout 20000", host.db }, {
      cwd = host.dir,
      stdin = "BEGIN IMMEDIATE;\n.shell touch held\n.shell sleep 60\n",
    })
    host:eventually(function() return uv.fs_stat(host.dir .. "/held") end)
    local command = host:spawn({ "pause", "a" })
    host:eventually(function() return host:listener("a").state == "paused" end)
    holder:kill()
    assert.equal(0, command:wait())
    assert.equal("paused", host:restart():listener("a").state)
  end)
end)

describe("--watch", function()
  local function await_tag(host, tag)
    host:eventually(function() return probe(host, "a") == tag end)
  end

  it("reloads for a listener, a module or the configuration, and for nothing else", function()
    local host = Host.start({ args = { "--watch" }, listeners = { a = recorder("a") } })
    host:write("listeners/notes.txt", "not a listener")
    probe(host, "a")
    system.sleep(0.3)
    lacks(host:log(), "reload finished")
    host:write_listener("lib/deep/word", "return 'two'")
    host:write_listener("a", recorder("a", { tag = "require('deep.word') .. (ctx.settings.mark or '')" }))
    await_tag(host, "two")
    host:write_listener("lib/deep/word", "return 'three'")
    await_tag(host, "three")
    host:configure({ listeners = { a = { settings = { mark = "!" } } } })
    await_tag(host, "three!")
  end)

  it("follows a ConfigMap's swap of its ..data link", function()
    local host = Host.new({ env = { MOONBEAN_WATCH = "true" } })
    local function publish(tag)
      host:write("listeners/.." .. tag .. "/a.lua", recorder("a", { tag = ("%q"):format(tag) }))
      assert(uv.fs_symlink(".." .. tag, host.listeners_dir .. "/..data_tmp"))
      assert(os.rename(host.listeners_dir .. "/..data_tmp", host.listeners_dir .. "/..data"))
    end
    publish("first")
    assert(uv.fs_symlink("..data/a.lua", host.listeners_dir .. "/a.lua"))
    host:restart()
    for _, tag in ipairs({ "second", "third" }) do
      publish(tag)
      await_tag(host, tag)
    end
  end)
end)
