-- A careful producer on one of ways.lua, with its own record of what it was told. It numbers its
-- messages and sends them in units: a request, a transaction or a file.
--
--   confirmed   must take effect once
--   refused     must not take effect. Half are given up, and half sent again under the same dedup id
--   no answer   is in doubt, and is sent again under the same dedup id until it is confirmed
local system = require("spec.support.system")

local Client = {}
Client.__index = Client

local GROUPS = 5
local RECONNECT_SECONDS, BURST_SECONDS = 0.01, 0.05

--- Fields: `units`, which is the record; `confirmed`, in messages; `refusals`, a count for each code;
--- `refusal`, the last one's text; and `longest_wait` for an answer, in seconds.
function Client.new(scenario, name, way)
  return setmetatable({
    scenario = scenario, name = name, way = way,
    units = {}, unsent = {}, unanswered = {}, refusals = {},
    numbered = 0, confirmed = 0, longest_wait = 0, connect_at = 0, send_at = 0,
  }, Client)
end

function Client:new_unit()
  local id, count = #self.units + 1, math.random(self.way.batch or 1)
  self.units[id] = {
    id = id,
    key = self.name .. "-" .. id,
    group = self.name .. id % GROUPS,
    first = self.numbered + 1,
    last = self.numbered + count,
    abort = self.way.aborts and math.random(7) == 1,
    life = self.scenario.life,
    sends = 0,
  }
  self.numbered = self.numbered + count
  return self.units[id]
end

function Client:bodies(unit)
  local bodies = {}
  for n = unit.first, unit.last do
    local padding = (" "):rep(self.scenario.padding + (n % 97 == 0 and 9000 or n % 200))
    bodies[#bodies + 1] = ('{"source":"%s","n":%d,"group":"%s"%s}'):format(self.name, n, unit.group, padding)
  end
  return bodies
end

function Client:send_again(unit)
  table.insert(self.unsent, unit)
  table.sort(self.unsent, function(a, b) return a.id < b.id end)
end

local function take_answered(self, id)
  for index, unit in ipairs(self.unanswered) do
    if unit.id == (id or unit.id) then
      self.longest_wait = math.max(self.longest_wait, system.now() - unit.sent_at)
      return table.remove(self.unanswered, index)
    end
  end
  error(("%s got an answer for %s, which it does not await"):format(self.name, id))
end

--- These three take a unit's id, or nil for the oldest that has no answer.
function Client:confirm(id)
  local unit = take_answered(self, id)
  unit.fate = unit.abort and "refused" or "confirmed"
  self.confirmed = self.confirmed + (unit.abort and 0 or unit.last - unit.first + 1)
end

function Client:refuse(id, code, text)
  local unit = take_answered(self, id)
  self.refusals[code], self.refusal = (self.refusals[code] or 0) + 1, text
  if unit.doubted or math.random(2) == 1 then self:send_again(unit) else unit.fate = "refused" end
end

function Client:doubt(id)
  local unit = take_answered(self, id)
  unit.doubted = true
  self:send_again(unit)
end

--- Forgets that the units from this id on were confirmed, as a producer must after a restore.
function Client:doubt_from(id)
  for index = id, #self.units do
    local unit = self.units[index]
    if unit.fate == "confirmed" then
      unit.fate, unit.doubted = nil, true
      self:send_again(unit)
    end
  end
end

function Client:disconnect()
  if self.channel and self.channel.close then self.channel.close() end
  self.channel, self.connect_at = nil, system.now() + RECONNECT_SECONDS
  while self.unanswered[1] do
    self:doubt()
  end
end

--- Takes in the answers that have come, and sends what is due. Only `producing` makes new units.
function Client:step(producing)
  local now = system.now()
  if self.channel and self.channel.poll and not self.channel.poll() then self:disconnect() end
  if not self.channel and now >= self.connect_at then
    self.channel, self.connect_at = self.way.open(self), now + RECONNECT_SECONDS
  end
  while self.channel and #self.unanswered < (self.way.window or 1) and now >= self.send_at do
    local unit = table.remove(self.unsent, 1) or producing and self:new_unit()
    if not unit then break end
    unit.sends, unit.sent_at = unit.sends + 1, now
    table.insert(self.unanswered, unit)
    self.channel.send(unit, self:bodies(unit))
    self.send_at = math.max(self.send_at, now - BURST_SECONDS) + math.random() * 2 * self.way.pause
  end
end

--- Whether every unit has its fate.
function Client:settled()
  return not self.unsent[1] and not self.unanswered[1]
end

return Client
