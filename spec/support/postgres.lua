-- The newest PostgreSQL that Debian's packages have installed, on loopback.
--
--   local server, db
--   setup(function() server = Postgres.start() end)
--   before_each(function() db = server:database() end)
--   ... Host.start({ config = { connections = { shop = db.connection } } })
--   ... db:value("SELECT count(*) FROM orders WHERE region = $1", "EU")
--
-- A server ends with the test, or with the block whose `setup` made it. Its superuser, `postgres`,
-- needs no password; every other role does. Fields: `port`, `directory`, `data` and `process`.
local Host = require("spec.support.host")
local common = require("spec.brokers.common")
local ffi = require("ffi")
local system = require("spec.support.system")
local uv = require("luv")

ffi.cdef([[
  void *PQconnectdb(const char *);
  int PQstatus(void *);
  const char *PQerrorMessage(void *);
  void PQfinish(void *);
  void *PQexec(void *, const char *);
  void *PQexecParams(void *, const char *, int, const void *, const char **, const int *, const int *, int);
  int PQresultStatus(void *);
  int PQntuples(void *);
  int PQnfields(void *);
  const char *PQfname(void *, int);
  unsigned PQftype(void *, int);
  int PQgetisnull(void *, int, int);
  const char *PQgetvalue(void *, int, int);
  void PQclear(void *);
]])
local pq = ffi.load("libpq.so.5")

local Postgres, Database, Session = {}, {}, {}
Postgres.__index, Database.__index, Session.__index = Postgres, Database, Session

local function newest_programs()
  local newest = 0
  for name in uv.fs_scandir_next, assert(uv.fs_scandir("/usr/lib/postgresql")) do
    if uv.fs_stat(("/usr/lib/postgresql/%s/bin/postgres"):format(name)) then
      newest = math.max(newest, tonumber(name))
    end
  end
  assert(newest > 0, "the package postgresql is not installed")
  return ("/usr/lib/postgresql/%d/bin/"):format(newest)
end

--- Where psql, pg_basebackup and the rest are, with a final slash.
Postgres.programs = newest_programs()

local NOBODY = 65534

--- The command, as an account that the server and PgBouncer agree to run under: they refuse root.
function Postgres.unprivileged(argv)
  if uv.getuid() ~= 0 then return argv end
  return { "setpriv", "--reuid", NOBODY, "--regid", NOBODY, "--clear-groups", "--pdeathsig", "QUIT", unpack(argv) }
end

--- Gives a file or directory to that account.
function Postgres.own(path)
  if uv.getuid() == 0 then assert(uv.fs_chown(path, NOBODY, NOBODY)) end
  return path
end

local function from_hex(text)
  return (text:sub(3):gsub("..", function(pair) return string.char(tonumber(pair, 16)) end))
end

-- By type: boolean, bytea and the numbers. Any other value stays text.
local READERS = { [16] = function(text) return text == "t" end, [17] = from_hex, [20] = tonumber, [21] = tonumber,
  [23] = tonumber, [700] = tonumber, [701] = tonumber, [1700] = tonumber }

local function connect(url)
  local handle = ffi.gc(pq.PQconnectdb(url .. "?connect_timeout=20&options=-cclient_min_messages%3Derror"), pq.PQfinish)
  if pq.PQstatus(handle) ~= 0 then error(ffi.string(pq.PQerrorMessage(handle)), 0) end
  return setmetatable({ handle = handle }, Session)
end

function Session:close()
  if self.handle then pq.PQfinish(ffi.gc(self.handle, nil)) end
  self.handle = nil
end

--- Returns the rows, and the columns' names. With no values for $1 and on, it may be several statements.
function Session:query(sql, ...)
  local count, texts = select("#", ...), { ... }
  local values = ffi.new("const char *[?]", count)
  for index = 1, count do
    if texts[index] ~= nil then texts[index] = tostring(texts[index]) end
    values[index - 1] = texts[index]
  end
  local result = ffi.gc(count == 0 and pq.PQexec(self.handle, sql)
    or pq.PQexecParams(self.handle, sql, count, nil, values, nil, nil, 0), pq.PQclear)
  if pq.PQresultStatus(result) > 2 then error(ffi.string(pq.PQerrorMessage(self.handle)), 0) end
  local rows, names = {}, {}
  for row = 1, pq.PQntuples(result) do
    rows[row] = {}
  end
  for column = 0, pq.PQnfields(result) - 1 do
    local name, read = ffi.string(pq.PQfname(result, column)), READERS[pq.PQftype(result, column)] or tostring
    names[column + 1] = name
    for index, row in ipairs(rows) do
      if pq.PQgetisnull(result, index - 1, column) == 0 then
        row[name] = read(ffi.string(pq.PQgetvalue(result, index - 1, column)))
      end
    end
  end
  return rows, names
