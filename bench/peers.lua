-- The alternatives: their servers on loopback, and the programs in load/ that use them.
local socket = require("socket")
local system = require("spec.support.system")
local trial = require("bench.trial")

local peers = {}

local function serve(command, env)
  local port, argv = system.free_port(), {}
  for word in command:gmatch("%S+") do
    argv[#argv + 1] = word == "PORT" and tostring(port) or word
  end
  local process = system.spawn(argv, { cwd = system.temporary_directory(), env = env })
  system.eventually(function()
    assert(socket.connect("127.0.0.1", port)):close()
  end, nil, function() return "\n" .. process:stdout() .. process:stderr() end)
  return port
end

local function database()
  return system.temporary_directory() .. "/orders.db"
end

--- Runs a peer's producer and consumer, and checks the table that they filled.
function peers.run(mode, load, env)
  load = trial.merged(load, { path = database() })
  local report = trial.load(mode, load, env)
  trial.verify_orders(load.path, load.count)
  return report
end

local function sized(load)
  return trial.merged(load, { count = trial.size(load.count or trial.ORDERS) })
end

-- Snapshots and log rewrites are off, so that nothing but the append-only log costs Redis time.
local function redis_server(env)
  return serve("redis-server --bind 127.0.0.1 --port PORT --appendonly yes --appendfsync always"
    .. " --auto-aof-rewrite-percentage 0 --save", env)
end

--- Starts nats-server with JetStream, and returns its port.
function peers.nats_server()
  return serve("nats-server --addr 127.0.0.1 --port PORT --jetstream --store_dir .")
end

function peers.redis(mode, load, env)
  return peers.run(mode, trial.merged({ port = redis_server(env), batch = 500 }, sized(load)), env)
end

function peers.redis_backlog(count)
  local load = { port = redis_server(), batch = 500, count = trial.size(count) }
  local stored = trial.load("redis", trial.merged(load, { phase = "store" }))
  return { store = stored.rate, drain = peers.run("redis", trial.merged(load, { phase = "drain" })).rate }
end

function peers.nats(load)
  return peers.run("nats", trial.merged({ port = peers.nats_server() }, sized(load)))
end

function peers.sqlite()
  return peers.run("sqlite", sized({ batch = 1000 }))
end

return peers
