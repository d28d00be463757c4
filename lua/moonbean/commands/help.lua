local failure = require("moonbean.common.failure")
local help = require("moonbean.cli.help")
local spelling = require("moonbean.common.spelling")
local terminal = require("moonbean.cli.terminal")

---@type moonbean.Command
return {
  summary = "List the commands, or describe one.",
  arguments = { "[COMMAND]" },
  options = { { name = "man", help = "print the man page's source" } },
  run = function(options, arguments)
    local name = arguments[1]
    local command = name and help.command(name)
    if name and not command then failure.usage("unknown command %s%s", name, spelling.hint(name, help.NAMES)) end
    terminal.write(options.man and help.manual() or command and help.page(name, command) or help.overview())
  end,
}
