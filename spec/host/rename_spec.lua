local Host = require("spec.support.host")
local json = require("dkjson")
local listeners = require("spec.support.listeners")
local program = require("spec.support.program")
local scale = require("spec.torture.scale")

local contains, lacks, recorder = program.contains, program.lacks, program.recorder

-- Records each body once, with a tag, and fails on "bad" until the file `mended` exists.
local function payer(destination, options)
  options = options or {}
  return recorder(destination, {
    activation = options.activation,
    fields = options.fields,
    tag = ("%q"):format(options.tag or "one"),
    before = [[
      if message.body == "bad" and not io.open("mended") then error("not yet") end
      if not ctx:once(message.body) then return end]],
  })
end

local function await_empty(host, queue)
  host:eventually(function() return host:depth(queue) == 0 end)
end

local function handle(host, queue, body)
  host:send(queue, body)
  await_empty(host, queue)
end

local function count(host, body)
  return host:value(("SELECT count(*) FROM seen WHERE body = '%s'"):format(body))
end

-- A host whose listener `pay` holds the key "first".
local function paid(more)
  local sources = more or {}
  sources.pay = payer("pay")
  local host = Host.start({ listeners = sources })
  handle(host, "pay", "first")
  return host
end

-- How often "first" has taken effect, once it has been sent again.
local function effects(host)
  handle(host, "pay", "first")
  return count(host, "first")
end

local function replace(host, old, new, source)
  host:write_listener(old, nil)
  host:write_listener(new, source)
end

local function reload(host)
  local results = {}
  for _, each in ipairs(json.decode(host:command({ "reload", "--json" }).stdout).listeners) do
    results[each.name] = each.error or each.result .. (each.formerly and " from " .. each.formerly or "")
  end
  return results
end

local function check(host)
  return host:command({ "check", "--conf", "moonbean.lua", "--db", host.db })
end

local function start_unready(host)
  contains(host:launch():await_start().process:stderr(), "moonbean is not ready")
end

