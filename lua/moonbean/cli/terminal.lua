-- What commands print. Every value is escaped on its way out, so no message can drive the terminal.
local failure = require("moonbean.common.failure")
local json = require("moonbean.json")
local text = require("moonbean.native.text")

local terminal = {}

local STDOUT, STDERR = 1, 2

local function written(ok, problem)
  if not ok then failure.raise("cannot write the output: %s", problem) end
end

local function escaped(format, ...)
  local values = { ... }
  for index, value in ipairs(values) do
    if type(value) == "string" then values[index] = text.printable(value) end
  end
  return format:format(unpack(values))
end

--- Writes the program's own text, or bytes that a program is to read.
---@param ... string
function terminal.write(...)
  written(io.stdout:write(...))
end

function terminal.flush()
  written(io.stdout:flush())
end

---@param format string
---@param ... string|number
function terminal.print(format, ...)
  terminal.write(escaped(format, ...), "\n")
end

--- Keeps the text's lines and tabs, and indents all but the first line.
---@param block string
---@param indent string
---@return string
function terminal.block(block, indent)
  return (block:gsub("\r\n", "\n"):gsub("[^\n\t]+", function(run) return (text.printable(run)) end)
    :gsub("\n", "\n" .. indent))
end

--- To standard error.
---@param block string
function terminal.complain(block)
  io.stdout:flush()
  io.stderr:write(terminal.block(block, "  ") .. "\n")
end

local progress_shown = false

--- Rewrites one line of standard error on a terminal, and adds a line elsewhere. Nil clears it.
---@param line string?
function terminal.progress(line)
  if text.is_terminal(STDERR) then
    if line or progress_shown then io.stderr:write("\r\27[K" .. (line or "")) end
    progress_shown = line ~= nil
  elseif line then
    io.stderr:write(line .. "\n")
  end
end

local to_terminal

--- A body and a newline: byte for byte to a pipe or file, and escaped to a terminal.
---@param body string
function terminal.body(body)
  if to_terminal == nil then to_terminal = text.is_terminal(STDOUT) end
  terminal.write(to_terminal and terminal.block(body, "") or body, "\n")
end

---@param value any
---@param one_line boolean? for JSON Lines
function terminal.json(value, one_line)
  -- JSON leaves DEL and the C1 controls as they are, and terminals act on them.
  local encoded = json.encode(value, { pretty = not one_line, lossy = true }):gsub("\127", "\\u007f")
  terminal.write(encoded:gsub("\194([\128-\159])", function(c) return ("\\u%04x"):format(c:byte()) end), "\n")
end

---@class moonbean.Column
---@field [1] string the heading
---@field [2] string|fun(row: table): any the row's field, or what makes the cell
---@field width integer? longer text is cut
---@field optional boolean? left out if every cell is empty or 0

local function measure(column, rows)
  local cells, widest, used, numeric = {}, #column[1], false, true
  for index, row in ipairs(rows) do
    local value = row[column[2]]
    if type(column[2]) == "function" then value = column[2](row) end
    used = used or (value and value ~= 0 and value ~= "")
    numeric = numeric and (not value or type(value) == "number")
    local shown, width = text.printable(type(value) == "number" and ("%d"):format(value) or value or "-", column.width)
    cells[index], widest = { shown, width }, math.max(widest, width)
  end
  cells[0] = { column[1], #column[1] }
  return (used or not column.optional) and { cells = cells, width = widest, right = numeric } or nil
end

--- Prints aligned columns, with numbers to the right.
---@param columns moonbean.Column[]
---@param rows table[]
function terminal.table(columns, rows)
  local shown = {}
  for _, column in ipairs(columns) do
    shown[#shown + 1] = measure(column, rows)
  end
  for line = 0, #rows do
    local parts = {}
    for index, column in ipairs(shown) do
      local cell, width = unpack(column.cells[line])
      local padding = (" "):rep(column.width - width)
      parts[index] = column.right and padding .. cell or cell .. (index < #shown and padding or "")
    end
    terminal.write(table.concat(parts, "  "), "\n")
  end
end

--- "1 message", "2 messages".
---@param count number
---@param noun string
---@return string
function terminal.count(count, noun)
  return ("%d %s%s"):format(count, noun, count == 1 and "" or "s")
end

---@param epoch_ms number
---@return string
function terminal.time(epoch_ms)
  return tostring(os.date("!%Y-%m-%dT%H:%M:%SZ", math.floor(epoch_ms / 1000)))
end

--- Prints what a reload or a check found.
---@param report { listeners: moonbean.DeployResult[], errors: string[], warnings: string[]? }
function terminal.listeners(report)
  if report.listeners[1] then
    local function result(row)
      if row.waiting and not row.error then return ("%s, and waiting: %s"):format(row.result, row.waiting) end
      if row.formerly then return ("%s, with the state of %s"):format(row.result, row.formerly) end
      return row.kept and "failed; the old version goes on" or row.result
    end
    terminal.table({ { "LISTENER", "name" }, { "FILE", "file" }, { "RESULT", result } }, report.listeners)
  end
  for _, each in ipairs(report.listeners) do
    for _, warning in ipairs(each.warnings or {}) do
      terminal.complain(("warning: %s: %s"):format(each.file, warning))
    end
    if each.error then terminal.complain(each.error) end
  end
  for _, warning in ipairs(report.warnings or {}) do
    terminal.complain("warning: " .. warning)
  end
  for _, problem in ipairs(report.errors) do
    terminal.complain(problem)
  end
end

return terminal