end

--- The values of a query's first column.
function Session:column(sql, ...)
  local rows, names = self:query(sql, ...)
  local values = {}
  for index, row in ipairs(rows) do
    values[index] = row[names[1]]
  end
  return values
end

function Session:value(sql, ...)
  return self:column(sql, ...)[1]
end

local function once(url, method, ...)
  local session = connect(url)
  local ok, result = pcall(session[method], session, ...)
  session:close()
  if not ok then error(result, 0) end
  return result
end

-- A database has a session's `query`, `column` and `value`, each on a connection of its own.
for _, method in ipairs({ "query", "column", "value" }) do
  Database[method] = function(self, ...) return once(self.url, method, ...) end
end

--- Makes the schema moonbean, as the first host would.
function Database:install()
  self:query(common.run({ Host.executable, "schema", "--postgres" }))
  return self
end

--- A connection that stays open until the test ends, for a transaction.
function Database:session()
  local session = connect(self.url)
  system.defer(function() session:close() end)
  return session
end

--- Prepares a server without starting it. Options:
---   settings    more lines of postgresql.conf
---   durable     true to leave fsync on
---   standby_of  a running server, to copy and follow
function Postgres.new(options)
  options = options or {}
  local directory = Postgres.own(system.temporary_directory())
  local self = setmetatable({ port = system.free_port(), directory = directory, data = directory .. "/data",
    spawn = common.keeper(), databases = 0 }, Postgres)
  -- Unlike a kill, this lets it give back its shared memory.
  system.defer(function() self:stop("QUIT") end)
  local argv = options.standby_of
    and { Postgres.programs .. "pg_basebackup", "-D", self.data, "-d", options.standby_of:url(), "-R", "-N", "-cfast" }
    or { Postgres.programs .. "initdb", "-D", self.data, "-U", "postgres", "-E", "UTF8", "--no-locale", "-N" }
  local made = system.run(Postgres.unprivileged(argv), { cwd = directory, seconds = 120 })
  assert(made.status == 0, made.stderr)
  system.write(self.data .. "/pg_hba.conf", "host all,replication postgres 127.0.0.1/32 trust\n"
    .. "host all all 127.0.0.1/32 scram-sha-256\n")
  system.write(self.data .. "/postgresql.conf", ([[
listen_addresses = '127.0.0.1'
port = %d
unix_socket_directories = ''
dynamic_shared_memory_type = mmap
timezone = 'UTC'
fsync = %s
%s
]]):format(self.port, options.durable and "on" or "off", options.settings or ""))
  return self
end

function Postgres:url(database, user)
  return ("postgresql://%s@127.0.0.1:%d/%s"):format(user or "postgres", self.port, database or "postgres")
end

--- `Postgres.start(options)` makes a server and starts it. `server:start()` starts one again.
function Postgres.start(self)
  if getmetatable(self) ~= Postgres then self = Postgres.new(self) end
  self.process = self.spawn(Postgres.unprivileged({ Postgres.programs .. "postgres", "-D", self.data }),
    { cwd = self.directory })
  system.eventually(function() connect(self:url()):close() end, 120, function() return "\n" .. self:log() end)
  return self
end

function Postgres:log()
  return self.process:stderr()
end

--- An orderly stop, which ends its sessions.
function Postgres:stop(signal)
  if not self.process then return end
  self.process:signal(signal or "INT")
  self.process:wait(120)
end

--- Ends every process of the server at once. The next start recovers from the WAL.
function Postgres:kill()
  self.process:signal("STOP")
  local children = system.read(("/proc/%d/task/%d/children"):format(self.process.pid, self.process.pid))
  for pid in children:gmatch("%d+") do
    uv.kill(tonumber(pid), "sigkill")
  end
  self.process:kill()
  for pid in children:gmatch("%d+") do
    system.eventually(function()
      local found, stat = pcall(system.read, "/proc/" .. pid .. "/stat")
      return not found or not stat or stat:find("%) Z ") ~= nil
    end)
  end
end

--- Runs SQL in the database `postgres`: for roles, and the server's settings.
function Postgres:query(sql, ...)
  return once(self:url(), "query", sql, ...)
end

--- A new, empty database. Fields: `name`, `url`, and `connection` for a host's configuration.
function Postgres:database()
  self.databases = self.databases + 1
  local name = "spec" .. self.databases
  self:query("CREATE DATABASE " .. name)
  return setmetatable({ name = name, url = self:url(name), server = self,
    connection = { adapter = "postgres", url = self:url(name), lease = "3s" } }, Database)
end

return Postgres
