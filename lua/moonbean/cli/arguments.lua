-- Reads a command line, given the command's description.
local failure = require("moonbean.common.failure")
local rules = require("moonbean.common.rules")
local spelling = require("moonbean.common.spelling")

---@class moonbean.Option
---@field name string without its hyphens
---@field help string
---@field value string? what the help calls its value; a switch has none
---@field short string?
---@field repeats boolean? its values are gathered in a list
---@field rule moonbean.Rule? checks and converts the value
---@field variable string? the environment variable that stands in for it

---@class moonbean.Command
---@field summary string
---@field description string?
---@field arguments string[]? such as "NAME", "[BODY]" and "[ID...]"
---@field options moonbean.Option[]?
---@field run fun(options: table<string, any>, arguments: string[]): integer?, string? exit status, or nil, error

local arguments = {}

--- The rule for an option that is a duration. A bare "5" is more often meant as seconds than not.
---@type moonbean.Rule
function arguments.duration(value, key)
  if value:find("^[%d.]*[1-9][%d.]*$") then rules.refuse(key, "needs a unit, such as %ss or %sms", value, value) end
  return rules.duration(0, "3650d")(value, key)
end

local function index_options(command)
  local known, names = { ["--help"] = { name = "help" }, ["-h"] = { name = "help" } }, { "--help" }
  for _, option in ipairs(command.options or {}) do
    known["--" .. option.name], names[#names + 1] = option, "--" .. option.name
    if option.short then known["-" .. option.short] = option end
  end
  return known, names
end

local function store(options, option, value)
  if option.rule then
    local valid, problem = failure.catch(option.rule, value, "--" .. option.name)
    if problem then failure.usage("%s", problem) end
    value = valid
  end
  if not option.repeats then
    -- A later setting overrides a wrapper's, but a second selector or file would hide the first.
    if option.value and not option.variable and options[option.name] then
      failure.usage("--%s is given twice", option.name)
    end
    options[option.name] = value
  else
    options[option.name] = options[option.name] or {}
    table.insert(options[option.name], value)
  end
end

local function check_count(command, given)
  local names = command.arguments or {}
  local missing = names[#given + 1]
  if missing and not missing:find("^%[") then failure.usage("%s is missing", missing) end
  if #given > #names and not (names[#names] or ""):find("%.%.%.") then
    failure.usage("unexpected argument %s", given[#names + 1])
  end
end

--- Raises a failure of usage.
---@param command moonbean.Command
---@param words string[] what follows the command's name
---@return table<string, any> options
---@return string[] arguments
function arguments.parse(command, words)
  local known, names = index_options(command)
  local options, given, at, ended = {}, {}, 1, false
  while words[at] do
    local word = words[at]
    local name, value = word:match("^(%-%-[^=]+)=(.*)$")
    if not name then name, value = word:match("^(%-%a)(.+)$") end
    local option = not ended and known[name or word]
    if word == "--" and not ended then
      ended = true
    elseif option and option.value then
      if not value then at, value = at + 1, words[at + 1] end
      if not value or known[value] then failure.usage("%s needs a value (%s)", name or word, option.value) end
      store(options, option, value)
    elseif option then
      if value then failure.usage("%s takes no value", name) end
      store(options, option, true)
    elseif not ended and word:find("^%-%-?%a") then
      failure.usage("unknown option %s%s", word:match("^[^=]*"), spelling.hint(word:match("^[^=]*"), names))
    else
      given[#given + 1] = word
    end
    at = at + 1
  end
  if not options.help then check_count(command, given) end
  return options, given
end

return arguments
