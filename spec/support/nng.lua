-- Requests to the NNG port: through nngcat, or on a bare socket for what nngcat would never do.
local stomp = require("spec.support.stomp")
local system = require("spec.support.system")

local nng = {}

--- Sends `text` with nngcat, and returns the reply frame; or nil and nngcat's errors.
function nng.request(url, text, ...)
  local path = system.write(system.temporary_directory() .. "/request", text)
  local result = system.run({
    "nngcat", "--req", "--dial", url, "--raw", "--recv-timeout", "20", "--file", path, ...
  })
  return stomp.parse(result.stdout), result.stderr
end

local function big_endian(number, width)
  local digits = {}
  for place = width, 1, -1 do
    digits[place], number = string.char(number % 256), math.floor(number / 256)
  end
  return table.concat(digits)
end

local Connection = {}
Connection.__index = Connection

--- A connection that has exchanged the greetings of REQ and REP; or nil if the host hung up.
function nng.connect(host)
  local socket = stomp.open(host.nng_port).socket
  socket:settimeout(30)
  socket:send("\0SP\0\0\x30\0\0")
  if socket:receive(8) ~= "\0SP\0\0\x31\0\0" then return nil end
  return setmetatable({ socket = socket, requests = 0 }, Connection)
end

--- `length` is what the request claims to hold, if not all of it is to be sent.
function Connection:write(text, length)
  self.requests = self.requests + 1
  return self.socket:send(big_endian(4 + (length or #text), 8) .. big_endian(2 ^ 31 + self.requests, 4) .. text)
end

--- The next reply frame, or nil and "closed".
function Connection:read()
  local prefix, problem = self.socket:receive(8)
  if not prefix then return nil, problem == "timeout" and problem or "closed" end
  local length = 0
  for place = 1, 8 do
    length = length * 256 + prefix:byte(place)
  end
  return (stomp.parse(assert(self.socket:receive(length)), 5))
end

function Connection:request(text)
  self:write(text)
  return self:read()
end

return nng
