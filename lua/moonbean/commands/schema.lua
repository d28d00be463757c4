local adapters = require("moonbean.native.adapters")
local outbox = require("moonbean.native.outbox")
local terminal = require("moonbean.cli.terminal")

---@type moonbean.Command
return {
  summary = "Print the outbox table, through which other programs send with SQL.",
  options = { { name = "postgres", help = "print the schema moonbean for PostgreSQL instead" } },
  run = function(options)
    terminal.write((options.postgres and adapters.postgres_schema() or outbox.schema()):match("^(.*%S)"), "\n")
  end,
}
