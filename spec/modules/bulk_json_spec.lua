-- In bulk, other threads scan bodies before the listener gets them. It must not be able to tell.
local Host = require("spec.support.host")
local listeners = require("spec.support.listeners")
local recorder = require("spec.support.recorder")
local system = require("spec.support.system")
local uv = require("luv")

local COUNT = 6000

local TABLE = [[migrations = { seen = "CREATE TABLE seen (n INTEGER PRIMARY KEY, name, number, agrees, valid)" }]]

local HANDLER = [[
  local json = require("moonbean.json")
  local number = tonumber(message.properties.number)
  local expected, problem = json.decode(message.body)
  while message.properties.stop and os.rename("stop", "stop") do ctx:sleep(5) end
  local agrees = true
  for _ = 1, 2 do
    local ok, actual = pcall(message.json, message)
    if expected == nil then
      agrees = agrees and not ok and actual.message:find(problem, 1, true) ~= nil
    else
      agrees = agrees and ok and json.encode(actual, { pretty = true }) == json.encode(expected, { pretty = true })
    end
  end
  ctx.db:exec("INSERT INTO seen VALUES (NULL, ?, ?, ?, ?)", NAME, number, agrees, expected ~= nil)
  if message.properties.fail and message.deliveryCount == 1 then error("once") end
]]

local LEAVES = {
  "null", "true", "false", "0", "-0", "12.5e3", "9007199254740993", "18446744073709551615", "150000000000000000000",
  '""', '"plain"', '"a\\n\\u00e9\\ud83d\\ude00\\\\"', '"żółć"', "[]", "{}",
}
local ODDITIES = {
  "", " ", "\239\187\191[1]", "[1,1e999]", "[18446744073709551617]", '"\\udc00"', "{oops", "[1] 2", '"\255"',
  ("["):rep(300) .. ("]"):rep(300), "[" .. ("1,"):rep(20000) .. "1]", '"' .. ("x"):rep(120000) .. '"',
}

local function document(depth)
  if depth == 0 or math.random(5) == 1 then return LEAVES[math.random(#LEAVES)] end
  local parts, is_object = {}, math.random(2) == 1
  for index = 1, math.random(6) do
    parts[index] = (is_object and ('"k\\t%d": '):format(math.random(9)) or "") .. document(depth - 1)
  end
  return (is_object and "{%s}" or "[%s]"):format(table.concat(parts, ", "))
end

local function messages(destination, headers_for)
  local list = {}
  for number = 1, COUNT do
    local headers = headers_for and headers_for(number) or {}
    headers.number = number
    list[number] = { destination, number % 50 == 0 and ODDITIES[number / 50 % #ODDITIES + 1] or document(3), headers }
  end
  return list
end

local function script(name, activation)
  activation.redeliveryDelay = 1
  return listeners.script(activation, HANDLER:gsub("NAME", ("%q"):format(name)), TABLE)
end

local function has_thread(host, name)
  local tasks = "/proc/" .. host.process.pid .. "/task"
  for task in uv.fs_scandir_next, assert(uv.fs_scandir(tasks)) do
    if select(2, pcall(system.read, tasks .. "/" .. task .. "/comm")) == name .. "\n" then return true end
  end
  return false
end

local function await_agreement(host, count)
  host:eventually(function() return host:value("SELECT count(*) FROM seen") >= count end, 60)
  assert.same({}, host:column("SELECT number FROM seen WHERE NOT agrees"))
  assert.equal(count, host:value("SELECT count(*) FROM (SELECT DISTINCT name, number FROM seen)"))
  assert.equal(count, host:value("SELECT count(*) FROM seen"))
  assert.equal(2, host:value("SELECT count(DISTINCT valid) FROM seen"))
end

describe("message:json() in bulk #concurrent", function()
  before_each(function() math.randomseed(7) end)

  it("agrees with json.decode on pipelined arrivals that two subscriptions share", function()
    local host = Host.start({ listeners = {
      one = script("one", { destinationLookup = "/topic/news" }),
      two = script("two", { destinationLookup = "/topic/news" }),
    } })
    local all = messages("/topic/news", function(number) return { fail = number % 97 == 0 or nil } end)
    for last = 60, COUNT, 60 do
      -- Arrivals are scanned only while others wait, and the scans last only until they are stored.
      local burst = {}
      for index = 1, 128 do
        burst[index] = { "ballast", "" }
      end
      host:send_all(table.move(all, last - 59, last, #burst + 1, burst))
      host:eventually(function()
        return host:listener("one").acknowledged + host:listener("two").acknowledged == 2 * last
      end)
    end
    await_agreement(host, 2 * COUNT)
  end)

  it("agrees with json.decode on a backlog, which keeps its order", function()
    local host = Host.start({
      listeners = { one = script("one", { destinationLookup = "work", maxSession = 1, deliveryActive = false }) },
    })
    host:send_all(messages("work", function(number)
      return { priority = number > COUNT / 2 and 9 or 4, fail = number % 997 == 0 or nil }
    end))
    host:json({ "resume", "one" })
    await_agreement(host, COUNT)
    assert.equal(0, host:value(
      ("SELECT count(*) FROM seen WHERE number != (n - 1 + %d) %% %d + 1"):format(COUNT / 2, COUNT)))
    assert.equal(uv.available_parallelism() > 1, has_thread(host, "read-ahead"))
  end)

  it("delivers nothing that is purged after it has been read ahead", function()
    local host = Host.start({
      listeners = { one = script("one", { destinationLookup = "work", maxSession = 1, deliveryActive = false }) },
      files = { stop = "" },
    })
    host:send_all(messages("work", function(number)
      return { stop = number == 1001 or nil, doomed = number > 1001 and number % 8 ~= 0 or nil }
    end))
    host:json({ "resume", "one" })
    host:eventually(function() return host:value("SELECT count(*) FROM seen") == 1000 end)
    recorder.api(host, "purge", { destination = "work", selector = "doomed IS NOT NULL" })
    os.remove(host.dir .. "/stop")
    await_agreement(host, 1001 + (COUNT - 1000) / 8)
    assert.equal(0, host:value("SELECT count(*) FROM seen WHERE number > 1001 AND number % 8 != 0"))
  end)
end)
