-- A listener on PostgreSQL that runs each message's body as Lua, and the means to watch it.
--
-- The code has `message`, `ctx` and `n`, its number. `put()` adds a row for it to `seen`, waiting for
-- the statement, and `post()` does so without waiting. Each call is first noted in a file.
local Host = require("spec.support.host")
local common = require("spec.brokers.common")
local listeners = require("spec.support.listeners")
local pretty = require("pl.pretty")
local system = require("spec.support.system")
local tables = require("lua.moonbean.common.tables")

local shop = {}

local TABLES = [[
CREATE TABLE seen (position serial, n int, attempt int, xact xid8 DEFAULT pg_current_xact_id());
CREATE TABLE counters (id int PRIMARY KEY, total int);
INSERT INTO counters SELECT generate_series(1, 5), 0;
CREATE TABLE children (parent int REFERENCES counters DEFERRABLE INITIALLY DEFERRED);
CREATE TABLE stalls (n int);
CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
  WHILE NOT pg_try_advisory_xact_lock_shared(1) LOOP PERFORM pg_sleep(0.01); END LOOP;
  RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER stall AFTER INSERT ON stalls INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION stall();
]]

local ACTIVATION = { destinationLookup = "work", dataSourceLookup = "shop", maxDeliveries = 1 }

local HANDLER = [[
local n = tonumber(message.properties.n)
local file = assert(io.open("calls", "a"))
file:write(n, "\n")
file:close()
local INSERT = "INSERT INTO seen (n, attempt) VALUES (?, ?)"
local function put() ctx.db:exec(INSERT, n, message.deliveryCount) end
local function post() ctx.db:write(INSERT, n, message.deliveryCount) end
assert(load("local message, ctx, n, put, post = ...; " .. message.body, "=case"))(message, ctx, n, put, post)
]]

function shop.database(server)
  local db = server:database()
  db:query(TABLES)
  return db
end

function shop.script(activation, members)
  return listeners.script(tables.merged(ACTIVATION, activation), HANDLER, members)
end

--- The same for onMessages, in batches of up to `size`.
function shop.batch_script(size, activation)
  return ("return { activationConfig = %s, onMessages = function(messages, ctx)\n%s\nend }"):format(
    pretty.write(tables.merged(tables.merged(ACTIVATION, { batchSize = size }), activation)),
    "for _, message in ipairs(messages) do\n" .. HANDLER .. "end")
end

--- Starts a host with that listener, called `work`. `config` is more of its configuration, and
--- `options` are more of Host.new's.
function shop.host(db, activation, config, options)
  config = tables.merged({}, config)
  config.connections = tables.merged({ shop = db.connection }, config.connections)
  local host = Host.new(tables.merged({ listeners = { work = shop.script(activation) }, config = config }, options))
  host:write("calls", "")
  return shop.restart(host)
end

function shop.restart(host)
  if host.process and host.process:running() then host:stop() end
  host:launch():eventually(function() return host:request("GET", "/readyz") == 200 end)
  return host
end

--- Messages `first` to `last`. `code` is the body of each, or a function that gives it and more headers.
function shop.messages(first, last, code, destination)
  local list = {}
  for n = first, last do
    local body, headers = code, nil
    if type(code) == "function" then body, headers = code(n) end
    list[#list + 1] = { destination or "work", body, tables.merged({ n = n }, headers) }
  end
  return list
end

--- Lets the listener find all the messages at once.
function shop.send_together(host, messages)
  host:request("POST", "/api/pause?listener=work", "")
  host:send_all(messages)
  host:request("POST", "/api/resume?listener=work", "")
end

function shop.drain(host, queue)
  host:eventually(function() return host:depth(queue or "work") == 0 end, 60)
end

--- How often each message has been handed to the handler.
function shop.calls(host)
  local counts = {}
  for n in system.read(host.dir .. "/calls"):gmatch("%d+") do
    counts[tonumber(n)] = (counts[tonumber(n)] or 0) + 1
  end
  return counts
end

function shop.seen(db)
  return db:column("SELECT n FROM seen ORDER BY n")
end

function shop.range(first, last, except)
  local list = {}
  for n = first, last do
    if not (except or {})[n] then list[#list + 1] = n end
  end
  return list
end

--- The reason for each dead letter, by number.
function shop.letters(host)
  local reasons = {}
  for _, letter in ipairs(listeners.browse(host, "DLQ.work")) do
    reasons[tonumber(letter.properties.n)] = letter.properties.deadLetterReason
  end
  return reasons
end

--- Code that makes its COMMIT wait for as long as shop.hold_commits lasts.
shop.STALL = "ctx.db:exec('INSERT INTO stalls VALUES (1)')"

--- Returns what ends the hold.
function shop.hold_commits(db)
  local session = db:session()
  session:query("SELECT pg_advisory_lock(1)")
  return function() session:close() end
end

--- Waits until a session is in this wait, as pg_stat_activity names it, and returns its process.
function shop.await_wait(db, event)
  return system.eventually(function()
    return db:value("SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event = $1", event)
  end)
end

--- Routes the database's `connection` through cutter.py, and returns that process.
function shop.cutter(db)
  local port = system.free_port()
  local process = system.spawn({ "python3", "spec/transaction/cutter.py", port, db.server.port })
  common.await_port(port, process)
  db.connection.url = db.url:gsub(":%d+/", ":" .. port .. "/")
  return process
end

return shop
