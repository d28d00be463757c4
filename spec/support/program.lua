-- What the specs of the program share.
local assert = require("luassert")

local program = {}

function program.contains(text, wanted)
  assert(text:find(wanted, 1, true), ("expected to find\n  %s\nin\n  %s"):format(wanted, text))
end

function program.lacks(text, unwanted)
  assert(not text:find(unwanted, 1, true), ("expected not to find\n  %s\nin\n  %s"):format(unwanted, text))
end

--- Asserts a command's exit status, and that its errors name the cause with no traceback.
function program.refused(result, status, cause)
  assert(result.status == status, ("exit status %d:\n%s"):format(result.status, result.stderr))
  program.contains(result.stderr, cause)
  program.lacks(result.stderr, "stack traceback")
end

--- Asserts that a command succeeded, and returns its output.
function program.output(result)
  assert(result.status == 0, result.stderr)
  return result.stdout
end

--- A listener that adds each message to the table `seen`, with a tag. `options` may hold `tag` (a Lua
--- expression), and source for `activation`, `fields`, and `before` the insert.
function program.recorder(destination, options)
  options = options or {}
  return ([[
return {
  activationConfig = { destinationLookup = %q, %s },
  migrations = { ["001_seen"] = "CREATE TABLE seen (body TEXT, tag TEXT)" },
  %s
  onMessage = function(message, ctx)
    %s
    ctx.db:exec("INSERT INTO seen VALUES (?, ?)", message.body, %s)
  end,
}]]):format(destination, options.activation or "", options.fields or "", options.before or "", options.tag or "'one'")
end

local probes = 0

--- Sends a message, and returns the tag of the recorder that handled it.
function program.probe(host, destination)
  probes = probes + 1
  host:send(destination, "probe" .. probes)
  return host:eventually(function()
    return (host:value(("SELECT tag FROM seen WHERE body = 'probe%d'"):format(probes)))
  end)
end

--- The lines "1" to "count".
function program.numbers(count)
  local lines = {}
  for number = 1, count do
    lines[number] = number
  end
  return table.concat(lines, "\n") .. "\n"
end

return program
