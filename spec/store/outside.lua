-- Drives outside.py, a program with open connections to a host's database, and slow_checkpoint.c.
local Host = require("spec.support.host")
local system = require("spec.support.system")
local uv = require("luv")

local Outside = {}
Outside.__index = Outside

Outside.slow_checkpoint = Host.executable:match("^(.*)/") .. "/spec/store/libslow_checkpoint.so"

--- Its checkpoints obey the `.hold` files in the host's directory.
function Outside.start(host)
  local orders = system.temporary_directory()
  local process = system.spawn({ "/usr/bin/python3", uv.fs_realpath("spec/store/outside.py"), host.db, orders },
    { cwd = host.dir, env = { LD_PRELOAD = Outside.slow_checkpoint } })
  return setmetatable({ orders = orders, process = process, count = 0 }, Outside)
end

--- Starts statements on the named connection.
function Outside:begin(connection, ...)
  self.count = self.count + 1
  local draft = system.write(self.orders .. "/draft", table.concat({ connection, ... }, "\n"))
  assert(os.rename(draft, ("%s/%d.sql"):format(self.orders, self.count)))
  return self
end

function Outside:wait()
  local done = ("%s/%d.done"):format(self.orders, self.count)
  system.eventually(function() return uv.fs_stat(done) or not self.process:running() end)
  assert(self.process:running(), self.process:stderr())
end

function Outside:run(connection, ...)
  self:begin(connection, ...):wait()
end

return Outside
