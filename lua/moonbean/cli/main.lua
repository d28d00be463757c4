-- The entry point: finds the command, runs it, and reports its failure.
local arguments = require("moonbean.cli.arguments")
local failure = require("moonbean.common.failure")
local help = require("moonbean.cli.help")
local process = require("moonbean.native.process")
local spelling = require("moonbean.common.spelling")
local terminal = require("moonbean.cli.terminal")

local cli = {}

local FAILED, MISUSED = 1, 2

local function dispatch(name, words)
  if name == "--version" or name == "-V" then
    terminal.print("moonbean %s", process.VERSION)
    return 0
  end
  if name == "--help" or name == "-h" then name = "help" end
  local command = help.command(name)
  if not command then
    failure.usage(name:find("^%-") and "a command must come before %s" or "unknown command %s%s", name,
      spelling.hint(name, help.NAMES))
    return MISUSED
  end
  local options, given = arguments.parse(command, words)
  if options.help then
    terminal.write(help.page(name, command))
    return 0
  end
  local status, problem = command.run(options, given)
  if problem then failure.raise("%s", problem) end
  return status or 0
end

--- Returns the exit status.
---@param argv string[] with the program's name at 0
---@return integer
function cli.main(argv)
  local name = argv[1]
  if not name then
    io.stderr:write(help.overview())
    return MISUSED
  end
  local status, problem, misused = failure.catch(function()
    local result = dispatch(name, table.move(argv, 2, #argv, 1, {}))
    terminal.flush()
    return result
  end)
  if status then return status end
  terminal.progress(nil)
  terminal.complain("moonbean: " .. problem)
  if misused then terminal.complain(("Try: moonbean %s--help"):format(help.command(name) and name .. " " or "")) end
  return misused and MISUSED or FAILED
end

return cli
