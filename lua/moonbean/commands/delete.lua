local failure = require("moonbean.common.failure")
local remote = require("moonbean.cli.remote")
local terminal = require("moonbean.cli.terminal")

local NAMES_SHOWN = 20

local function show(reply)
  local verb = reply.dryRun and "would delete" or "deleted"
  for index = 1, math.min(#reply.deleted, NAMES_SHOWN) do
    terminal.print("%s", reply.deleted[index])
  end
  if #reply.deleted > NAMES_SHOWN then
    terminal.print("and %d more, which --json lists", #reply.deleted - NAMES_SHOWN)
  end
  terminal.print("%s %s and %s", verb, terminal.count(#reply.deleted, "destination"),
    terminal.count(reply.count, "message"))
end

---@type moonbean.Command
return {
  summary = "Delete queues or topics that have no consumer.",
  description = [[
One that holds messages is refused without --purge. Its counts go with it, and the next message or
consumer makes it again. moonbean compact then gives the space back.]],
  arguments = { "[DESTINATION...]" },
  options = remote.options({
    { name = "unused", help = "all that are empty and have no consumer" },
    { name = "purge", help = "delete the messages that they hold too" },
    { name = "dry-run", help = "list what would go, and change nothing" },
  }),
  run = function(options, arguments)
    if (#arguments > 0) == (options.unused == true) then
      failure.usage("name the destinations, or else give --unused")
    end
    if options.unused and options.purge then failure.usage("--purge needs the destinations' names") end
    local host = remote.open(options)
    local reply = host:call("delete", {
      destinations = arguments[1] and arguments,
      unused = options.unused,
      purge = options.purge,
      dryRun = options["dry-run"],
    })
    host:show(reply, show)
    local problems = {}
    for index, kept in ipairs(reply.kept) do
      problems[index] = kept.error
    end
    return nil, problems[1] and table.concat(problems, "; ")
  end,
}
