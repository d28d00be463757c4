-- What a scenario can be made to endure. Each fault's `strike(scenario)` is called again and again in a
-- coroutine of its own, so that faults overlap, and returns false if it missed. `noun` names a count of
-- them. A fault with a `pause` keeps that pace; the others wait for progress, and take the scenario's.
local disk = require("spec.torture.disk")
local listeners = require("spec.torture.listeners")

local faults = {}

local function pick(list)
  return list[math.random(#list)]
end

faults.kill = {
  noun = "kills",
  strike = function(scenario)
    scenario:crash()
    -- This one may land in start-up and recovery.
    if math.random(5) == 1 then
      scenario:wait(math.random() * 0.04)
      scenario:crash()
    end
  end,
}

faults.restart = {
  noun = "restarts",
  strike = function(scenario)
    local run = scenario:await_ready()
    run.stopping = true
    run.process:signal("TERM")
    scenario:await(function() return scenario.run ~= run end)
  end,
}

faults.reload = {
  noun = "reloads",
  strike = function(scenario)
    local run, stage = scenario:await_ready(), pick(scenario.stages)
    scenario.version = scenario.version + 1
    scenario.migrations = scenario.migrations + (stage.name == "in" and 1 or 0)
    listeners.write(scenario.host, stage, scenario.version, stage.name == "in" and scenario.migrations)
    run.process:signal("HUP")
  end,
}

--- Makes one of the disk's next `within` operations of a kind fail. It misses if the host ends first.
local function fail(scenario, kind, within)
  local run, sign = scenario.run, "faulty disk: " .. kind
  local before, restarts = run:count(sign), run:count("restarting")
  disk.plan(scenario.host, kind, math.random(within))
  scenario:await(function()
    return run:count(sign) > before or run:count("restarting") > restarts or scenario.run ~= run
  end)
  disk.set(scenario.host, kind, false)
  return run:count(sign) > before
end

for _, kind in ipairs({ "read", "write", "sync" }) do
  faults[kind] = {
    noun = ("failed %ss"):format(kind),
    fails_disk = true,
    strike = function(scenario) return fail(scenario, kind, 30) end,
  }
end

local SURVIVAL = { 0, 0.5, 0.98 }

local function cut_during_sync(scenario, within)
  local run = scenario.run
  run.survival = pick(SURVIVAL)
  return fail(scenario, "cut", within) and scenario:await(function() return scenario.run ~= run end)
end

faults.cut = {
  noun = "power cuts",
  strike = function(scenario)
    if math.random(2) == 1 then return cut_during_sync(scenario, 40) end
    scenario:crash(pick(SURVIVAL))
  end,
}

faults.checkpoint_cut = {
  noun = "power cuts",
  strike = function(scenario)
    scenario:await(function() return disk.has_unsynced_writes(scenario.host.db) end)
    return cut_during_sync(scenario, 4)
  end,
}

local function set_for(scenario, state, seconds)
  disk.set(scenario.host, state, true)
  scenario:wait(seconds)
  disk.set(scenario.host, state, false)
end

faults.blink = {
  noun = "times full for 1 to 30 ms",
  fails_disk = true,
  strike = function(scenario) set_for(scenario, "nowrite", math.random(30) / 1000) end,
}

faults.full = {
  noun = "times full for up to 0.5 s",
  fails_disk = true,
  strike = function(scenario) set_for(scenario, pick({ "full", "low" }), math.random() * 0.5) end,
}

--- Has the outside program run each piece of SQL on a connection of its own, all at once.
local function outside(scenario, ...)
  local jobs, done = { ... }, true
  for index, sql in ipairs(jobs) do
    jobs[index] = scenario.outside:start(sql)
  end
  for _, job in ipairs(jobs) do
    local answer = scenario:await(job)
    done = done and answer == "ok"
    assert(answer == "ok" or answer == "no answer" or answer:find("^SQLITE_BUSY"), "another program got " .. answer)
  end
  return done
end

faults.reader = {
  noun = "outside reads",
  pause = 0.2,
  strike = function(scenario)
    return outside(scenario, ("BEGIN; SELECT max(n) FROM hops WHERE rowid > (SELECT max(rowid) - 1000 FROM hops);"
      .. " SELECT sleep(%f); COMMIT"):format(math.random() * 0.1))
  end,
}

local function checkpoint(mode, after_seconds)
  return ("SELECT sleep(%f) FROM sqlite_schema LIMIT 1; PRAGMA wal_checkpoint(%s)"):format(after_seconds, mode)
end

-- Only a passive one lets the host commit while it runs, so each pair ends with one.
faults.checkpoint = {
  noun = "pairs of outside checkpoints",
  pause = 0.02,
  strike = function(scenario)
    return outside(scenario, checkpoint("PASSIVE", 0.02),
      checkpoint(pick({ "PASSIVE", "FULL", "RESTART", "TRUNCATE" }), math.random() * 0.02))
  end,
}

faults.preempt = {
  noun = "spells in which checkpoints stall",
  pause = 0.02,
  strike = function(scenario)
    disk.set(scenario.outside, "unlucky", true)
    set_for(scenario, "unlucky", 0.2)
    disk.set(scenario.outside, "unlucky", false)
  end,
}

return faults
