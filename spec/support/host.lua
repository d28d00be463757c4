-- Runs the real executable in a temporary directory, on free ports.
--
--   local host = Host.start({ listeners = { orders = "return { ... }" } })
--   host:send("orders", '{"id":1}', { region = "EU" })
--   host:eventually(function() return host:value("SELECT count(*) FROM orders") == 1 end)
--
-- Hosts end with the test, or with the block whose `setup` started them. Fields: `dir`, `db`,
-- `listeners_dir`, `process` (see system.lua), and `nng_`, `stomp_` and `http_` `port` and `url`.
local http = require("socket.http")
local json = require("dkjson")
local ltn12 = require("ltn12")
local pretty = require("pl.pretty")
local socket = require("socket")
local system = require("spec.support.system")
local uv = require("luv")

local Host = {}
Host.__index = Host

Host.executable = assert(uv.fs_realpath(os.getenv("MOONBEAN_BIN") or "build/moonbean"))

local function joined(...)
  local all = {}
  for _, list in ipairs({ ... }) do
    table.move(list, 1, #list, #all + 1, all)
  end
  return all
end

--- Prepares a host without starting it. Options:
---   listeners  name -> source; "lib/helper" is a module
---   files      path below the host's directory -> text
---   config     the configuration file, as a table or as source
---   env, args  more variables, and more arguments for `moonbean run`
---   wrapper    a command to run the host under, such as { "prlimit", "--fsize=1000000" }
---   schemes    such as { stomp = "tls+tcp", http = "https" }
---   token      what the harness presents to the host; MOONBEAN_TOKEN in `env` by default
function Host.new(options)
  options = options or {}
  local dir = system.temporary_directory()
  local self = setmetatable({
    options = options,
    dir = dir,
    db = dir .. "/moonbean.db",
    listeners_dir = dir .. "/listeners",
    token = options.token or (options.env or {}).MOONBEAN_TOKEN,
    runs = {},
  }, Host)
  for way, scheme in pairs({ nng = "tcp", stomp = "tcp", http = "http" }) do
    local port = system.free_port()
    self[way .. "_port"] = port
    self[way .. "_url"] = ("%s://127.0.0.1:%d"):format((options.schemes or {})[way] or scheme, port)
  end
  system.make_directory(self.listeners_dir)
  for name, source in pairs(options.listeners or {}) do
    self:write_listener(name, source)
  end
  for path, text in pairs(options.files or {}) do
    self:write(path, text)
  end
  self:configure(options.config or {})
  return self
end

--- Host.new, started and ready.
function Host.start(options)
  return Host.new(options):restart()
end

function Host:write(path, text)
  return system.write(self.dir .. "/" .. path, text)
end

--- A nil source deletes the listener.
function Host:write_listener(name, source)
  local path = ("%s/%s.lua"):format(self.listeners_dir, name)
  if source then system.write(path, source) else assert(os.remove(path)) end
end

--- Rewrites the configuration file.
function Host:configure(config)
  self:write("moonbean.lua", type(config) == "table" and "return " .. pretty.write(config) or config)
end

--- Starts the process, and does not wait for it.
function Host:launch()
  local argv = joined(self.options.wrapper or {}, {
    self.executable, "run", "--conf", "moonbean.lua", "--db", self.db,
    "--nng", self.nng_url, "--stomp", self.stomp_url, "--http", self.http_url,
  }, self.options.args or {})
  local process = system.spawn(argv, { cwd = self.dir, env = self.options.env })
  self.process = process
  table.insert(self.runs, process)
  -- An orderly exit lets the leak checker run. One that is stuck is killed afterwards.
  system.defer(function()
    process:signal("TERM")
    pcall(process.wait, process, 3)
  end)
  return self
end

--- Everything that the host has logged, over all its runs.
function Host:log()
  local parts = {}
  for index, process in ipairs(self.runs) do
    parts[index] = uv.fs_stat(process.stderr_path) and process:stderr() or ""
  end
  return table.concat(parts)
end

--- system.eventually, with the end of the log in its failure.
function Host:eventually(check, seconds)
  return system.eventually(check, seconds, function()
    return "\nthe host's log ends:\n" .. self:log():sub(-4000)
  end)
end

--- Waits for plain text to appear in the log.
function Host:await_log(text, seconds)
  self:eventually(function()
    assert(self:log():find(text, 1, true), "the log lacks: " .. text)
  end, seconds)
end

--- Waits until the running process has logged that it is ready, or has deployed what it could.
function Host:await_start()
  local function started()
    local log = self.process:stderr()
    return log:find("moonbean is ready") or log:find("moonbean is not ready")
  end
  self:eventually(function() return started() or not self.process:running() end)
  -- A spec may have arranged for it to die just after that.
  assert(started(), "the host exited:\n" .. self.process:stderr())
  return self
end

--- Stops the host if it runs, then starts it on the same files and ports. It must become ready.
function Host:restart()
  if self.process and self.process:running() then self:stop() end
  local log = self:launch():await_start().process:stderr()
  assert(log:find("moonbean is ready"), "the host is not ready:\n" .. log)
  return self
end

function Host:signal(name)
  self.process:signal(name)
end

function Host:kill()
  self.process:kill()
end

--- SIGTERM, which must end in status 0.
function Host:stop(seconds)
  self:signal("TERM")
  local status = self.process:wait(seconds)
  assert(status == 0, ("the host exited with %d:\n%s"):format(status, self:log():sub(-4000)))
end

--- SIGHUP. Returns what the host logged until the reload was over.
function Host:reload()
  local seen = #self.process:stderr()
  self:signal("HUP")
  return self:eventually(function()
    local news = self.process:stderr():sub(seen + 1)
    return news:find("reload finished") and news
  end)
end

local ESCAPES = { ["\\"] = "\\\\", ["\n"] = "\\n", ["\r"] = "\\r", [":"] = "\\c" }

local function frame(command, headers, body)
  local lines = { command }
  for name, value in pairs(headers) do
    local text = tostring(value)
    if command ~= "CONNECT" then text = text:gsub("[\\\r\n:]", ESCAPES) end
    lines[#lines + 1] = name .. ":" .. text
  end
  return table.concat(lines, "\n") .. "\n\n" .. (body or "") .. "\0"
end

--- Sends `{ destination, body, headers }` entries over STOMP, and waits for all to be confirmed.
--- A table body goes as JSON. Raises with the ERROR frame if one is refused.
function Host:send_all(messages)
  local frames = { frame("CONNECT", { ["accept-version"] = "1.2", passcode = self.token }) }
  for _, message in ipairs(messages) do
    local destination, body, extra = unpack(message, 1, 3)
    body = type(body) == "table" and json.encode(body) or body or ""
    local headers = { destination = destination, ["content-length"] = #body }
    for name, value in pairs(extra or {}) do
      headers[name] = value
    end
    frames[#frames + 1] = frame("SEND", headers, body)
  end
  frames[#frames + 1] = frame("DISCONNECT", { receipt = "done" })
  local connection = assert(socket.connect("127.0.0.1", self.stomp_port))
  connection:settimeout(60)
  connection:send(table.concat(frames))
  local reply, problem, partial = connection:receive("*a")
  connection:close()
  reply = reply or partial
  if reply:find("%z\n*ERROR") or not reply:find("%z\n*RECEIPT") then
    error(("the send failed: %s %s"):format(problem or "", reply), 2)
  end
end

function Host:send(destination, body, headers)
  self:send_all({ { destination, body, headers } })
end

--- One plain HTTP request. Returns the status, the body and the headers; or nil and why not.
function Host:request(method, path, body, headers)
  local all, chunks = { ["content-length"] = body and #body }, {}
  all.authorization = self.token and "Bearer " .. self.token
  for name, value in pairs(headers or {}) do
    all[name] = value
  end
  local ok, status, reply_headers = http.request({
    method = method,
    url = self.http_url .. path,
    headers = all,
    source = body and ltn12.source.string(body),
    sink = ltn12.sink.table(chunks),
  })
  if not ok then return nil, status end
  return status, table.concat(chunks), reply_headers
end

--- The decoded /api/status.
function Host:status()
  local status, body = self:request("GET", "/api/status")
  assert(status == 200, body)
  return (json.decode(body))
end

local function named(list, name)
  for _, entry in ipairs(list) do
    if entry.name == name then return entry end
  end
  return nil
end

--- One destination's status, or nil. A bare name is a queue.
function Host:destination(name)
  return named(self:status().destinations, name:find("^/") and name or "/queue/" .. name)
end

function Host:depth(name)
  return (self:destination(name) or { depth = 0 }).depth
end

--- One listener's status, or nil.
function Host:listener(name)
  return named(self:status().listeners, name)
end

local function client(self, args, options)
  local env = { MOONBEAN_URL = self.http_url, MOONBEAN_TOKEN = self.token }
  options = options or {}
  for name, value in pairs(options.env or {}) do
    env[name] = value
  end
  return joined({ self.executable }, args),
    { env = env, cwd = options.cwd or self.dir, stdin = options.stdin, seconds = options.seconds }
end

--- Runs `moonbean ARGS...` against this host. Returns `{ status, stdout, stderr }`.
function Host:command(args, options)
  return system.run(client(self, args, options))
end

--- Starts `moonbean ARGS...` against this host, and returns the process.
function Host:spawn(args, options)
  return system.spawn(client(self, args, options))
end

--- Runs a command that must succeed, with --json, and decodes what it prints.
function Host:json(args, options)
  local result = self:command(joined(args, { "--json" }), options)
  assert(result.status == 0, result.stderr)
  return (json.decode(result.stdout))
end

local function sqlite(self, mode, sql)
  local argv = { "sqlite3", "-bail", mode, "-cmd", ".timeout 20000", self.db }
  local result = system.run(argv, { stdin = sql })
  assert(result.status == 0, result.stderr)
  return result.stdout
end

--- Runs SQL with the sqlite3 program, as any outside program would. Returns the rows.
function Host:query(sql)
  return json.decode(sqlite(self, "-json", sql)) or {}
end

--- The values of a query that has one column.
function Host:column(sql)
  local values = {}
  for index, row in ipairs(self:query(sql)) do
    values[index] = select(2, next(row))
  end
  return values
end

function Host:value(sql)
  return self:column(sql)[1]
end

return Host
