-- Every way in and out, with small and large orders.
local system = require("spec.support.system")
local trial = require("bench.trial")

local function through(mode)
  return function(load) return trial.time_orders(trial.orders_host(), mode, load) end
end

local function over_tls(load)
  local directory = system.temporary_directory()
  local tls = { certificate = directory .. "/certificate.pem", key = directory .. "/key.pem" }
  trial.await_exit(system.spawn({ "openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc", "-subj", "/CN=localhost",
    "-out", tls.certificate, "-keyout", tls.key }))
  local host = trial.orders_host({}, { config = { tls = tls }, schemes = { stomp = "tls+tcp" } })
  return trial.time_orders(host, "stomp", trial.merged(load, { ca = tls.certificate }))
end

local function send_lines(load)
  local host, count = trial.orders_host(), trial.size(load.count)
  local path = host.dir .. "/orders.jsonl"
  trial.load("lines", { path = path, count = count, bytes = load.bytes })
  local started = system.now()
  trial.await_exit(host:spawn({ "send", "orders", "--lines", path }))
  local figures = trial.figures(host, count, trial.await_handled(host, count) - started)
  trial.verify_orders(host.db, count)
  return figures
end

local function remote_consumer(load)
  local host = trial.host()
  load = trial.merged(load, { count = trial.size(load.count) })
  trial.send(host, "stomp", load)
  local report = trial.send(host, "consume", load)
  trial.expect("depth", 0, host:depth("orders"))
  return trial.figures(host, load.count, report.finished - report.started)
end

local PLAIN = { "plain", trial.plain }
local LARGE = { bytes = 16384, count = 10000 }
local large_stomp = trial.define("stomp-large", through("stomp"), LARGE)

local small = { name = "ways", title = "Ways in and out, 256-byte orders" }
local large = { name = "ways-large", title = "Ways in and out, 16 KiB orders", { "STOMP", large_stomp } }

local function way(name, label, run, load)
  small[#small + 1] = { label, trial.define(name, run, load), against = PLAIN }
  large[#large + 1] = { label, trial.define(name .. "-large", run, trial.merged(load, LARGE)),
    against = { "STOMP", large_stomp } }
end

way("nng-single", "NNG, a request each, 16 at once", through("nng"), { count = 20000, window = 16 })
way("http", "HTTP, a request each, 32 connections", through("http"), { count = 40000, connections = 32, window = 32 })
way("http-lines", "HTTP, JSON Lines by 500", through("http"), { count = 300000, connections = 2, batch = 500 })
way("producers", "100 STOMP producers, one in flight each", through("stomp"),
  { count = 60000, connections = 100, window = 100 })
way("tls", "STOMP over TLS", over_tls, { count = 300000 })
way("outbox", "The SQL outbox, by 1,000", through("outbox"), { count = 200000, batch = 1000 })
way("lines", "moonbean send --lines", send_lines, { count = 500000 })
way("consumer", "A remote STOMP consumer draining", remote_consumer, { count = 300000 })

return { small, large }
