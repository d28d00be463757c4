-- Runs outside.py on a host's database, from when it is first needed.
local system = require("spec.support.system")
local uv = require("luv")
local wire = require("spec.torture.wire")

local Outside = {}
Outside.__index = Outside

--- Its `dir` is where it takes orders for faulty_disk.c, should the `wrapper` load that. It may race
--- itself only beside a host that `stays_up`.
function Outside.new(host, wrapper, stays_up)
  return setmetatable({ host = host, wrapper = wrapper or {}, dir = system.temporary_directory(),
    number = system.free_port(), manner = stays_up and "free" or "turns" }, Outside)
end

function Outside:port()
  if not self.process then
    local argv = { "/usr/bin/python3", "-S", uv.cwd() .. "/spec/torture/outside.py", self.host.db, self.number,
      self.manner }
    self.process = system.spawn(table.move(argv, 1, #argv, #self.wrapper + 1, { unpack(self.wrapper) }),
      { cwd = self.dir })
  end
  assert(self.process:running(), "outside.py has ended")
  return self.number
end

function Outside:kill()
  if self.process then self.process:kill() end
  self.process = nil
end

--- Starts a line of SQL. Returns a function that is false until that is over, and then gives the answer.
function Outside:start(sql)
  local answer
  local channel = wire.open(self:port(), {
    greeting = sql .. "\n",
    answer = function(_, input) answer = input:match("^(.-)\n") end,
  })
  return function()
    if channel and channel.poll() and not answer then return false end
    if channel then channel.close() end
    return answer or "no answer"
  end
end

return Outside
