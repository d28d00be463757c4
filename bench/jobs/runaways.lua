-- What 100 runaway calls leave behind, and what a connected consumer notices of them.
local listeners = require("spec.support.listeners")
local runaways = require("spec.support.runaways")
local stomp = require("spec.support.stomp")
local system = require("spec.support.system")
local trial = require("bench.trial")

local SETTLE_SECONDS = 30

-- The share of a core that the host uses, once that has stopped falling.
local function settled_load(host)
  local deadline, load = system.now() + SETTLE_SECONDS, math.huge
  repeat
    local before, previous = host.process:cpu_seconds(), load
    system.sleep(0.5)
    load = (host.process:cpu_seconds() - before) / 0.5
  until load < 0.03 or (load < 0.2 and load >= previous) or system.now() > deadline
  return load
end

local function run(code)
  local count = trial.size(100)
  local host = trial.host({ listeners = {
    bad = listeners.script({ destinationLookup = "bad", timeout = 20, maxDeliveries = 1, maxSession = 2 }, code),
    echo = listeners.script({ destinationLookup = "echo" }, "ctx:send('news', message.body)"),
  } })
  host:write("stuck", "")
  local consumer, messages = stomp.connect(host):subscribe("/queue/news"), {}
  local producer = stomp.connect(host)
  for index = 1, count do
    messages[index] = { "bad", "" }
  end
  host:send_all(messages)
  local longest, status = 0
  repeat
    for _ = 1, 10 do
      local started = system.now()
      producer:send("echo", "ping")
      consumer:message()
      longest = math.max(longest, system.now() - started)
    end
    status = host:listener("bad")
  until status.deadLettered == count or status.state == "held" and status.busy == 0
  trial.expect("restarts", nil, host:log():match("brought down"))
  local load = settled_load(host)
  return { calls = status.deadLettered, gap = longest * 1000, busy = load * 1000,
    memory = trial.megabytes(host, "VmRSS"), threads = host.process:figure("Threads") }
end

local job = { name = "runaways", title = "100 runaway calls of each kind" }
for _, kind in ipairs({
  { "loop", "A compiled loop", runaways.stoppable["a compiled loop"] },
  { "pattern", "A pattern", runaways.stoppable["a pattern"] },
  { "syscall", "A system call", runaways.stoppable["a system call"] },
  { "blocked", "Blocked in C", runaways.blocked },
  { "spinning", "Spinning in C", runaways.spinning },
}) do
  local each, label = trial.define("runaway-" .. kind[1], run, kind[3]), kind[2] .. ": "
  table.insert(job, { label .. "calls, before any hold", each, "calls", "calls" })
  table.insert(job, { label .. "a consumer's longest gap", each, "gap", "ms" })
  table.insert(job, { label .. "memory afterwards", each, "memory", "MB" })
  table.insert(job, { label .. "threads afterwards", each, "threads", "threads" })
  table.insert(job, { label .. "processor time in each second afterwards", each, "busy", "ms" })
end

return { job }