describe("a renamed listener", function()
  for way, apply in pairs({ ["a reload"] = Host.reload, ["a start"] = Host.restart }) do
    it("keeps its once keys, its order and its pause at " .. way, function()
      local source = payer("pay", { activation = "maxSession = 1, redeliveryDelay = '1h'" })
      local host = Host.start({ listeners = { pay = source } })
      host:send_all({ { "pay", "first" }, { "pay", "bad" }, { "pay", "behind" } })
      host:eventually(function() return host:destination("pay").retrying == 1 end)
      host:json({ "pause", "pay" })
      replace(host, "pay", "payments", source)
      contains(program.output(check(host)), "ok, with the state of pay")
      apply(host)
      assert.equal("paused", host:listener("payments").state)
      host:json({ "resume", "payments" })
      -- A drained reload shows that it has had its chance to take "behind".
      host:write_listener("payments", source .. " -- edited")
      host:reload()
      assert.same({ 2, 0 }, { host:depth("pay"), count(host, "behind") })
      host:json({ "purge", "pay", "--limit", "1" })
      assert.equal(1, effects(host))
      assert.equal(1, count(host, "behind"))
      assert.equal("running", host:restart():listener("payments").state)
    end)
  end

  it("keeps its subscription, its backlog and the way back for its dead letters, over two reloads", function()
    local source = payer("/topic/t", { activation = "maxDeliveries = 1" })
    local host = Host.start({ listeners = { old = source } })
    host:send("/topic/t", "bad")
    listeners.await(host, "DLQ.t", 1)
    host:write_listener("old", nil)
    host:reload()
    host:send("/topic/t", "waits")
    host:restart():write("mended", "")
    host:write_listener("new", source)
    assert.same({ new = "added from old" }, reload(host))
    assert.equal(1, host:json({ "dlq", "retry", "--all" }).count)
    host:eventually(function() assert.same({ "waits", "bad" }, host:column("SELECT body FROM seen")) end)
    assert.same({ "new" }, host:destination("/subscription/old").consumers)
    assert.is_nil(host:destination("/subscription/new"))
  end)

  it("keeps a subscription that is not durable through a reload", function()
    local source = recorder("/topic/t", { activation = "subscriptionDurability = 'NonDurable'" })
    local host = Host.start({ listeners = { old = source } })
    host:json({ "pause", "old" })
    host:send("/topic/t", "waits")
    replace(host, "old", "new", source)
    assert.same({ old = "removed", new = "added from old" }, reload(host))
    host:json({ "resume", "new" })
    host:eventually(function() return count(host, "waits") == 1 end)
  end)

  it("keeps its inbound queue, and shows under its new name", function()
    local source = payer(".", { activation = "connectionFactoryLookup = 'drop', maxDeliveries = 1" })
    local host = Host.start({
      config = { connections = { drop = { adapter = "files", directory = "in", settleTime = 0, pollInterval = 10 } } },
      files = { ["in/a"] = "bad" },
      listeners = { old = source },
    })
    listeners.await(host, "DLQ.old", 1)
    replace(host, "old", "new", source)
    contains(host:reload(), "subscriptionName")
    host:write("mended", "")
    host:json({ "dlq", "retry", "--all" })
    host:eventually(function() return count(host, "bad") == 1 end)
    host:json({ "pause", "new" })
    host:eventually(function()
      local link = host:status().connections[1]
      assert.same({ "new", "paused" }, { link.listener, link.state })
    end)
  end)

  it("may be edited too, if only its letter case or its name field changes", function()
    local host = paid()
    replace(host, "pay", "Pay", payer("pay", { tag = "two" }))
    assert.same({ pay = "removed", Pay = "added from pay" }, reload(host))
    host:write_listener("Pay", payer("pay", { fields = "name = 'till'," }))
    assert.same({ Pay = "removed", till = "added from Pay" }, reload(host))
    assert.equal(1, effects(host))
  end)

  it("keeps its state under a name that is not UTF-8", function()
    local host = paid()
    replace(host, "pay", "caf\233%41", payer("pay"))
    host:restart():write_listener("caf\233%41", payer("pay", { tag = "two" }))
    assert.equal(1, effects(host:restart()))
  end)

  it("is refused if it was edited, until it says who it is", function()
    local host = paid()
    replace(host, "pay", "payments", payer("pay", { tag = "two" }))
    local refusal = 'may be the listener pay, which has left once keys. If it is, add identity = "pay"'
    program.refused(check(host), 1, refusal)
    contains(reload(host).payments, refusal)
    host:send("pay", "first")
    host:stop()
    start_unready(host)
    contains(host:listener("payments").loadError, refusal)
    host:write_listener("payments", payer("pay", { tag = "two", fields = "identity = 'pay'," }))
    assert.same({ payments = "added from pay" }, reload(host))
    host:write_listener("payments", payer("pay", { tag = "three" }))
    assert.equal(1, effects(host:restart()))
  end)

  it("is refused if its part of the configuration stays behind", function()
    local host = paid()
    host:configure({ listeners = { pay = { activationConfig = { maxSession = 1 } } } })
    host:reload()
    replace(host, "pay", "payments", payer("pay"))
    contains(reload(host).payments, "may be the listener pay")
    host:configure({ listeners = { payments = { activationConfig = { maxSession = 1 } } } })
    assert.same({ payments = "added from pay" }, reload(host))
  end)

  it("goes on under its old name if it fails to start under the new one", function()
    local source = payer("pay", { fields = "onStart = function(ctx) assert(not os.remove('fail once')) end," })
    local host = Host.start({ listeners = { pay = source } })
    handle(host, "pay", "first")
    host:write("fail once", "")
    replace(host, "pay", "payments", source)
    contains(reload(host).pay, "assertion failed")
    assert.equal(1, effects(host))
    assert.same({ pay = "removed", payments = "added from pay" }, reload(host))
  end)

  it("leaves its old name to a stranger, with none of its state", function()
    local host = paid()
    host:write_listener("payments", payer("pay"))
    host:write_listener("pay", payer("other"))
    assert.same({ pay = "replaced", payments = "added from pay" }, reload(host))
    assert.equal(1, effects(host:restart()))
    handle(host, "other", "first")
    assert.equal(2, count(host, "first"))
  end)
end)

