-- The table of commands, and the help and the man page that are made from it.
local process = require("moonbean.native.process")

local help = {}

local PURPOSE = "message-driven Lua listeners on durable queues"

local GROUPS = {
  { title = "Run and write listeners", "run", "new", "check", "test", "schema" },
  { title = "Messages", "send", "request", "receive", "browse", "purge", "delete", "dlq", "retry-now" },
  {
    title = "Operate a running host",
    "status", "health", "reload", "pause", "resume", "restart", "forget", "unsubscribe", "backup", "compact",
  },
  { title = "Help", "help" },
}

local EXIT_STATUS = "0 on success, 1 on a failure, and 2 if the command line is wrong."

---@type string[]
help.NAMES = {}
for _, group in ipairs(GROUPS) do
  for _, name in ipairs(group) do
    table.insert(help.NAMES, name)
  end
end

---@param name string
---@return moonbean.Command?
function help.command(name)
  for _, known in ipairs(help.NAMES) do
    if known == name then return (require("moonbean.commands." .. name)) end
  end
  return nil
end

local function synopsis(name, command)
  local words = { "moonbean", name, unpack(command.arguments or {}) }
  if (command.options or {})[1] then words[#words + 1] = "[OPTION...]" end
  return table.concat(words, " ")
end

local function spelled(option)
  return (option.short and "-" .. option.short .. ", " or "") .. "--" .. option.name
    .. (option.value and " " .. option.value or "")
end

local function explained(option)
  return option.help .. (option.variable and "; also $" .. option.variable or "")
end

local function wrapped(text, indent)
  local lines, line = {}, nil
  for word in text:gmatch("%S+") do
    if line and indent + #line + 1 + #word > 100 then lines[#lines + 1], line = line, nil end
    line = line and line .. " " .. word or word
  end
  lines[#lines + 1] = line
  return table.concat(lines, "\n" .. (" "):rep(indent))
end

local function paragraphs(command)
  local list = { command.summary }
  for paragraph in ((command.description or "") .. "\n\n"):gmatch("(%S.-)\n\n") do
    list[#list + 1] = paragraph
  end
  return list
end

---@return string
function help.overview()
  local lines = { "Moonbean: " .. PURPOSE, "", "usage: moonbean COMMAND [ARGUMENT...]" }
  for _, group in ipairs(GROUPS) do
    lines[#lines + 1] = "\n" .. group.title
    for _, name in ipairs(group) do
      lines[#lines + 1] = ("  %-13s%s"):format(name, help.command(name).summary)
    end
  end
  lines[#lines + 1] = "\nmoonbean COMMAND --help describes a command, and moonbean --version gives the version."
  return table.concat(lines, "\n") .. "\nThe exit status is " .. EXIT_STATUS .. "\n"
end

---@param name string
---@param command moonbean.Command
---@return string
function help.page(name, command)
  local lines, widest = { "usage: " .. synopsis(name, command) }, 0
  for _, paragraph in ipairs(paragraphs(command)) do
    lines[#lines + 1] = "\n" .. wrapped(paragraph, 0)
  end
  for _, option in ipairs(command.options or {}) do
    widest = math.max(widest, #spelled(option))
  end
  if widest > 0 then lines[#lines + 1] = "" end
  for _, option in ipairs(command.options or {}) do
    lines[#lines + 1] = ("  %-" .. widest .. "s  %s"):format(spelled(option), wrapped(explained(option), widest + 4))
  end
  return table.concat(lines, "\n") .. "\n"
end

local function roff(text)
  return (text:gsub("%s+", " "):gsub("\\", "\\e"):gsub("%-", "\\-"):gsub("^[.']", "\\&%0"))
end

---@return string roff
function help.manual()
  local lines = {
    ('.TH MOONBEAN 1 "" "Moonbean %s" "User Commands"'):format(process.VERSION),
    ".SH NAME\nmoonbean \\- " .. roff(PURPOSE),
    ".SH SYNOPSIS\n.B moonbean\n.I COMMAND\n.RI [ ARGUMENT ...]",
    ".SH DESCRIPTION",
    "Moonbean keeps queues and topics in one SQLite file, takes messages over NNG, STOMP and HTTP, and hands",
    "each to a Lua listener. A listener's SQL, its sends and the acknowledgement commit together.",
    ".SH COMMANDS",
  }
  for _, name in ipairs(help.NAMES) do
    local command = assert(help.command(name))
    lines[#lines + 1] = ".SS " .. roff(synopsis(name, command))
    for index, paragraph in ipairs(paragraphs(command)) do
      lines[#lines + 1] = (index > 1 and ".PP\n" or "") .. roff(paragraph)
    end
    for _, option in ipairs(command.options or {}) do
      lines[#lines + 1] = (".TP\n.B %s\n%s"):format(roff(spelled(option)), roff(explained(option)))
    end
  end
  lines[#lines + 1] = ".SH ENVIRONMENT\nAn option beats its variable, which beats the configuration file."
  lines[#lines + 1] = ".TP\n.B MOONBEAN_TOKEN\nAn admin's token for the host, and the token that clients present."
  lines[#lines + 1] = ".SH EXIT STATUS\n" .. EXIT_STATUS
  lines[#lines + 1] = ".SH SEE ALSO\nThe manual in\n.IR /usr/share/doc/moonbean ."
  return table.concat(lines, "\n") .. "\n"
end

return help
