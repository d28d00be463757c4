-- Limits against a real API, in real time.
local Host = require("spec.support.host")
local pretty = require("pl.pretty")
local scale = require("spec.torture.scale")
local system = require("spec.support.system")

local SOURCE = [[return {
  activationConfig = %s,
  onMessage = function(message, ctx)
    local reply = assert(ctx.http:request({ url = %q, method = "POST", body = message.body }))
    if reply.status == 429 then return ctx:backOff(reply.headers["retry-after"]) end
    assert(reply.status == 200, "the API is down")
  end,
}]]

--- Returns the host, the path of the file that takes the API down, and a function that lists the
--- times of the requests that got a status.
local function start(activation)
  local down = system.temporary_directory() .. "/down"
  local api = system.spawn({ "/usr/bin/python3", "spec/torture/strict_api.py", down })
  local port = system.eventually(function() return api:stdout():match("^(%d+)\n") end)
  activation.destinationLookup, activation.rateLimit = "orders", "10/s"
  local source = SOURCE:format(pretty.write(activation), "http://127.0.0.1:" .. port)
  return Host.start({ listeners = { orders = source } }), down, function(status)
    local times = {}
    for time in api:stdout():gmatch("(%S+) " .. status .. " %d+\n") do
      times[#times + 1] = tonumber(time)
    end
    return times
  end
end

local function send(host, count)
  local orders = {}
  for n = 1, count do
    orders[n] = { "orders", tostring(n) }
  end
  host:send_all(orders)
end

local function await_drained(host, count)
  host:eventually(function()
    system.sleep(0.2)
    return host:depth("orders") == 0
  end, count / 5 + 60)
  assert.equal(0, host:depth("DLQ.orders"))
end

describe("a listener that calls an API which allows 10 a second", function()
  it("draws no refusal, and uses 95% of the allowance", function()
    local count, host, _, requests = scale.pick(15, 1000), start({})
    send(host, count)
    await_drained(host, count)
    local times = requests(200)
    assert.same({ count, 0 }, { #times, #requests(429) })
    local used = (count - 1) / (times[count] - times[1]) / 10
    assert.is_true(not scale.long or used >= 0.95, used)
    scale.report("| an API that allows 10 a second | %s orders | no refusal, and %.1f%% of the allowance used |",
      scale.figure(count), 100 * used)
  end)

  it("draws none through kill -9 either", function()
    math.randomseed(scale.seed)
    local count, kills, host, _, requests = scale.pick(15, 200), scale.pick(4, 50), start({})
    send(host, count)
    for _ = 1, kills do
      system.sleep(math.random() * 0.4)
      host:kill()
      host:restart()
    end
    host:eventually(function() return host:depth("orders") == 0 end, count / 5 + 60)
    assert.equal(0, #requests(429))
    scale.report("| the same, through kill -9 | %d orders, %d kills | no refusal |", count, kills)
  end)

  it("sits out an outage with under 20 failed calls and no dead letter, and moves within a pause", function()
    local count, outage_s, pause_s = scale.pick(5, 200), scale.pick(2, 120), scale.pick(0.5, 30)
    local host, down, requests = start({ circuitBreaker = scale.pick({ failures = 3, pause = 1000 * pause_s }, {}) })
    system.write(down, "")
    send(host, count)
    system.sleep(outage_s)
    os.remove(down)
    local ended = system.now()
    await_drained(host, count)
    local failed, waited = #requests(503), requests(200)[1] - ended
    assert.is_true(failed < 20, failed)
    assert.is_true(not scale.long or waited <= pause_s + 0.1, waited)
    assert.same({ count, 0 }, { #requests(200), #requests(429) })
    scale.report("| an outage of that API, with the breaker | %d s, %d orders | %d failed calls, no dead letter, and"
      .. " moving %.1f s after its end |", outage_s, count, failed, waited)
  end)
end)
