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

  describe("beside a table that takes longer than their timeout to check", function()
    -- Each of 300,000 rows has 500 keys, which the file need not store.
    setup(function()
      start()
      host:query(([[
        CREATE TABLE customer (id TEXT PRIMARY KEY, name); INSERT INTO customer VALUES ('c', 'a');
        CREATE TABLE orders (id INTEGER PRIMARY KEY, note, customer %s);
        INSERT INTO orders SELECT value, '', 'c' FROM generate_series(1, 300000);]])
        :format((" REFERENCES customer"):rep(500)))
    end)

    for index, sql in ipairs({
      "CREATE TABLE unrelated (x)",
      "CREATE TABLE refund (id REFERENCES orders); INSERT INTO refund VALUES (7)",
      "ALTER TABLE customer ADD COLUMN age; UPDATE customer SET age = 1",
      "ALTER TABLE orders ADD COLUMN payer REFERENCES customer",
      "INSERT INTO customer (id) VALUES ('d')",
      "INSERT INTO orders (customer) VALUES ('c'); UPDATE orders SET note = 'x' WHERE id IN (1, 300000)",
      "CREATE INDEX by_name ON customer (name); DROP INDEX by_name",
      "ALTER TABLE orders RENAME TO sales; ALTER TABLE sales RENAME TO orders",
      "DELETE FROM child; DELETE FROM parent",
    }) do
      it(("do not read it for %q"):format(sql), function()
        local before = host.process:cpu_seconds()
        assert.not_matches("migration quick%d:", deploy({ ["quick" .. index] = sql }))
        assert.equal("quick" .. index, table.remove(applied()))
        assert.is_true(host.process:cpu_seconds() - before < 0.5)
      end)
    end

    it("count the check against the timeout when it must be read", function()
      assert.matches("foreign keys that it may break, it ran for more than 1000 ms",
        deploy({ slow = "DELETE FROM customer WHERE id <> 'c'" }))
    end)
  end)

  it("are refused exactly when a check of the whole database finds more broken keys", function()
    local SCHEMA = [[
      CREATE TABLE p (id INTEGER PRIMARY KEY, code TEXT COLLATE NOCASE UNIQUE, n, twice AS (n * 2) UNIQUE);
      CREATE TABLE c (id INTEGER PRIMARY KEY, p REFERENCES P, code REFERENCES p (CODE), twice REFERENCES p (twice));
      CREATE TABLE w (a, b, p REFERENCES p, PRIMARY KEY (b, a)) WITHOUT ROWID;
      CREATE TABLE g (a, b, n, c AS (n + 1) REFERENCES c, FOREIGN KEY (b, a) REFERENCES w);
      CREATE TABLE spare (id INTEGER PRIMARY KEY, p REFERENCES P, code REFERENCES p (CODE), twice REFERENCES p (twice));
      CREATE TABLE t (x); CREATE TRIGGER t AFTER INSERT ON t BEGIN DELETE FROM p WHERE id = NEW.x; END;
      INSERT INTO p VALUES (1, 'a', 1), (2, 'b', 2), (3, '3', 3); INSERT INTO w VALUES (1, 2, 1), (2, 1, NULL);
      INSERT INTO c VALUES (1, 1, 'A', 4), (2, 2, 3, NULL); INSERT INTO g VALUES (1, 2, 0);
      INSERT INTO spare VALUES (50, 9, NULL, NULL);]]
    local STEPS = {
      "INSERT OR IGNORE INTO c (p) VALUES (#)", "INSERT INTO c (code) VALUES (#)", "UPDATE c SET p = # WHERE id = #",
      "UPDATE OR REPLACE c SET id = # + 1 WHERE id = #", "UPDATE OR IGNORE c SET rowid = rowid + 100 WHERE id > #",
      "DELETE FROM p WHERE id = #", "DELETE FROM c", "DELETE FROM spare", "INSERT INTO t VALUES (#)",
      "REPLACE INTO p VALUES (# + 5, 'b', NULL)", "UPDATE OR IGNORE p SET n = # + 5 WHERE id = #",
      "UPDATE OR IGNORE p SET rowid = 9 WHERE id = #", "INSERT OR IGNORE INTO p (id) VALUES (# + 5)",
      "INSERT INTO p (id) VALUES (#) ON CONFLICT DO UPDATE SET code = NULL", "REPLACE INTO w VALUES (#, #, #)",
      "UPDATE OR IGNORE w SET a = #", "INSERT INTO g VALUES (#, #, NULL)", "UPDATE g SET n = #",
      "INSERT OR IGNORE INTO c SELECT * FROM spare", "ALTER TABLE c RENAME TO d; ALTER TABLE d RENAME TO c",
      "ALTER TABLE c RENAME p TO q; UPDATE c SET q = #; ALTER TABLE c RENAME q TO p",
      "ALTER TABLE g RENAME TO g@; CREATE TABLE g (a, b, n)", "DROP TABLE g; CREATE TABLE g (a, b, n)",
      "CREATE TABLE n@ (x); INSERT INTO n@ VALUES (1); ALTER TABLE n@ ADD y DEFAULT # REFERENCES p",
      "CREATE TABLE n@ (x REFERENCES absent); INSERT INTO n@ VALUES (nullif(#, 1))",
      "CREATE TABLE n@ (_rowid_, x REFERENCES p); INSERT INTO n@ VALUES ('x', #)",
      "CREATE TABLE n@ (id INTEGER PRIMARY KEY, p REFERENCES P, code REFERENCES p (CODE), twice REFERENCES p (twice));"
        .. "INSERT INTO n@ SELECT * FROM spare",
    }
    local COUNT = "SELECT count(*) FROM pragma_foreign_key_check;"
    host = Host.new()
    host:query(SCHEMA)
    math.randomseed(12)
    local refused = 0
    for case = 1, 150 do
      local steps = { STEPS[case % #STEPS + 1] }
      for index = 2, math.random(3) do
        steps[index] = STEPS[math.random(#STEPS)]
      end
      for index, step in ipairs(steps) do
        steps[index] = step:gsub("#", function() return math.random(4) end):gsub("@", index)
      end
      local sql = table.concat(steps, "; ")
      local oracle = system.run({ "sqlite3", "-bail", ":memory:", SCHEMA .. COUNT .. sql .. ";" .. COUNT })
      local before, after = oracle.stdout:match("(%d+)\n(%d+)")
      host:write_listener("next", listener({ next = sql }))
      local result = host:command({ "check", "--db", host.db })
      local breaks = (result.stdout .. result.stderr):find("breaks a foreign key") ~= nil
      assert.equal(tonumber(after) > tonumber(before), breaks, sql)
      assert.equal(breaks, result.status ~= 0, result.stdout .. result.stderr)
      refused = refused + (breaks and 1 or 0)
    end
    assert.is_true(refused > 30 and refused < 120)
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
