-- Random timers, steps and once keys, with failures, reloads and restarts, checked against a model.
-- MOONBEAN_SEED picks another history, and MOONBEAN_ROUNDS a longer one.
local data_sources = require("spec.flow.data_sources")
local listeners = require("spec.support.listeners")
local recorder = require("spec.support.recorder")
local system = require("spec.support.system")

local SEED = tonumber(os.getenv("MOONBEAN_SEED")) or 1
local ROUNDS = tonumber(os.getenv("MOONBEAN_ROUNDS")) or 3

local TABLES = [[migrations = { log = "CREATE TABLE log (what TEXT, n INTEGER)" }]]

-- Each command's step draws a token, and every result that the step returns goes to a file.
local COMMANDS = [[
  local command = message:json()
  if command.step then
    local token = ctx:step("draw", function() return math.random(2 ^ 30) end)
    local file = assert(io.open("tokens", "a"))
    file:write(command.n, " ", token, "\n")
    file:close()
  end
  for _, op in ipairs(command.ops) do
    if op.kind == "schedule" then ctx:schedule(op.key, op.delay, "bell", tostring(op.n)) end
    if op.kind == "cancel" then ctx:cancel(op.key) end
    if op.kind == "forget" then ctx:forget(op.key) end
    if op.kind == "once" and ctx:once(op.key) then ctx.db:exec("INSERT INTO log VALUES ('first', ?)", op.n) end
  end
  if command.rejects then ctx:reject("as it was told") end
  assert(message.deliveryCount > command.failures, "a failure that it was told to have")]]

-- `bell` is paused while a round's commands run, so the timers that fall due wait behind a backlog.
local function scripts(version)
  return {
    commands = listeners.script({ destinationLookup = "commands", maxSession = 1, redeliveryDelay = 1,
      redeliveryMultiplier = 1, timeout = 30000 + version }, COMMANDS, TABLES),
    bell = listeners.script({ destinationLookup = "bell", deliveryActive = false },
      [[ctx.db:exec("INSERT INTO log VALUES ('rung', ?)", tonumber(message.body))]], TABLES),
  }
end

local Model = {}
Model.__index = Model

function Model.new()
  return setmetatable({ serial = 0, timers = {}, keys = {}, first = {}, rung = {}, letters = {} }, Model)
end

local KINDS = { "schedule", "schedule", "schedule", "cancel", "once", "once", "forget" }
local DISTANT = 3600000

function Model:random_command()
  local command = { ops = {}, step = math.random(4) == 1, rejects = math.random(12) == 1,
    failures = math.random(15) == 1 and math.random(2) or 0 }
  for index = 1, math.random(4) do
    self.serial = self.serial + 1
    command.ops[index] = { kind = KINDS[math.random(#KINDS)], key = "k" .. math.random(60), n = self.serial,
      delay = math.random(4) == 1 and DISTANT or math.random(0, 20) }
  end
  command.n = self.serial
  return command
end

function Model:apply(command)
  if command.rejects then return table.insert(self.letters, command) end
  for _, op in ipairs(command.ops) do
    if op.kind == "schedule" or op.kind == "cancel" then
      self.timers[op.key] = op.kind == "schedule" and op or nil
    else
      if op.kind == "once" and not self.keys[op.key] then table.insert(self.first, op.n) end
      self.keys[op.key] = op.kind == "once"
    end
  end
end

-- Returns how many timers are left.
function Model:ring()
  local left = 0
  for key, timer in pairs(self.timers) do
    if timer.delay == DISTANT then left = left + 1 else self.rung[#self.rung + 1], self.timers[key] = timer.n, nil end
  end
  table.sort(self.rung)
  return left
end

function Model:steps_kept()
  local count = 0
  for _, command in ipairs(self.letters) do
    count = count + (command.step and 1 or 0)
  end
  return count
end

local function disturb(host, model)
  local roll = math.random(10)
  if roll <= 3 then host:kill() end
  if roll <= 4 then
    host:restart()
  elseif roll <= 6 then
    host:write_listener("commands", scripts(model.serial).commands)
    host:reload()
  end
end

local function check(host, model)
  local function logged(what)
    return host.data:column(("SELECT n FROM log WHERE what = '%s' ORDER BY n"):format(what))
  end
  local left = model:ring()
  host:eventually(function()
    assert.same(model.rung, logged("rung"))
    local status = host:status()
    assert.same({ left, model:steps_kept(), 0 }, { status.timers.waiting, status.steps.kept, host:depth("bell") })
  end)
  assert.same(model.rung, logged("rung"))
  assert.same(model.first, logged("first"))
  local tokens = {}
  for n, token in system.read(host.dir .. "/tokens"):gmatch("(%d+) (%d+)\n") do
    tokens[n] = tokens[n] or token
    assert.equal(tokens[n], token, "the step of command " .. n .. " gave two results")
  end
end

describe("a random history of timers, steps and once keys #concurrent", function()
  data_sources.each(function(source)
    it("ends as the model says, with seed " .. SEED, function()
      math.randomseed(SEED)
      local model, host = Model.new(), source.start(scripts(0), { files = { tokens = "" } })
      local function await_commands()
        host:eventually(function() return host:depth("commands") == 0 end, 60)
      end
      for _ = 1, ROUNDS do
        for _ = 1, 3 do
          local sends = {}
          for index = 1, math.random(60) do
            sends[index] = { "commands", model:random_command() }
            model:apply(sends[index][2])
          end
          host:send_all(sends)
          disturb(host, model)
        end
        await_commands()
        -- A retried letter is rejected again, and keeps its step.
        local action = model.letters[1] and (math.random(3) == 1 and "drop" or "retry")
        if action then recorder.api(host, "dlq/" .. action, { all = true }) end
        if action == "drop" then model.letters = {} end
        await_commands()
        recorder.api(host, "resume", { listener = "bell" })
        disturb(host, model)
        check(host, model)
        recorder.api(host, "pause", { listener = "bell" })
      end
    end)
  end)
end)
