-- A STOMP producer that behaves as a careful one should: it numbers its messages, pipelines them,
-- and after any break sends the unconfirmed ones again under the same dedup ids.
local socket = require("socket")
local system = require("spec.support.system")

local Producer = {}
Producer.__index = Producer

local WINDOW = 200

--- `describe(n)` returns more header lines, and the body. Fields: `sent` (the highest number that
--- was ever sent), `confirmed`, and `refusal` (the last ERROR frame).
function Producer.new(host, describe)
  local self = setmetatable({ host = host, describe = describe, sent = 0, confirmed = 0 }, Producer)
  system.defer(function() self:disconnect() end)
  return self
end

function Producer:disconnect()
  if self.connection then self.connection:close() end
  self.connection = nil
end

function Producer:connect()
  self.connection = socket.connect("127.0.0.1", self.host.stomp_port)
  if not self.connection then return end
  self.connection:settimeout(0)
  self.connection:setoption("tcp-nodelay", true)
  self.input, self.output, self.position = "", "CONNECT\naccept-version:1.2\n\n\0", self.confirmed
end

function Producer:write(count, last)
  local frames = { self.output }
  for n = self.position + 1, math.min(self.position + count, self.confirmed + WINDOW, last) do
    frames[#frames + 1] = ("SEND\nreceipt:%d\ndedup-id:%d\n%s\n%s\0"):format(n, n, self.describe(n))
    self.position, self.sent = n, math.max(self.sent, n)
  end
  local text = table.concat(frames)
  local sent, _, partly = self.connection:send(text)
  self.output = text:sub((sent or partly) + 1)
end

--- Takes in the replies that have come, even from a host that has since died.
function Producer:read()
  if not self.connection then return end
  local text, problem, partial = self.connection:receive(1e6)
  self.input = (self.input .. (text or partial)):gsub("\n*(%Z*)%z", function(frame)
    local n = tonumber(frame:match("^RECEIPT\n.-receipt%-id:(%d+)"))
    assert(not n or n == self.confirmed + 1, "a receipt is out of order")
    self.confirmed = n or self.confirmed
    self.refusal = frame:find("^ERROR") and frame or self.refusal
    return ""
  end)
  if problem and problem ~= "timeout" then self:disconnect() end
end

--- About a millisecond of work, which sends no number past `last`.
function Producer:step(last)
  if not self.connection then self:connect() end
  if self.connection then self:write(math.random(0, 10), last or math.huge) end
  system.sleep(0.001)
  self:read()
end

--- Produces until `done` returns true.
function Producer:run_until(done, last)
  local deadline = system.now() + 60
  while not done() do
    self:step(last)
    if system.now() > deadline then
      error(("stuck at %d of %d: %s\n%s"):format(self.confirmed, self.sent, self.refusal, self.host:log():sub(-3000)))
    end
  end
end

function Producer:run_for(seconds)
  local deadline = system.now() + seconds
  self:run_until(function() return system.now() >= deadline end)
end

--- Produces until this many more messages are confirmed.
function Producer:confirm(count)
  local goal = self.confirmed + count
  self:run_until(function() return self.confirmed >= goal end)
end

--- Gets everything that was ever sent confirmed.
function Producer:finish()
  self:run_until(function() return self.confirmed == self.sent end, self.sent)
end

return Producer
