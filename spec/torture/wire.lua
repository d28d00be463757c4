-- A client's channel on a loopback socket, which never blocks.
local socket = require("socket")

local wire = {}

--- Returns nil if nothing listens. The protocol has:
---   greeting                          what is sent first
---   request(unit, bodies)             the bytes for a unit
---   answer(client, input, position)   tells the client of one answer and returns where the next starts, or nil
function wire.open(port, protocol, client)
  local connection = socket.connect("127.0.0.1", port)
  if not connection then return nil end
  connection:settimeout(0)
  connection:setoption("tcp-nodelay", true)
  local channel, input, output = {}, "", protocol.greeting or ""

  local function flush()
    local sent, _, partly = connection:send(output)
    output = output:sub((sent or partly) + 1)
  end

  function channel.send(unit, bodies)
    output = output .. protocol.request(unit, bodies)
    flush()
  end

  -- Answers count even if their host has since died.
  function channel.poll()
    local text, problem, partial = connection:receive(1e6)
    input = input .. (text or partial)
    local position = 1
    while position <= #input do
      local after = protocol.answer(client, input, position)
      if not after then break end
      position = after
    end
    input = input:sub(position)
    if output ~= "" then flush() end
    return not problem or problem == "timeout"
  end

  function channel.close()
    connection:close()
  end

  return channel
end

local function word(number)
  return string.char(bit.rshift(number, 24), bit.band(bit.rshift(number, 16), 255),
    bit.band(bit.rshift(number, 8), 255), bit.band(number, 255))
end

local function read_word(text, position)
  local a, b, c, d = text:byte(position, position + 3)
  return ((a * 256 + b) * 256 + c) * 256 + d
end

local REQUEST_BIT = 2 ^ 31

--- `protocol` is NNG's number for the kind of socket.
function wire.nng_greeting(protocol)
  return "\0SP\0\0" .. string.char(protocol) .. "\0\0"
end

--- Only a request has an `id`.
function wire.nng_message(text, id)
  text = (id and word(REQUEST_BIT + id) or "") .. text
  return word(0) .. word(#text) .. text
end

--- Returns the position after a greeting or a whole reply, and then a reply's id and text.
function wire.nng_reply(input, position)
  if #input < position + 7 then return nil end
  if input:sub(position, position + 2) == "\0SP" then return position + 8 end
  local after = position + 8 + read_word(input, position + 4)
  if after > #input + 1 then return nil end
  return after, read_word(input, position + 8) - REQUEST_BIT, input:sub(position + 12, after - 1)
end

return wire
