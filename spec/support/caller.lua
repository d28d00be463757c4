-- A listener that stands for one that calls an API. It notes every call in the file `calls`, and
-- each that commits in the table `seen`. Files in the host's directory steer it:
--   down       every call fails               wait.KEY   a call for that `tenant` backs off as it says
-- The property `sleep` makes a call block, and `fail` makes it fail while the file `broken` exists.
local assert = require("luassert")
local pretty = require("pl.pretty")
local system = require("spec.support.system")

local caller = {}

local SOURCE = [[
local function read(path)
  local file = io.open(path)
  return file and file:read("*a"), file and file:close()
end

local function note(line)
  local file = assert(io.open("calls", "a"))
  file:write(line, "\n")
  file:close()
end

return {
  activationConfig = %s,
  migrations = { seen = "CREATE TABLE seen (body TEXT, attempt INTEGER)" },
  onMessage = function(message, ctx)
    local p = message.properties
    note(message.body)
    if p.sleep then
      ctx:sleep(tonumber(p.sleep))
      note("end " .. message.body)
    end
    local wait = read("wait." .. (p.tenant or ""))
    if wait then return ctx:backOff(wait) end
    assert(not read("down") and not (p.fail and read("broken")), "the API is down")
    ctx.db:exec("INSERT INTO seen VALUES (?, ?)", message.body, message.deliveryCount)
    if p.forward then ctx:send(p.forward, message.body) end
  end,
}
]]

function caller.source(activation)
  activation.destinationLookup = activation.destinationLookup or "q"
  return SOURCE:format(pretty.write(activation))
end

--- Messages for `q`, from bodies with spaces between. A body's first letter is its `tenant`.
function caller.messages(text, headers)
  local messages = {}
  for body in text:gmatch("%S+") do
    local all = { tenant = body:match("^%a") }
    for name, value in pairs(headers or {}) do
      all[name] = value
    end
    messages[#messages + 1] = { "q", body, all }
  end
  return messages
end

function caller.calls(host)
  local lines, file = {}, io.open(host.dir .. "/calls")
  for line in file and file:lines() or function() end do
    lines[#lines + 1] = line
  end
  if file then file:close() end
  return lines
end

function caller.await_calls(host, text)
  host:eventually(function() assert.equal(text, table.concat(caller.calls(host), " ")) end)
end

--- With no content it removes the file.
function caller.switch(host, name, content)
  local path = host.dir .. "/" .. name
  if content then system.write(path .. ".new", content) end
  assert(content and os.rename(path .. ".new", path) or os.remove(path))
end

--- Waits for the listener `caller` to have these holds, such as "paused, backOff 2". Returns its status.
function caller.await_holds(host, text)
  return host:eventually(function()
    local status, list = host:listener("caller"), {}
    for index, hold in ipairs(status.holds) do
      list[index] = hold.reason .. (hold.keys and " " .. hold.keys or "")
    end
    assert.equal(text, table.concat(list, ", "))
    return status
  end)
end

return caller