describe("two listeners' files", function()
  it("can be swapped, even on one topic", function()
    local a, b = payer("/topic/t", { tag = "a" }), payer("/topic/t", { tag = "b" })
    local host = Host.start({ listeners = { a = a, b = b } })
    host:json({ "pause", "a" })
    host:send("/topic/t", "first")
    host:eventually(function() return count(host, "first") == 1 end)
    host:write_listener("a", b)
    host:write_listener("b", a)
    assert.same({ a = "replaced from b", b = "replaced from a" }, reload(host))
    assert.same({ "running", "paused" }, { host:listener("a").state, host:listener("b").state })
    host:json({ "resume", "b" })
    host:eventually(function() assert.same({ "b", "a" }, host:column("SELECT tag FROM seen")) end)
  end)

  it("are refused if they are swapped and edited, and the old versions go on", function()
    local host = paid({ other = payer("other") })
    host:write_listener("pay", payer("other", { tag = "two" }))
    host:write_listener("other", payer("pay", { tag = "two" }))
    local results = reload(host)
    contains(results.pay, 'identity = "pay"')
    contains(results.other, 'identity = "pay"')
    assert.equal(1, effects(host))
  end)

  it("are refused if one is moved over the other, and both have state", function()
    local host = paid()
    host:json({ "pause", "pay" })
    host:write_listener("next", payer("pay", { tag = "two" }))
    host:reload()
    handle(host, "pay", "second")
    replace(host, "next", "pay", payer("pay", { tag = "two" }))
    contains(reload(host).pay, 'identity = "next" or identity = "pay"')
  end)

  it("cannot be an original with once keys and its copy, unless the copy has an identity", function()
    local host = paid()
    host:write_listener("copy", payer("pay"))
    contains(reload(host).copy, "is a copy of listeners/pay.lua, which has once keys")
    host:stop()
    host:write_listener("pay", "broken")
    start_unready(host)
    contains(host:listener("copy").loadError, "is a copy of listeners/pay.lua")
    host:write_listener("pay", payer("pay"))
    host:write_listener("copy", payer("pay", { fields = "identity = 'copy'," }))
    assert.same({ copy = "added", pay = "added" }, reload(host))
    host:json({ "pause", "copy" })
    assert.equal(1, effects(host))
    host:write_listener("copy", payer("pay", { fields = "identity = 'pay'," }))
    contains(reload(host).copy, "identity: pay is taken by listeners/pay.lua")
  end)
end)

