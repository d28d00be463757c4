local database = require("moonbean.native.database")
local failure = require("moonbean.common.failure")
local files = require("moonbean.native.files")
local remote = require("moonbean.cli.remote")
local terminal = require("moonbean.cli.terminal")
local units = require("moonbean.common.units")

---@type moonbean.Command
return {
  summary = "Copy the database to a new file, while the host runs.",
  description = [[
The copy holds the queues and the listeners' tables as of one moment. The host writes it, on its own
machine; with --db this command does, and no host need be running. To restore, stop the host, delete
the database with its -wal and -shm files, and put the copy in its place.]],
  arguments = { "FILE" },
  options = remote.options({ { name = "db", value = "FILE", help = "copy this database directly" } }),
  run = function(options, arguments)
    local path = arguments[1]
    if not path:find("^/") then path = failure.must(files.resolve(".")):gsub("/$", "") .. "/" .. path end
    local reply = options.db and { path = path, bytes = failure.must(database.backup(options.db, path)) }
      or remote.open(options):call("backup", { path = path })
    if options.json then return terminal.json(reply) end
    terminal.print("wrote %s (%s)", reply.path, units.show_size(reply.bytes))
  end,
}
