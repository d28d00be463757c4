-- What Moonbean's own build of LuaJIT gives a listener. spec/inside/numbers_spec.lua has every conversion.
local Host = require("spec.support.host")
local listeners = require("spec.support.listeners")
local system = require("spec.support.system")

-- Neighbours that 14 digits, a double or an int64_t cannot tell apart.
local IDS = {
  "4104766822976631", "4104766822976632", "9007199254740992", "9007199254740993", "-9223372036854775808",
  "9223372036854775807", "18446744073709551614", "18446744073709551615", "100000000000000000000",
}

local function start(activation, body)
  activation.destinationLookup, activation.maxSession, activation.maxDeliveries = "pay", 1, 1
  return Host.start({ listeners = {
    pay = listeners.script(activation, body, "migrations = { paid = 'CREATE TABLE paid (key TEXT)' }"),
  } })
end

local function send_ids(host, rounds)
  local messages = {}
  for index = 1, rounds * #IDS do
    messages[index] = { "pay", ('{"id":%s}'):format(IDS[(index - 1) % #IDS + 1]) }
  end
  host:send_all(messages)
  host:eventually(function() return host:depth("pay") == 0 end)
end

describe("a long id", function()
  it("keeps its digits in every conversion, in `moonbean test`", function()
    local result = system.run({ Host.executable, "test", "spec/inside/numbers_spec.lua" }, { seconds = 300 })
    assert(result.status == 0, result.stdout .. result.stderr)
    assert.matches("[1-9]%d* successes / 0 failures / 0 errors / 0 pending", result.stdout)
  end)

  it("keeps them in `moonbean check`", function()
    local host = Host.new({ listeners = { pay = "assert(2 ^ 53 .. 1LL == '90071992547409921')\n"
      .. listeners.script({ destinationLookup = "pay" }, "") } })
    local result = host:command({ "check" })
    assert(result.status == 0, result.stdout .. result.stderr)
  end)

  for _, compiled in ipairs({ false, true }) do
    it("makes a once key of its own, with jit = " .. tostring(compiled), function()
      local host = start({ jit = compiled }, [[
        local id, key = message:json().id
        for _ = 1, 100 do key = "pay-" .. id end
        if ctx:once(key) then ctx.db:exec("INSERT INTO paid VALUES (?)", key:sub(5)) end
      ]])
      send_ids(host, 3)
      assert.same(IDS, host:column("SELECT key FROM paid ORDER BY rowid"))
      assert.equal(0, host:depth("DLQ.pay"))
    end)
  end

  it("is the same once key as its digits", function()
    local host = start({}, [[
      local id = message:json().id
      if ctx:once(id) and not ctx:once(message.body:match("[-%d]+")) then
        ctx.db:exec("INSERT INTO paid VALUES (?)", tostring(id))
      end
    ]])
    send_ids(host, 2)
    assert.same(IDS, host:column("SELECT key FROM paid ORDER BY rowid"))
  end)

  it("keeps its digits in headers, dedup ids, logs and errors", function()
    local host = start({ transactionAttribute = "NOT_SUPPORTED" }, [[
      local id = message:json().id
      ctx:send("out", { id }, { dedupId = id, correlationId = id, groupId = id })
      ctx.log:info(id, { id = id })
      print("printed", id)
      error(id)
    ]])
    send_ids(host, 2)
    local sent, dead = listeners.await(host, "out", #IDS), listeners.await(host, "DLQ.pay", 2 * #IDS)
    for index, id in ipairs(IDS) do
      assert.same({ "[" .. id .. "]", id, id }, { sent[index].body, sent[index].correlationId, sent[index].groupId })
      assert.equal(id, dead[index].properties.deadLetterReason:match("%S+$"))
      host:await_log("printed " .. id)
      host:await_log("id=" .. id)
    end
  end)

  it("is one table key whether it came from JSON, SQL or a property", function()
    local host = Host.start({ listeners = { probe = listeners.probe({ destinationLookup = "probe" }) } })
    listeners.run(host, "probe", [[
      ctx:send("probe", [=[
        local seen = { [json.decode("9007199254740993")] = "seen " }
        ctx:send("out", seen[ctx.db:value("SELECT 9007199254740993")] .. seen[message.properties.id]
          .. message.properties.wide)
      ]=], { properties = { id = 9007199254740993LL, wide = -1ULL } })]])
    assert.equal("seen seen 18446744073709551615", listeners.await(host, "out", 1)[1].body)
    assert.matches("store 18446744073709551615 as text",
      (listeners.fail(host, "probe", "ctx.db:value('SELECT ?', -1ULL)")))
  end)
end)

describe("a compiled loop", function()
  it("is stopped at its timeout, under pcall too, without restarting the host", function()
    local host = Host.start({ listeners = {
      probe = listeners.probe({ destinationLookup = "probe", jit = true, timeout = 200 }),
    } })
    for _, loop in ipairs({ "while true do end", "while true do pcall(function() while true do end end) end" }) do
      assert.matches("ran past its timeout of 200 ms$",
        (listeners.fail(host, "probe", "assert(jit.status()) " .. loop)))
    end
    assert.is_nil(host:log():find("brought down", 1, true))
  end)

  it("over pairs comes to its end, with a hook or without", function()
    local host = Host.start({ listeners = {
      probe = listeners.probe({ destinationLookup = "probe", jit = true, timeout = "10s" }),
    } })
    assert.equal(200 * 5050, listeners.run(host, "probe", [[
      local set, sum = {}, 0
      for index = 1, 100 do set["key" .. index] = index end
      for round = 1, 200 do
        if round == 100 then debug.sethook(function() end, "", 100) end
        for _, value in pairs(set) do sum = sum + value end
      end
      debug.sethook()
      return sum]]))
  end)
end)