describe("listeners that are renamed, swapped and edited at random", function()
  it("never repeat an effect, and never start with a stranger's keys", function()
    math.randomseed(scale.seed)
    local NAMES, cast = { "a", "b", "c", "d", "e", "f" }, {}
    for index = 1, 3 do
      cast[index] = { queue = "q" .. index, name = NAMES[index], first = NAMES[index], edits = 0 }
    end
    local host = Host.new()
    local function write()
      for _, name in ipairs(NAMES) do
        os.remove(("%s/%s.lua"):format(host.listeners_dir, name))
      end
      for _, each in ipairs(cast) do
        local fields = each.declares and ("identity = %q,"):format(each.first)
        host:write_listener(each.name, payer(each.queue, { fields = fields }) .. " -- " .. each.edits)
      end
    end
    local function change(each)
      local name = NAMES[math.random(#NAMES)]
      for _, other in ipairs(cast) do
        if other.name == name then other.name = each.name end
      end
      each.name, each.edits, each.declares = name, each.edits + (math.random(3) == 1 and 1 or 0), false
    end
    write()
    host:restart()
    for round = 1, scale.pick(12, 200) do
      -- Each takes the last round's key again, and then this round's, which all of them share.
      for _, each in ipairs(cast) do
        host:send_all({ { each.queue, tostring(math.max(1, round - 1)) }, { each.queue, tostring(round) } })
        await_empty(host, each.queue)
      end
      assert.equal(3 * round, host:value("SELECT count(*) FROM seen"))
      for _ = 1, math.random(2) do
        change(cast[math.random(#cast)])
      end
      write()
      local foreseen = check(host).status
      if round % 5 == 0 then
        host:stop()
        host:launch():await_start()
      end
      assert.equal(foreseen, host:command({ "reload" }).status)
      if foreseen ~= 0 then
        for _, each in ipairs(cast) do
          each.declares = true
        end
        write()
        program.output(host:command({ "reload" }))
      end
    end
  end)
end)

describe("a new listener", function()
  it("starts at once on another destination, or after one that left nothing", function()
    local host = paid({ plain = recorder("plain") })
    replace(host, "pay", "refund", payer("refund"))
    replace(host, "plain", "fancy", recorder("plain", { tag = "'two'" }))
    contains(host:reload(), "the listener pay is gone and has left once keys")
    assert.equal("two", program.probe(host, "plain"))
    handle(host, "refund", "first")
    assert.equal(2, count(host, "first"))
  end)

  it("starts afresh once the old one is forgotten", function()
    local host = paid()
    program.refused(host:command({ "forget", "pay" }), 1, "the listener pay is not gone")
    host:json({ "pause", "pay" })
    replace(host, "pay", "audit", payer("pay", { tag = "two" }))
    contains(reload(host).audit, "moonbean forget pay")
    host:query([[WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 10500)
      INSERT INTO moonbean_once SELECT 'pay', i, NULL FROM n]])
    assert.equal("forgot pay and its 10501 once keys\n", program.output(host:command({ "forget", "pay" })))
    program.refused(host:command({ "forget", "pay" }), 1, "nothing is kept for a listener named pay")
    lacks(host:restart().process:stderr(), "is gone")
    assert.equal(2, effects(host))
  end)
end)

describe("a database with no record of its listeners", function()
  local function unrecord(host)
    host:stop()
    host:query("DELETE FROM moonbean_values WHERE key = 'listeners'")
  end

  it("serves them by their names, and refuses only one that may own what is left over", function()
    local host = paid({ plain = recorder("plain"), keyed = payer("keyed"), news = recorder("/topic/t") })
    handle(host, "plain", "a")
    handle(host, "keyed", "b")
    unrecord(host)
    replace(host, "pay", "payments", payer("pay"))
    replace(host, "news", "bulletin", recorder("/topic/t"))
    program.refused(check(host), 1, "may be the listener pay")
    start_unready(host)
    assert.same({ "running", "running" }, { host:listener("plain").state, host:listener("keyed").state })
    contains(reload(host).payments, "may be the listener pay, which has left once keys")
    contains(reload(host).bulletin, "may be the listener news, which has left a durable subscription")
    host:write_listener("payments", payer("pay", { fields = "identity = 'pay'," }))
    host:json({ "unsubscribe", "news" })
    assert.equal(1, effects(host:restart()))
  end)

  it("keeps the order of a strict listener whose name it never knew", function()
    local source = recorder("q", {
      activation = "maxSession = 1, redeliveryDelay = '1h'",
      before = "assert(message.body ~= 'bad')",
    })
    local host = Host.start({ listeners = { old = source } })
    host:send_all({ { "q", "bad" }, { "q", "behind" } })
    host:eventually(function() return host:destination("q").retrying == 1 end)
    unrecord(host)
    replace(host, "old", "new", source)
    host:restart():restart()
    assert.equal(2, host:depth("q"))
    host:json({ "purge", "q", "--limit", "1" })
    host:eventually(function() return count(host, "behind") == 1 end)
  end)
end)
