-- Files, ports and processes for specs. Whatever is made here is removed when the test ends, or,
-- if `setup` made it, when that block ends.
local socket = require("socket")
local uv = require("luv")

local system = {}

local DEADLINE_SECONDS = 30
local scopes = { {} }

function system.begin_scope()
  scopes[#scopes + 1] = {}
end

function system.end_scope()
  local actions, problems = table.remove(scopes), {}
  for index = #actions, 1, -1 do
    local ok, problem = pcall(actions[index])
    if not ok then problems[#problems + 1] = tostring(problem) end
  end
  if #problems > 0 then error(table.concat(problems, "\n"), 0) end
end

--- Runs `action` when the test or block ends. The last one deferred runs first.
function system.defer(action)
  table.insert(scopes[#scopes], action)
end

--- Seconds on a monotonic clock.
function system.now()
  return uv.hrtime() / 1e9
end

function system.sleep(seconds)
  socket.sleep(seconds)
  uv.run("nowait")
end

--- Calls `check` until it returns a true value, which is passed on. It may also raise, as `assert`
--- does. A check that only asserts, and returns nothing at all, passes when it does not raise.
--- `context` returns more text for the failure.
function system.eventually(check, seconds, context)
  seconds = seconds or DEADLINE_SECONDS
  local deadline, pause = system.now() + seconds, 0.001
  local function judge(ok, ...)
    if ok and (select("#", ...) == 0 or ...) then return true, (...) end
    return false, ok and ("the check returned " .. tostring((...))) or ...
  end
  while true do
    local passed, result = judge(pcall(check))
    if passed then return result end
    if system.now() > deadline then
      local text = type(result) == "table" and result.message or tostring(result)
      error(("still failing after %gs: %s%s"):format(seconds, text, context and context() or ""), 2)
    end
    system.sleep(pause)
    pause = math.min(pause * 1.5, 0.05)
  end
end

function system.read(path)
  local file = assert(io.open(path, "rb"))
  local text = file:read("*a")
  file:close()
  return text
end

function system.make_directory(path)
  if uv.fs_stat(path) then return end
  system.make_directory(path:match("^(.+)/") or ".")
  assert(uv.fs_mkdir(path, tonumber("755", 8)))
end

--- Makes the file's directories too.
function system.write(path, text)
  system.make_directory(path:match("^(.+)/") or ".")
  local file = assert(io.open(path, "wb"))
  assert(file:write(text))
  assert(file:close())
  return path
end

function system.remove(path)
  local stat = uv.fs_lstat(path)
  if not stat or stat.type ~= "directory" then return os.remove(path) end
  for name in uv.fs_scandir_next, assert(uv.fs_scandir(path)) do
    system.remove(path .. "/" .. name)
  end
  return uv.fs_rmdir(path)
end

function system.temporary_directory()
  local path = assert(uv.fs_mkdtemp(uv.os_tmpdir() .. "/moonbean-XXXXXX"))
  system.defer(function() system.remove(path) end)
  return path
end

-- Files that run side by side (see spec/run) each have a share of the ports.
local worker, workers = (os.getenv("SPEC_WORKER") or "1/1"):match("(%d+)/(%d+)")
local PORTS = math.floor(12000 / workers)
local FIRST_PORT = 20000 + (worker - 1) * PORTS
local last_port = uv.hrtime() % PORTS

--- A port below the range that the kernel gives to outgoing connections.
function system.free_port()
  while true do
    last_port = (last_port + 1) % PORTS
    local probe = socket.bind("127.0.0.1", FIRST_PORT + last_port)
    if probe then
      probe:close()
      return FIRST_PORT + last_port
    end
  end
end

local Process = {}
Process.__index = Process

function Process:stdout()
  return system.read(self.stdout_path)
end

function Process:stderr()
  return system.read(self.stderr_path)
end

function Process:running()
  uv.run("nowait")
  return self.status == nil
end

--- `name` is "HUP", "TERM", "KILL", "STOP", ...
function Process:signal(name)
  if self:running() then uv.kill(self.pid, "sig" .. name:lower()) end
end

--- Returns the exit status, which is 128 plus the signal's number for a process that one ended.
function Process:wait(seconds)
  system.eventually(function() return not self:running() end, seconds, function()
    return ("\n%s has not exited. Its errors:\n%s"):format(self.command, self:stderr():sub(-4000))
  end)
  return self.status
end

--- Ends the process and its children at once.
function Process:kill()
  if self:running() then uv.kill(-self.pid, "sigkill") end
  return self:wait()
end

--- A number from /proc/PID/status: "VmRSS" in KiB, "Threads", ...
function Process:figure(name)
  return tonumber(system.read("/proc/" .. self.pid .. "/status"):match(name .. ":%s*(%d+)"))
end

function Process:descriptors()
  local count = 0
  for _ in uv.fs_scandir_next, assert(uv.fs_scandir("/proc/" .. self.pid .. "/fd")) do
    count = count + 1
  end
  return count
end

function Process:cpu_seconds()
  local stat = system.read("/proc/" .. self.pid .. "/stat")
  local user, kernel = stat:match("%) " .. ("%S+ "):rep(11) .. "(%d+) (%d+)")
  return (user + kernel) / 100
end

local function environment(extra)
  local variables, list = {}, {}
  for name, value in pairs(uv.os_environ()) do
    if not name:find("^MOONBEAN_") then variables[name] = value end
  end
  for name, value in pairs(extra or {}) do
    variables[name] = value
  end
  for name, value in pairs(variables) do
    if value then list[#list + 1] = name .. "=" .. value end
  end
  return list
end

local function refuse_sanitizer_report(process)
  local errors = process:stderr()
  local at = errors:find("%u+: %a+Sanitizer") or errors:find("%.[ch]:%d+:%d+: runtime error: ")
  if at then error(process.command .. ":\n" .. errors:sub(math.max(1, at - 200), at + 8000), 0) end
end

--- Starts a program, with no shell. Options: `env` (false unsets a variable), `cwd`, `stdin` (text).
--- A sanitizer's report on its standard error fails the spec.
function system.spawn(argv, options)
  options = options or {}
  local directory = system.temporary_directory()
  local process = setmetatable({
    command = table.concat(argv, " "),
    stdout_path = system.write(directory .. "/stdout", ""),
    stderr_path = system.write(directory .. "/stderr", ""),
  }, Process)
  local stdio = {
    assert(uv.fs_open(system.write(directory .. "/stdin", options.stdin or ""), "r", 0)),
    assert(uv.fs_open(process.stdout_path, "a", 0)),
    assert(uv.fs_open(process.stderr_path, "a", 0)),
  }
  local handle
  -- setpriv makes the program end with the test run, even if that is killed.
  handle, process.pid = assert(uv.spawn("setpriv", {
    args = { "--pdeathsig", "KILL", unpack(argv) },
    env = environment(options.env),
    cwd = options.cwd,
    stdio = stdio,
    detached = true,
  }, function(code, signal)
    process.status = signal ~= 0 and 128 + signal or code
    handle:close()
  end))
  for _, descriptor in ipairs(stdio) do
    uv.fs_close(descriptor)
  end
  system.defer(function()
    process:kill()
    refuse_sanitizer_report(process)
  end)
  return process
end

--- Runs a program to its end, within `options.seconds`. Returns `{ status, stdout, stderr }`.
function system.run(argv, options)
  system.begin_scope()
  local ok, result = pcall(function()
    local process = system.spawn(argv, options)
    local status = process:wait(options and options.seconds)
    return { status = status, stdout = process:stdout(), stderr = process:stderr() }
  end)
  system.end_scope()
  if not ok then error(result, 0) end
  return result
end

return system
