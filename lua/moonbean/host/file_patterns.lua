-- The `include` of a watched directory.
local rules = require("moonbean.common.rules")

local file_patterns = {}

local LONGEST = 255

-- Other programs' ways to write a pattern, which would match nothing here.
local MISTAKES = {
  { "/", "is matched against a file's name alone; name the directory in destinationLookup" },
  { "{.*,.*}", 'has braces; give a list, such as { "*.csv", "*.json" }' },
  { "[,;| ]%s*%*", 'holds several patterns; give a list, such as { "*.csv", "*.json" }' },
  { "\\[.dw]", "is a regular expression; write a shell pattern, such as *.csv" },
  { "^%.[*+]", "is a regular expression; write a shell pattern, such as *.csv" },
  { "^%^", "is a regular expression; write a shell pattern, such as *.csv" },
  { "%$$", "is a regular expression; write a shell pattern, such as *.csv" },
  { "^!", "cannot leave files out; use a messageSelector on fileName" },
  { "^%.%w+$", "is an extension; write a shell pattern, such as *.csv" },
}

local function pattern(value, key)
  local text = rules.text(rules.string(value, key):match("^%s*(.-)%s*$"), key)
  if #text > LONGEST then rules.refuse(key, "is longer than a file's name can be") end
  for _, mistake in ipairs(MISTAKES) do
    if text:find(mistake[1]) then rules.refuse(key, "'%s' %s", text, mistake[2]) end
  end
  return text
end

--- One shell pattern or a list of them. They come out joined by slashes.
---@type moonbean.Rule
function file_patterns.rule(value, key)
  if type(value) ~= "table" then return pattern(value, key) end
  return rules.text(table.concat(rules.list(pattern)(value, key), "/"), key)
end

return file_patterns
