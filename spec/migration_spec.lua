local Host = require("spec.support.host")
local pretty = require("pl.pretty")
local system = require("spec.support.system")
local uv = require("luv")

local function listener(migrations)
  return ([[return {
    activationConfig = { destinationLookup = "in", timeout = "1s" },
    migrations = %s,
    onMessage = function(message, ctx) ctx.db:exec(message.body) end,
  }]]):format(pretty.write(migrations))
end

local BASE = [[
CREATE TABLE parent (id INTEGER PRIMARY KEY, name);
CREATE TABLE child (parent REFERENCES parent ON DELETE CASCADE);
INSERT INTO parent VALUES (1, 'a'), (2, 'a'); INSERT INTO child VALUES (1), (2);
]]

describe("migrations", function()
  local host
  local function start()
    host = Host.start({ listeners = { base = listener({ base = BASE }) } })
  end
  local function deploy(migrations, name)
    host:write_listener(name or "next", listener(migrations))
    return host:reload()
  end
  local function applied()
    return host:column("SELECT name FROM moonbean_migrations ORDER BY rowid")
  end

  describe("that are sound", function()
    before_each(start)

    it("run once, in name order, under names that all listeners share", function()
      local migrations = { base = BASE, ["10"] = "CREATE TABLE log (entry)" }
      for n = 11, 19 do
        migrations[tostring(n)] = ("INSERT INTO log VALUES (%d); -- and a comment"):format(n)
      end
      deploy(migrations)
      deploy(migrations, "twin")
      host:restart()
      assert.same({ 11, 12, 13, 14, 15, 16, 17, 18, 19 }, host:column("SELECT entry FROM log"))
      assert.equal(2, host:value("SELECT count(*) FROM parent"))
    end)

    it("may be saved again with CRLF, a BOM or a final blank line, but not edited", function()
      local resaved = "\239\187\191" .. BASE:gsub("\n", "\r\n") .. "\r\n"
      assert.not_matches("has changed", deploy({ base = resaved, fine = "CREATE TABLE fine (x)" }))
      assert.matches("migration base has changed", deploy({ base = BASE:gsub("'a'", "'b'"), late = "SELECT 1" }))
      assert.same({ "base", "fine" }, applied())
    end)

    it("rebuild a table without losing its children, and leave foreign keys on", function()
      deploy({
        rebuild = [[
          PRAGMA foreign_keys = OFF;
          CREATE TABLE wider (id INTEGER PRIMARY KEY, name, age);
          INSERT INTO wider SELECT *, 0 FROM parent;
          DROP TABLE parent;
          ALTER TABLE wider RENAME TO parent;
          PRAGMA foreign_keys = ON;]],
      })
      assert.same({ 1, 2 }, host:column("SELECT parent FROM child"))
      host:send("in", "DELETE FROM parent WHERE id = 1 AND age = 0")
      host:eventually(function() assert.same({ 2 }, host:column("SELECT parent FROM child")) end)
    end)

    it("may make search indexes, triggers that send, statistics and passing TEMP tables", function()
      deploy({
        rich = [[
          CREATE VIRTUAL TABLE words USING fts5(text);
          CREATE TRIGGER announce AFTER INSERT ON parent BEGIN
            INSERT INTO words VALUES (NEW.name);
            INSERT INTO moonbean_outbox (destination, body) VALUES ('announced', NEW.name);
          END;
          CREATE TEMP TABLE work AS SELECT * FROM parent; DROP TABLE work;
          ANALYZE; REINDEX; PRAGMA user_version = 7;]],
      })
      host:send("in", "INSERT INTO parent VALUES (3, 'moon bean')")
      host:eventually(function() return host:depth("announced") == 1 end)
      assert.equal("moon bean", host:value("SELECT text FROM words('bean')"))
      assert.equal(7, host:value("PRAGMA user_version"))
      assert.same({}, host:query("SELECT * FROM sqlite_stat1 WHERE tbl LIKE 'moonbean%'"))
    end)

    it("are not held up by a foreign key that another program broke", function()
      host:query("INSERT INTO child VALUES (99)")
      deploy({ more = "CREATE TABLE more (x)" })
      assert.same({ "base", "more" }, applied())
    end)
  end)

  describe("are refused together, leaving nothing behind, for", function()
    local SCHEMA = "SELECT sql FROM sqlite_schema WHERE sql NOT NULL ORDER BY 1"
    local schema
    setup(function()
      start()
      schema = host:column(SCHEMA)
    end)

    for sql, reason in pairs({
      ["CREATE TABEL x (y)"] = "syntax error",
      ["INSERT OR ROLLBACK INTO parent VALUES (1, 'b')"] = "UNIQUE",
      ["DELETE FROM parent"] = "a row of child refers to no row of parent",
      ["CREATE TABLE x (y REFERENCES parent (name))"] = "foreign key mismatch",
      ["COMMIT"] = "already runs in a transaction",
      ["SAVEPOINT x"] = "already runs in a transaction",
      ["ATTACH 'other.db' AS other"] = "ATTACH",
      ["VACUUM"] = "VACUUM",
      ["PRAGMA writable_schema = ON"] = "PRAGMA writable_schema is not allowed",
      ["PRAGMA application_id = 1"] = "PRAGMA application_id is not allowed",
      ["DROP TABLE moonbean_outbox"] = "host",
      ["DELETE FROM moonbean_migrations"] = "belongs to the host",
      ["CREATE TABLE MoonBean_x (y)"] = "belong to the host",
      ["CREATE INDEX x ON moonbean_outbox (body)"] = "belong to the host",
      ["CREATE TRIGGER x AFTER INSERT ON moonbean_once BEGIN SELECT 1; END"] = "belong to the host",
      ["ALTER TABLE moonbean_outbox ADD COLUMN x"] = "belong to the host",
      ["ALTER TABLE first RENAME TO moonbean_x"] = "starts with moonbean_",
      ["CREATE TEMP TABLE parent (x)"] = "TEMP",
      ["CREATE TABLE x (y REFERENCES moonbean_outbox)"] = "may not refer",
      ["WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT 1 FROM n) SELECT count(*) FROM n"] = "more than 1000 ms",
    }) do
      it(("%q"):format(sql), function()
        local log = deploy({ a = "CREATE TABLE first (x)", b = sql })
        assert.matches("migration b[^\n]*" .. reason, log)
        assert.same(schema, host:column(SCHEMA))
        assert.same({ "base" }, applied())
        assert.equal(2, host:value("SELECT count(*) FROM parent"))
      end)
    end
  end)

  describe("under moonbean check", function()
    local function check(migrations)
      host:write_listener("next", listener(migrations))
      local result = host:command({ "check", "--db", host.db })
      return result.status, result.stdout .. result.stderr
    end

    it("are tried with no database, and none is made", function()
      host = Host.new({ listeners = { base = listener({ base = BASE }) } })
      assert.equal(0, (check({ more = "ALTER TABLE parent ADD COLUMN age" })))
      assert.matches("migration more: no such table: absent", select(2, check({ more = "DROP TABLE absent" })))
      assert.is_nil(uv.fs_stat(host.db))
    end)

    it("are tried on the live tables and their first rows, which stay as they are", function()
      start()
      host:query([[CREATE TABLE "odd ""name" (x, y AS (x + 1)); INSERT INTO "odd ""name" VALUES (1), (1);
        CREATE VIRTUAL TABLE words USING fts5(text); CREATE VIEW names AS SELECT name FROM parent]])
      host:stop()
      local before = system.read(host.db)
      assert.equal(0, (check({ more = "INSERT INTO child VALUES (2); INSERT INTO words SELECT * FROM names" })))
      assert.matches("UNIQUE", select(2, check({ more = [[CREATE UNIQUE INDEX i ON "odd ""name" (y)]] })))
      assert.matches("migration base has changed", select(2, check({ base = "SELECT 1" })))
      assert.is_true(before == system.read(host.db))
    end)
  end)
end)
