-- Random sends, failures, holds, reloads and restarts, checked against a model of what each listener
-- must end up having done. MOONBEAN_SEED picks another history, and MOONBEAN_ROUNDS a longer one.
local Host = require("spec.support.host")
local recorder = require("spec.support.recorder")

local FIRST_SEED = tonumber(os.getenv("MOONBEAN_SEED")) or 1
local ROUNDS = tonumber(os.getenv("MOONBEAN_ROUNDS")) or 4
local REGIONS = { "EU", "US", "APAC" }
local MAX_DELIVERIES = 6
local RATES = { "500/s", "2000/s", "600000/m" }
-- A probe costs no attempt, so these listeners' messages fail by chance, and not by their count.
local HAS_BREAKER = { guarded = true, paced = true, metered = true }
-- Each has a listener of its name, which takes all its messages.
local QUEUES = { "strict", "grouped", "keyed", "guarded", "paced", "batched", "sorted", "metered" }
local IS_STRICT, HAS_STRICT_KEYS = { strict = true, paced = true }, { keyed = true, metered = true }

local function pick(list)
  return list[math.random(#list)]
end

local function chance(percent)
  return math.random(100) <= percent
end

local Model = {}
Model.__index = Model

-- `strict` is paused while a round's messages are sent, so that its whole order is known.
function Model.new()
  local waiting, handled = {}, {}
  for _, name in ipairs({ "picky", "everything", "regional", unpack(QUEUES) }) do
    waiting[name], handled[name] = {}, {}
  end
  return setmetatable({
    serial = 0,
    picky_region = "EU",
    subscriber_region = "US",
    waiting = waiting,
    handled = handled,
    dead = {},
    expired = 0,
    dedup = {},
    regions = {},
  }, Model)
end

function Model:listeners()
  local activations = {
    strict = { destinationLookup = "strict", maxSession = 1, deliveryActive = false },
    grouped = { destinationLookup = "grouped" },
    picky = { destinationLookup = "picky", messageSelector = ("region = '%s'"):format(self.picky_region) },
    keyed = { destinationLookup = "keyed", limitKey = "region", maxSessionPerKey = 1, rateLimit = pick(RATES) },
    guarded = { destinationLookup = "guarded", limitKey = "region", maxSessionPerKey = math.random(3),
      rateLimit = chance(50) and pick(RATES) or nil, circuitBreaker = { failures = 2, pause = "5ms" } },
    paced = { destinationLookup = "paced", maxSession = 1, rateLimit = pick(RATES), rateBurst = math.random(5),
      circuitBreaker = { failures = 2, pause = "5ms" } },
    batched = { destinationLookup = "batched", batchSize = 16, batchWait = 2 },
    sorted = { destinationLookup = "sorted", batchSize = 16, batchWait = 2, batchKey = "region" },
    metered = { destinationLookup = "metered", batchSize = 4, limitKey = "region", maxSessionPerKey = 1,
      rateLimit = pick(RATES), circuitBreaker = { failures = 3, pause = "5ms" } },
    everything = { destinationLookup = "/topic/news.#" },
    regional = { destinationLookup = "/topic/news.*",
      messageSelector = ("region = '%s'"):format(self.subscriber_region) },
  }
  for name, activation in pairs(activations) do
    activation.maxDeliveries, activation.deadLetterQueue, activation.redeliveryDelay = MAX_DELIVERIES, "dead", 2
    if HAS_BREAKER[name] then activation.maxDeliveries = 1000 end
    activation.timeout = 30000 + self.serial -- so that every reload replaces it
  end
  return recorder.listeners(activations)
end

function Model:random_send()
  self.serial = self.serial + 1
  local destination = pick({ "grouped", "picky", "/topic/news.a", "/topic/news.a.b", unpack(QUEUES) })
  local headers = {
    region = pick(REGIONS),
    priority = destination == "strict" and math.random(3, 5) or nil,
    JMSXGroupID = destination ~= "strict" and chance(80) and "g" .. math.random(6) or nil,
    fail = chance(1) and 99 or chance(6) and math.random(2) or nil,
    undo = chance(2) and 1 or nil,
    busy = chance(4) and 0.5 or nil,
    reject = chance(2) and "rejected" or nil,
    sleep = chance(3) and math.random(3) or nil,
    expires = destination == "grouped" and chance(3) and 1 or nil,
    ["dedup-id"] = chance(15) and "d" .. math.random(60) or nil,
  }
  if HAS_STRICT_KEYS[destination] then headers.JMSXGroupID = nil end
  if HAS_BREAKER[destination] then headers.flaky, headers.fail, headers.undo = chance(30) and 0.5 or nil, nil, nil end
  if destination == "grouped" and not headers.JMSXGroupID and not headers.expires then
    headers.delay = math.random(0, 30)
  end
  return { destination, tostring(self.serial), headers }
end

function Model:accept(destination, body, headers)
  local key = headers["dedup-id"] and destination .. " " .. headers["dedup-id"]
  if self.dedup[key] then return end
  if key then self.dedup[key] = true end
  local message = { n = tonumber(body), headers = headers }
  self.regions[message.n] = headers.region
  if headers.expires then
    self.expired = self.expired + 1
  elseif self.waiting[destination] then
    table.insert(self.waiting[destination], message)
  else
    table.insert(self.waiting.everything, message)
    if destination == "/topic/news.a" and headers.region == self.subscriber_region then
      table.insert(self.waiting.regional, message)
    end
  end
end

function Model:drain()
  table.sort(self.waiting.strict, function(a, b)
    if a.headers.priority ~= b.headers.priority then return a.headers.priority > b.headers.priority end
    return a.n < b.n
  end)
  for name, messages in pairs(self.waiting) do
    self.waiting[name] = {}
    for _, message in ipairs(messages) do
      local headers = message.headers
      if name == "picky" and headers.region ~= self.picky_region then
        table.insert(self.waiting.picky, message)
      elseif headers.reject or (headers.fail or 0) >= MAX_DELIVERIES then
        table.insert(self.dead, name .. " " .. message.n)
      else
        table.insert(self.handled[name], { n = message.n, group = headers.JMSXGroupID })
      end
    end
  end
end

-- What order promises: the sequence of each group, strict key and strict listener. The rest is a set.
function Model:sequences(name, entries)
  local by_group = { loose = {} }
  for _, entry in ipairs(entries) do
    local group = IS_STRICT[name] and "all" or HAS_STRICT_KEYS[name] and self.regions[entry.n] or entry.group or "loose"
    by_group[group] = by_group[group] or {}
    table.insert(by_group[group], entry.n)
  end
  table.sort(by_group.loose)
  return by_group
end

function Model:check(host)
  for _, name in ipairs({ "/subscription/everything", "/subscription/regional", unpack(QUEUES) }) do
    recorder.await_status(host, name, { depth = 0, retrying = 0, delayed = 0, inFlight = 0 })
  end
  recorder.await_status(host, "picky", { depth = #self.waiting.picky, unmatched = #self.waiting.picky })
  assert.equal(self.expired, host:destination("grouped").expired)
  for name, expected in pairs(self.handled) do
    local rows = host:query(
      ("SELECT body + 0 n, grp 'group' FROM seen WHERE listener = '%s' ORDER BY seen.n"):format(name))
    assert.same(self:sequences(name, expected), self:sequences(name, rows), name)
  end
  local dead, page = {}, {}
  repeat
    page = recorder.api(host, "browse", { destination = "dead", cursor = page.cursor })
    for _, message in ipairs(page.messages) do
      dead[#dead + 1] = message.properties.deadLetterListener .. " " .. message.body
    end
  until not page.cursor
  table.sort(dead)
  table.sort(self.dead)
  assert.same(self.dead, dead)
end

local function reload(host, model)
  for name, source in pairs(model:listeners()) do
    host:write_listener(name, source)
  end
  host:reload()
end

local function disturb(host, model)
  local roll = math.random(10)
  if roll <= 2 then
    host:kill()
    host:restart()
  elseif roll == 3 then
    host:restart()
  elseif roll <= 6 then
    model.subscriber_region = pick(REGIONS)
    reload(host, model)
  elseif roll <= 8 then
    for _, name in ipairs(QUEUES) do
      recorder.api(host, "retry-now", { destination = name })
    end
  end
end

describe("a random history #concurrent", function()
  for seed = FIRST_SEED, FIRST_SEED + 1 do
    it("ends as the model says, with seed " .. seed, function()
      math.randomseed(seed)
      local model = Model.new()
      local host = Host.start({ listeners = model:listeners(), config = { destinations = { dead = {} } } })
      for _ = 1, ROUNDS do
        for _ = 1, 4 do
          local sends = {}
          for index = 1, math.random(500) do
            sends[index] = model:random_send()
            model:accept(unpack(sends[index]))
          end
          host:send_all(sends)
          disturb(host, model)
        end
        recorder.api(host, "resume", { listener = "strict" })
        disturb(host, model)
        model:drain()
        model:check(host)
        recorder.api(host, "pause", { listener = "strict" })
        model.picky_region = pick(REGIONS)
        reload(host, model)
      end
    end)
  end
end)
