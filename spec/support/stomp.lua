-- A small STOMP client that shares no code with the host.
--
--   local client = stomp.connect(host)              -- or a port; then CONNECT's headers
--   client:send("orders", body, headers)            -- waits for the receipt
--   client:subscribe("orders", { ack = "client" })  -- so does this
--   local message = client:message()                -- { command, headers, body }
--   client:ack(message)
local socket = require("socket")
local system = require("spec.support.system")

local stomp = {}

local DEADLINE_SECONDS = 30
local ESCAPES = { ["\\"] = "\\\\", ["\n"] = "\\n", ["\r"] = "\\r", [":"] = "\\c" }
local MEANINGS = { ["\\"] = "\\", n = "\n", r = "\r", c = ":" }

--- The bytes of a frame. `plain` leaves headers unescaped.
function stomp.frame(command, headers, body, plain)
  local function escaped(text)
    return (plain or command == "CONNECT") and text or text:gsub("[\\\r\n:]", ESCAPES)
  end
  local lines = { command }
  for name, value in pairs(headers or {}) do
    lines[#lines + 1] = value and escaped(name) .. ":" .. escaped(tostring(value)) or nil
  end
  lines[#lines + 1] = body and "content-length:" .. #body
  return table.concat(lines, "\n") .. "\n\n" .. (body or "") .. "\0"
end

--- The frame that starts at `position`, and the position after it; or nil if it is unfinished.
function stomp.parse(text, position, plain)
  local start = text:find("[^\r\n]", position or 1)
  local head_end = start and text:find("\n\n", start, true)
  if not head_end then return nil end
  local command, lines = text:sub(start, head_end):match("^(%u+)\n(.*)$")
  local frame = { command = command, headers = {} }
  local function unescaped(part)
    return (plain or command == "CONNECTED") and part or (part:gsub("\\(.)", MEANINGS))
  end
  for name, value in lines:gmatch("([^:\n]*):([^\n]*)\n") do
    frame.headers[unescaped(name)] = frame.headers[unescaped(name)] or unescaped(value)
  end
  local length = tonumber(frame.headers["content-length"])
  local nul = length and head_end + 2 + length or text:find("\0", head_end, true)
  if not nul or nul > #text then return nil end
  assert(text:byte(nul) == 0, "the frame does not end in NUL")
  frame.body = text:sub(head_end + 2, nul - 1)
  return frame, nul + 1
end

local Client = {}
Client.__index = Client

--- A connection on which nothing has been sent. It is closed when the test ends.
function stomp.open(target)
  local connection = assert(socket.connect("127.0.0.1", tonumber(target) or target.stomp_port))
  connection:setoption("tcp-nodelay", true)
  system.defer(function() connection:close() end)
  return setmetatable({ socket = connection, input = "", position = 1, early = {}, receipts = 0 }, Client)
end

--- Raises unless the answer is CONNECTED, which is kept as `connected`. False omits a header.
function stomp.connect(target, headers)
  local client = stomp.open(target)
  local all = { ["accept-version"] = "1.2", passcode = type(target) == "table" and target.token or nil }
  for name, value in pairs(headers or {}) do
    all[name] = value
  end
  client:write("CONNECT", all)
  client.connected = client:expect("CONNECTED")
  client.plain = client.connected.headers.version == "1.0"
  return client
end

function Client:raw(text)
  self.socket:settimeout(DEADLINE_SECONDS)
  return self.socket:send(text)
end

function Client:write(command, headers, body)
  assert(self:raw(stomp.frame(command, headers, body, self.plain)))
end

local function read_frame(self, seconds)
  local deadline = system.now() + (seconds or DEADLINE_SECONDS)
  while true do
    local frame, after = stomp.parse(self.input, self.position, self.plain)
    if frame then
      self.position = after
      return frame
    end
    self.socket:settimeout(math.max(0, deadline - system.now()))
    local first, problem = self.socket:receive(1)
    if not first then return nil, problem == "timeout" and problem or "closed" end
    self.socket:settimeout(0)
    local all, _, partial = self.socket:receive(2 ^ 22)
    self.input, self.position = self.input:sub(self.position) .. first .. (all or partial), 1
  end
end

--- The next frame; or nil and "timeout" or "closed".
function Client:read(seconds)
  if self.early[1] then return table.remove(self.early, 1) end
  return read_frame(self, seconds)
end

local function check(command, frame, problem)
  if frame and frame.command == command then return frame end
  error(("expected %s, got %s"):format(command, problem or frame.command .. " " .. frame.body), 3)
end

function Client:expect(command, seconds)
  return (check(command, self:read(seconds)))
end

function Client:message(seconds)
  return (check("MESSAGE", self:read(seconds)))
end

--- The next `count` messages' bodies, and the messages.
function Client:bodies(count)
  local bodies, messages = {}, {}
  for index = 1, count do
    messages[index] = self:message()
    bodies[index] = messages[index].body
  end
  return bodies, messages
end

--- Writes a frame that asks for a receipt, and returns the RECEIPT or ERROR. Messages that come
--- first are kept for `read`.
function Client:try(command, headers, body)
  self.receipts = self.receipts + 1
  local all = { receipt = "r" .. self.receipts }
  for name, value in pairs(headers or {}) do
    all[name] = value
  end
  self:write(command, all, body)
  while true do
    local frame = assert(read_frame(self))
    if frame.command ~= "MESSAGE" then return frame end
    self.early[#self.early + 1] = frame
  end
end

--- As `try`, but raises unless it succeeds.
function Client:call(command, headers, body)
  return (check("RECEIPT", self:try(command, headers, body)))
end

local function with(headers, defaults)
  for name, value in pairs(headers or {}) do
    defaults[name] = value
  end
  return defaults
end

function Client:send(destination, body, headers)
  self:call("SEND", with(headers, { destination = destination }), body or "")
end

--- The subscription's id is the destination, unless `headers` gives one.
function Client:subscribe(destination, headers)
  self:call("SUBSCRIBE", with(headers, { destination = destination, id = destination }))
  return self
end

local function naming(message)
  local headers = message.headers
  return headers.ack and { id = headers.ack }
    or { ["message-id"] = headers["message-id"], subscription = headers.subscription }
end

function Client:ack(message, headers)
  self:call("ACK", with(headers, naming(message)))
end

function Client:nack(message, headers)
  self:call("NACK", with(headers, naming(message)))
end

function Client:disconnect()
  self:call("DISCONNECT")
  self:close()
end

--- Drops the connection without a word.
function Client:close()
  self.socket:close()
end

return stomp
