-- Holds what took effect against each client's own record of what it was told.
local json = require("dkjson")
local listeners = require("spec.torture.listeners")
local system = require("spec.support.system")

local oracle = {}

-- `sent` is the record, with a row for each message. `owed` has the hops that must be there, and those that may.
local TABLES = [[
CREATE TEMP TABLE sent (source, n, fate, sends, ordered, sure, recent, PRIMARY KEY (source, n)) WITHOUT ROWID;
INSERT INTO sent SELECT source, value, fate, sends, ordered, sure, recent FROM units, generate_series(first, last);
CREATE TEMP TABLE taken AS SELECT rowid AS place, * FROM hops;
CREATE TEMP TABLE tokens (id, token);
CREATE TEMP TABLE owed (stage, source, n, sure);
UPDATE sent SET sure = 1 WHERE NOT sure AND (source, n) IN (SELECT source, n FROM hops);
]]

local OWED = "INSERT INTO owed SELECT '%s', source, n, %s FROM sent WHERE fate = 'confirmed' AND %s;"

-- Only the first of its copies counts where an outlet has no dedup id.
local FORWARDED = [[
ATTACH '%s' AS sink;
INSERT INTO taken SELECT min(rowid), * FROM sink.hops GROUP BY %s;
]]

local CHECKS = {
  { "lost", "SELECT stage, source, n FROM owed WHERE sure EXCEPT SELECT stage, source, n FROM taken" },
  { "applied twice", "SELECT stage, source, n FROM taken GROUP BY 1, 2, 3 HAVING count(*) > 1" },
  { "refused, yet applied", "SELECT stage, source, n FROM taken JOIN sent USING (source, n) WHERE fate = 'refused'" },
  { "never sent", "SELECT stage, source, n FROM taken EXCEPT SELECT stage, source, n FROM owed" },
  {
    "stored more often than sent",
    "SELECT source, n FROM repeats JOIN sent USING (source, n) GROUP BY 1, 2 HAVING count(*) >= sends",
  },
  {
    "out of order",
    [[SELECT * FROM (SELECT stage, source, n, lag(n) OVER (PARTITION BY stage, grp ORDER BY place) AS previous
      FROM taken JOIN sent USING (source, n) WHERE ordered) WHERE previous > n]],
  },
  { "a step gave two results", "SELECT id FROM tokens GROUP BY 1 HAVING count(DISTINCT token) > 1" },
  { "left behind", "SELECT name FROM moonbean_steps UNION ALL SELECT id FROM moonbean_timers" },
  { "migrated twice", "SELECT version FROM migrated GROUP BY 1 HAVING count(*) > 1" },
  { "corrupt", "SELECT * FROM pragma_integrity_check WHERE schema = 'main' AND integrity_check <> 'ok'" },
}

local function record(scenario)
  local lines = { "CREATE TEMP TABLE units (source, first, last, fate, sends, ordered, sure, recent);" }
  for _, client in ipairs(scenario.clients) do
    local way = client.way
    for _, unit in ipairs(client.units) do
      local ordered = way.order == true or way.order == "first send" and unit.sends == 1
      local recent = unit.life == scenario.life
      lines[#lines + 1] = ("INSERT INTO units VALUES ('%s', %d, %d, '%s', %d, %s, %s, %s);"):format(client.name,
        unit.first, unit.last, assert(unit.fate), unit.sends, ordered, recent or not way.lossy, recent)
    end
  end
  return table.concat(lines, "\n")
end

local function script(scenario)
  local parts, outlet = { "PRAGMA temp_store = MEMORY;", record(scenario), TABLES }, scenario.outlet
  parts[#parts + 1] = (".import --schema temp '%s/tokens' tokens"):format(scenario.host.dir)
  for _, item in ipairs(scenario.suspects) do
    parts[#parts + 1] = ("UPDATE sent SET ordered = 0 WHERE source = '%s' AND n = %d;"):format(item.source, item.n)
  end
  for _, stage in ipairs(scenario.stages) do
    parts[#parts + 1] = OWED:format(stage.name, "sure", stage.wants)
  end
  if outlet then
    parts[#parts + 1] = FORWARDED:format(scenario.sink.db, outlet.lossy and "source, n" or "rowid")
    parts[#parts + 1] = OWED:format("sink", outlet.lossy and "sure AND recent" or "sure", listeners.FORWARDED)
  end
  for _, check in ipairs(CHECKS) do
    parts[#parts + 1] = ("CREATE TEMP TABLE found AS %s; SELECT '%s: ' || count(*) || ', such as' FROM found"
      .. " HAVING count(*); SELECT * FROM found LIMIT 5; DROP TABLE found;"):format(check[2], check[1])
  end
  return table.concat(parts, "\n")
end

-- The codes that the manual calls worth retrying, and the one that SQLite gives another program.
local PASSING = { full = true, no_space = true, system = true, unavailable = true, SQLITE_BUSY = true,
  SQLITE_BUSY_RECOVERY = true }

--- Returns what is wrong, as text that is empty if nothing is.
function oracle.judge(scenario)
  local result = system.run({ "sqlite3", "-bail", "-cmd", ".timeout 20000", scenario.host.db },
    { stdin = script(scenario), seconds = 600 })
  local findings = result.stdout .. result.stderr
  for _, client in ipairs(scenario.clients) do
    for code in pairs(client.refusals) do
      if not PASSING[code] then
        findings = ("%s%s was refused for good: %s\n"):format(findings, client.name, json.encode(client.refusals))
      end
    end
  end
  return findings
end

return oracle
