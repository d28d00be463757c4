-- Follows the README as a new user would: in an empty directory, in one shell, on the default ports,
-- which a network namespace keeps free.
--
-- A ```lua block whose first line is a comment that names a file is saved as that file. In a
-- ```console block each "$ " line is run. The lines below it must appear in its output, in order,
-- with "..." standing for any text.
local Host = require("spec.support.host")
local system = require("spec.support.system")
local uv = require("luv")

-- These only look, so they may be repeated until the host has caught up.
local REPEATABLE = { "^sqlite3 ", "^moonbean status", "^moonbean dlq list", "^moonbean dlq show", "^moonbean browse" }

local function add_commands(steps, block)
  for line in block:gsub("\\\n", ""):gmatch("[^\n]+") do
    local command = line:match("^%$ (.*)")
    if command then
      steps[#steps + 1] = { command = command, expected = {} }
    else
      table.insert(steps[#steps].expected, line)
    end
  end
end

local function steps_of(markdown)
  local steps = {}
  for language, block in markdown:gmatch("\n```(%a+)\n(.-\n)```") do
    local path = language == "lua" and block:match("^%-%- (%S+%.lua)\n")
    if path then steps[#steps + 1] = { path = path, text = block } end
    if language == "console" then add_commands(steps, block) end
  end
  return steps
end

local function check_output(step, output)
  local squeezed, position = output:gsub("%s+", " "), 1
  for _, line in ipairs(step.expected) do
    local pattern = line:match("^%s*(.-)%s*$"):gsub("%s+", " "):gsub("%p", "%%%0"):gsub("%%%.%%%.%%%.", ".-")
    local _, last = squeezed:find(pattern, position)
    position = assert(last, ("%s\ndid not print\n%s\nbut\n%s"):format(step.command, line, output)) + 1
  end
end

-- Returns a function that runs a command in the shell, and returns a reader of its output.
local function open_shell(directory)
  local scratch, count = system.temporary_directory(), 0
  assert.equal(0, system.run({ "mkfifo", scratch .. "/input" }).status)
  local input = assert(uv.fs_open(scratch .. "/input", "r+", 0))
  system.defer(function() uv.fs_close(input) end)
  local shell = system.spawn({ "unshare", "--map-root-user", "--net", "bash", scratch .. "/input" }, {
    cwd = directory,
    env = { PATH = Host.executable:match("^(.*)/") .. ":/usr/sbin:/usr/bin:/sbin:/bin" },
  })
  return function(command)
    count = count + 1
    local output = ("%s/%d"):format(scratch, count)
    assert(uv.fs_write(input, ("{ %s\n} >%s 2>&1; echo $? >%s.status\n"):format(command, output, output)))
    local status = system.eventually(function() return tonumber(system.read(output .. ".status")) end, nil,
      function() return ("\n%s did not end\n%s"):format(command, shell:stderr()) end)
    assert(status == 0, ("%s exited with %d:\n%s"):format(command, status, system.read(output)))
    return function() return system.read(output) end
  end
end

local function is_repeatable(command)
  for _, pattern in ipairs(REPEATABLE) do
    if command:find(pattern) then return true end
  end
  return false
end

local function follow(step, run)
  if is_repeatable(step.command) then
    system.eventually(function() check_output(step, run(step.command)()) end)
  elseif step.command:find("^moonbean run.*&%s*$") then
    local output = run(step.command)
    system.eventually(function() run("moonbean health --ready") end, nil, output)
    system.eventually(function() check_output(step, output()) end)
  else
    check_output(step, run(step.command)())
  end
end

describe("the README", function()
  it("has examples that do what it says", function()
    local directory, checked = system.temporary_directory(), 0
    local run = open_shell(directory)
    run("ip link set lo up")
    for _, step in ipairs(steps_of(system.read("README.md"))) do
      if step.path then
        system.write(directory .. "/" .. step.path, step.text)
      else
        follow(step, run)
        checked = checked + #step.expected
      end
    end
    assert.is_true(checked > 0, "the README shows no output")
  end)
end)
