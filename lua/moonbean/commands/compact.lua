local remote = require("moonbean.cli.remote")
local terminal = require("moonbean.cli.terminal")
local units = require("moonbean.common.units")

local function show(reply)
  if reply.afterBytes >= reply.beforeBytes then
    return terminal.print("the database is %s, with no space worth giving back", units.show_size(reply.afterBytes))
  end
  terminal.print("the database went from %s to %s; commits waited for %s", units.show_size(reply.beforeBytes),
    units.show_size(reply.afterBytes), units.show_duration(reply.stalledMs))
  if reply.pendingBytes > 0 then
    terminal.print("the file shrinks when the read transactions that are open have ended")
  end
end

---@type moonbean.Command
return {
  summary = "Give the database's free space back to the disk, while the host runs.",
  description = [[
It needs free disk space for two copies of the data in use, and commits wait while that data is
written. A kill or a full disk loses nothing.]],
  options = remote.options(),
  run = function(options)
    local host = remote.open(options)
    host:show(host:call("compact", {}), show)
  end,
}
