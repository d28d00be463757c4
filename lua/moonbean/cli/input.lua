-- Message bodies from a file or standard input, in bounded memory.
local buffer = require("string.buffer")
local events = require("moonbean.native.events")
local failure = require("moonbean.common.failure")
local files = require("moonbean.native.files")
local native = require("moonbean.native.body")
local sources = require("moonbean.host.sources")
local units = require("moonbean.common.units")

local input = {}

local STDIN, CR, SPACE = 0, 13, 32

local function read(descriptor, name)
  local chunk, problem = files.read(descriptor)
  if not chunk then failure.raise("cannot read %s: %s", name, problem) end
  return chunk
end

local function refuse_size(what, limit)
  failure.raise("%s is longer than the limit of %s for a body", what, units.show_size(limit))
end

--- All of standard input, byte for byte.
---@param limit number
---@return string
function input.body(limit)
  local body = buffer.new()
  repeat
    local chunk = read(STDIN, "standard input")
    if #body:put(chunk) > limit then refuse_size("standard input", limit) end
  until chunk == ""
  return body:tostring()
end

local function check(name, problem)
  if problem then failure.raise("%s %s", name, problem) end
end

-- Enough to show what kind of file it is, unless a writer pauses after a whole line.
local function read_start(descriptor, name)
  local start = ""
  repeat
    local chunk = read(descriptor, name)
    start = start .. chunk
  until chunk == "" or #start >= native.SIGNATURE_BYTES or start:find("\n")
  check(name, native.file_problem(start))
  return start
end

---@class moonbean.LineReader
---@field line fun(text: string, number: integer) called for each line that is not blank, less its ending
---@field pause fun(idle: boolean) called between reads; `idle` means that the next one will wait

--- Reads a file of lines, or standard input for "-".
---@param path string
---@param limit number the longest line
---@param reader moonbean.LineReader
function input.lines(path, limit, reader)
  local name, descriptor = "standard input", STDIN
  if path ~= "-" then
    local opened, problem = files.open(path)
    name, descriptor = path, failure.must(opened, "cannot read " .. tostring(problem))
  end
  local unfinished, number, checked, on_line = buffer.new(), 0, false, reader.line
  local function take(line)
    number = number + 1
    -- Not just on the first line: files that were joined with cat each bring their own mark.
    line = sources.without_mark(line)
    if line:byte(-1) == CR then line = line:sub(1, -2) end
    if (line:byte(1) or 0) <= SPACE then
      if not line:find("%S") then return end
      -- Rotated logs that were joined with cat turn to gzip part of the way through.
      if line:find("^\31") then check(("line %d of %s"):format(number, name), native.file_problem(line)) end
    end
    if not checked then check(name, native.first_line_problem(line)) end
    if #line > limit then refuse_size(("line %d of %s"):format(number, name), limit) end
    checked = true
    on_line(line, number)
  end
  local next_chunk = read_start
  repeat
    reader.pause(not events.wait(0, descriptor))
    local chunk, from = next_chunk(descriptor, name), 1
    next_chunk = read
    local stop = chunk:find("\n", 1, true)
    if stop then
      take(unfinished:put(chunk:sub(1, stop - 1)):get())
      from, stop = stop + 1, chunk:find("\n", stop + 1, true)
    end
    while stop do
      take(chunk:sub(from, stop - 1))
      from, stop = stop + 1, chunk:find("\n", stop + 1, true)
    end
    if #unfinished:put(chunk:sub(from)) > limit + #"\239\187\191\r" or chunk == "" then take(unfinished:get()) end
  until chunk == ""
end

return input
