-- Runs the chosen jobs' trials in interleaved rounds, and reports their medians.
local Host = require("spec.support.host")
local report = require("bench.report")
local system = require("spec.support.system")
local trial = require("bench.trial")
local uv = require("luv")

local USAGE = [[
usage: ./dev bench [OPTION]... [all | JOB... | TRIAL...]

With no names it runs the job `orders`. A trial runs alone, without what it is compared with.

  --quick        one round at a tenth of the size
  --rounds=N     how many rounds to take medians of (3)
  --scale=F      multiply every size by F
  --perf[=FLAGS] record each host with `perf record FLAGS` into perf/TRIAL.data in the build directory
  --write        put the jobs' tables in docs/performance.md, and the orders job's chart beside it

Jobs, and their trials:
]]

local BUILD = Host.executable:match("^(.*)/")
local PAGE = "docs/performance.md"

local jobs = {}
local FILES = {
  "comparisons", "features", "convoys", "runaways", "limits", "footprint", "ways", "shapes",
  "batches", "steps", "jetstream", "postgres", "postgres_queue",
}
for _, file in ipairs(FILES) do
  local defined = require("bench.jobs." .. file)
  table.move(defined, 1, #defined, #jobs + 1, jobs)
end

local function trials_of(job)
  local list = {}
  for _, row in ipairs(job) do
    for _, candidate in ipairs({ row[2], row.against and row.against[2] }) do
      if not list[candidate] then list[#list + 1], list[candidate] = candidate, true end
    end
  end
  return list
end

local function usage()
  local lines = {}
  for index, job in ipairs(jobs) do
    lines[index] = ("  %-12s"):format(job.name)
    for _, each in ipairs(trials_of(job)) do
      lines[index] = lines[index] .. " " .. each.name
    end
  end
  return USAGE .. table.concat(lines, "\n") .. "\n"
end

local function refuse(problem)
  io.stderr:write("bench: ", problem, "; see ./dev bench --help\n")
  os.exit(2)
end

local function positive(argument, text)
  local number = tonumber(text)
  return number and number > 0 and number or refuse(argument .. " needs a positive number")
end

local function parse(arguments)
  local options = { rounds = 3, scale = 1, names = {} }
  for _, argument in ipairs(arguments) do
    local flag, value = argument:match("^%-%-(%a+)=?(.*)")
    if flag == "help" then
      io.write(usage())
      os.exit(0)
    elseif flag == "quick" then
      options.rounds, options.scale = 1, 0.1
    elseif flag == "rounds" or flag == "scale" then
      options[flag] = positive(argument, value)
    elseif flag == "perf" or flag == "write" then
      options[flag] = value
    else
      options.names[argument] = true
    end
  end
  if not next(options.names) then options.names.orders = true end
  if options.write and (options.scale ~= 1 or options.perf) then
    refuse("--write needs the full size, and no --perf")
  end
  return options
end

-- Returns the trials to run, and the jobs to print. A lone trial is shown in the first job that has it.
local function choose(names)
  local trials, shown, known = {}, {}, { all = true }
  for _, job in ipairs(jobs) do
    local whole, wanted = names.all or names[job.name], false
    for _, each in ipairs(trials_of(job)) do
      if (whole or names[each.name]) and not trials[each] then
        trials[#trials + 1], trials[each], wanted = each, true, true
      end
      known[job.name], known[each.name] = true, true
    end
    if whole or wanted then shown[#shown + 1] = job end
  end
  for name in pairs(names) do
    if not known[name] then refuse("no job, trial or option is called " .. name) end
  end
  return trials, shown
end

local function profile(host, name, flags)
  system.make_directory(BUILD .. "/perf")
  local argv = { "perf", "record", "-p", tostring(host.process.pid), "-o", ("%s/perf/%s.data"):format(BUILD, name) }
  for flag in flags:gmatch("%S+") do
    argv[#argv + 1] = flag
  end
  local perf = system.spawn(argv)
  system.sleep(0.5) -- it says nothing once it has attached
  assert(perf:running(), "perf (Debian's linux-perf) did not start: " .. perf:stderr())
  system.defer(function()
    perf:signal("INT")
    perf:wait()
  end)
end

local function attempt(each, options)
  function trial.on_host_start(host)
    if options.perf then profile(host, each.name, options.perf) end
  end
  system.run({ "sync", "--file-system", BUILD }, { seconds = 600 }) -- the last trial's writes are not this one's
  system.begin_scope()
  local ok, result = pcall(each.run)
  system.end_scope()
  return ok, result
end

local function summary(figures)
  local parts = {}
  for name, value in pairs(figures) do
    if name ~= "started" and name ~= "finished" then parts[#parts + 1] = name .. "=" .. report.number(value) end
  end
  table.sort(parts)
  return table.concat(parts, " ")
end

local function median_figures(rounds)
  local medians = {}
  for name in pairs(rounds[1]) do
    local values = {}
    for index, figures in ipairs(rounds) do
      values[index] = figures[name]
    end
    table.sort(values)
    medians[name] = (values[math.ceil(#values / 2)] + values[math.floor(#values / 2) + 1]) / 2
  end
  return medians
end

-- Returns each trial's medians, and the names of the trials that failed, which have none.
local function measure(trials, options)
  local rounds, failed, medians = {}, {}, {}
  for _, each in ipairs(trials) do
    rounds[each] = {}
  end
  for round = 1, options.rounds do
    for _, each in ipairs(trials) do
      if rounds[each] and not (each.once and round > 1) then
        io.stderr:write(("%d/%d %-18s "):format(round, options.rounds, each.name))
        local ok, result = attempt(each, options)
        io.stderr:write(ok and summary(result) or "FAILED: " .. tostring(result), "\n")
        if ok then table.insert(rounds[each], result) else failed[#failed + 1], rounds[each] = each.name, nil end
      end
    end
  end
  for each, results in pairs(rounds) do
    medians[each] = median_figures(results)
  end
  return medians, failed
end

local function fsync_milliseconds()
  local path = BUILD .. "/bench-data/probe"
  local file, started = assert(uv.fs_open(path, "w", 384)), system.now()
  for _ = 1, 200 do
    assert(uv.fs_write(file, ("x"):rep(4096)))
    assert(uv.fs_fsync(file))
  end
  local elapsed = system.now() - started
  uv.fs_close(file)
  os.remove(path)
  return elapsed / 200 * 1000
end

local function machine(options)
  local cpus = uv.cpu_info()
  return ("Medians of %d, on %d cores (%s) with %.0f GiB of memory, where an append and its fsync take %.2f ms.\n")
    :format(options.rounds, #cpus, cpus[1].model, uv.get_total_memory() / 2 ^ 30, fsync_milliseconds())
end

-- The jobs that were not named keep their tables.
local function write_page(heading, medians, names)
  local before, old, after = system.read(PAGE):match("^(.*<!%-%- results %-%->\n)(.*)(<!%-%- end of results %-%->.*)$")
  assert(before, PAGE .. " has lost its markers")
  local tables, sections = {}, { heading }
  for text, name in (old .. "\n"):gmatch("(### [^\n]*%(`([%w-]+)`%)\n\n.-\n)\n") do
    tables[name] = text
  end
  for _, job in ipairs(jobs) do
    sections[#sections + 1] = (names.all or names[job.name]) and report.table(job, medians) or tables[job.name]
  end
  system.write(PAGE, before .. table.concat(sections, "\n") .. after)
  if names.all or names.orders then system.write("docs/performance.svg", report.chart(jobs[1], medians)) end
end

local options = parse(arg)
local trials, shown = choose(options.names)
trial.scale = options.scale
-- /tmp may be in memory, where an fsync is free.
system.make_directory(BUILD .. "/bench-data")
uv.os_setenv("TMPDIR", BUILD .. "/bench-data")

local medians, failed = measure(trials, options)
local sections = { machine(options) }
for _, job in ipairs(shown) do
  sections[#sections + 1] = report.table(job, medians)
end
local results = table.concat(sections, "\n")
io.write("\n", results)
if #failed > 0 then
  io.stderr:write("\nbench: these trials failed: ", table.concat(failed, " "), "\n")
  os.exit(1)
end
if options.write then write_page(sections[1], medians, options.names) end
