local outbox = require("moonbean.native.outbox")
local terminal = require("moonbean.cli.terminal")

---@type moonbean.Command
return {
  summary = "Print the outbox table, through which other programs send with SQL.",
  run = function() terminal.write(outbox.schema():match("^(.*%S)"), "\n") end,
}
