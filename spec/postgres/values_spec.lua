-- Values, placeholders and the fence, on a server whose settings are all unusual.
local Host = require("spec.support.host")
local Postgres = require("spec.support.postgres")
local listeners = require("spec.support.listeners")
local system = require("spec.support.system")

local MIGRATIONS = [[migrations = { ["001"] = [=[
  CREATE TYPE mood AS ENUM ('glad', 'sad, "so" sad');
  CREATE DOMAIN blob AS bytea;
  CREATE DOMAIN blobs AS blob[];
  CREATE TABLE t (i int, b bigint, n numeric, f float8, r real, s text, y bytea, o boolean, u uuid, j json, jb jsonb,
    at timestamptz, wall timestamp, d date, span interval, m mood[], dy blob, dys blobs, js jsonb[])]=] }]]

describe("SQL on PostgreSQL", function()
  local server, db, host
  local function run(code) return listeners.run(host, "probe", "local db = ctx.db; " .. code) end
  local function refusal(call) return run(("return select(2, pcall(db.query, db, %s))"):format(call)) end

  setup(function()
    server = Postgres.start({ settings = [[
      datestyle = 'German, DMY'
      timezone = 'Asia/Kathmandu'
      intervalstyle = sql_standard
      extra_float_digits = -3
      bytea_output = escape
      array_nulls = off
      standard_conforming_strings = off
      synchronous_commit = off
      client_encoding = 'SJIS']] })
    db = server:database()
    server:query("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")
    host = Host.start({
      config = { connections = { shop = db.connection, latin = { adapter = "postgres", url = server:url("latin") } } },
      listeners = {
        probe = listeners.probe({ destinationLookup = "probe", dataSourceLookup = "shop" }, MIGRATIONS),
        small = listeners.probe({ destinationLookup = "small", dataSourceLookup = "shop", memoryLimit = "2MiB" }),
        apart = listeners.probe({ destinationLookup = "apart", dataSourceLookup = "shop",
          transactionManagement = "BEAN" }),
        latin = listeners.probe({ destinationLookup = "latin", dataSourceLookup = "latin" }),
        ["lib/properties"] = system.read("spec/postgres/properties.lua"),
      },
    })
  end)

  before_each(function() db:query("TRUNCATE t") end)

  it("stores each type exactly", function()
    run([[db:write("INSERT INTO t (b, n, f, s, y, o, j, jb, at, m, dy, dys, js) VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?)",
      -9223372036854775807LL, "0.100000000000000000000000000010", 0.1 + 0.2, "é\\", "\0\\x41\255", false,
      '{"a":  1.10}', { id = 9007199254740993LL }, "2024-05-01T12:00:00.000001+02:00", { 'sad, "so" sad', json.null },
      "\\x41", { "\\x41\0" }, { { a = 1 }, { 2 } })]])
    assert.is_true(db:value([[SELECT b = -9223372036854775807 AND n::text = '0.100000000000000000000000000010'
      AND f = 0.1::float8 + 0.2::float8 AND s = E'\u00e9\\' AND encode(y, 'hex') = '005c783431ff' AND NOT o
      AND j::text = '{"a":  1.10}' AND jb ->> 'id' = '9007199254740993' AND extract(epoch FROM at) = 1714557600.000001
      AND m[1]::text = 'sad, "so" sad' AND m[2] IS NULL AND length(dy) = 4 AND length(dys[1]) = 5
      AND js[1] = '{"a": 1}' AND js[2] = '[2]' FROM t]]))
    assert.same({ b = "-9223372036854775807", n = "0.100000000000000000000000000010", f = true, s = "é\\", y = true,
      o = false, j = '{"a":  1.10}', jb = '{"id": 9007199254740993}', at = "2024-05-01T10:00:00.000001Z", m = true,
      dy = "\\x41", dys = { "\\x41\0" }, js = { '{"a": 1}', "[2]" } }, run([[local row = db:row("SELECT * FROM t")
      row.b, row.f, row.y = tostring(row.b), row.f == 0.1 + 0.2, row.y == "\0\\x41\255"
      row.m = row.m[1] == 'sad, "so" sad' and row.m[2] == json.null
      return row]]))
  end)

  it("reads and writes times in ISO 8601 and UTC, whatever the server's style and zone", function()
    assert.same({ a = "2024-02-03T04:05:00Z", b = "2024-02-03T04:05:00", c = "2024-02-03", d = "-1 days +02:00:00",
      e = "infinity", f = "0044-03-15 00:00:00+00 BC", g = { "2024-02-03T00:00:00Z" }, h = "on" },
        run([[return db:row([=[
      SELECT ?::timestamptz AS a, ?::timestamp AS b, ?::date AS c, ?::interval AS d, 'infinity'::timestamptz AS e,
        '0044-03-15 BC'::timestamptz AS f, ?::timestamptz[] AS g, current_setting('synchronous_commit') AS h]=],
      "2024-02-03 04:05", "2024-02-03T04:05Z", "2024-02-03", "-1 day 2 hours", { "2024-02-03" })]]))
  end)

  it("takes a lone list or JSON value, numbers past int64_t, and exact decimals", function()
    assert.same({ 2, '{"a": []}', "18446744073709551615", "1.10", 1, { { 1, 2 }, { 3, 4 } }, 3 }, run([[
      local sum = 0
      for row in db:each("SELECT unnest(?::int[]) AS n WHERE ?", { 1, 2 }, true) do sum = sum + row.n end
      return { db:value("SELECT count(*) FROM generate_series(1, 5) AS n WHERE n = ANY(?)", { 2, 4, 6 }),
        db:value("SELECT ?::jsonb", { a = json.array() }), db:value("SELECT ?::numeric", 18446744073709551615ULL),
        db:value("SELECT ?::numeric", json.decimal("1.10")), db:value("SELECT ?::int", true),
        db:value("SELECT :m::int[]", { m = { { 1, 2 }, { 3, 4 } } }), sum }]]))
  end)

  it("refuses a value that would change", function()
    for call, text in pairs({
      ['"INSERT INTO t (i) VALUES (?)", 1.5'] = "parameter 1: expected a whole number",
      ['"INSERT INTO t (i) VALUES (?)", 2^40'] = "out of range",
      ['"INSERT INTO t (f) VALUES (?)", 9007199254740993LL'] = "would round 9007199254740993",
      ['"INSERT INTO t (r) VALUES (:r)", { r = 12345678.91 }'] = "parameter :r: a real holds about 6 digits",
      ['"SELECT ?::real", 2^30'] = "a real holds about 6 digits",
      ['"SELECT ?::real", 536872000 + 32'] = "a real holds about 6 digits",
      ['"INSERT INTO t (s) VALUES (?)", "a\\0b"'] = "only a bytea can hold a NUL",
      ['"INSERT INTO t (s) VALUES (?)", "\\255"'] = "invalid byte sequence",
      ['"INSERT INTO t (s) VALUES (?)", 0/0'] = "expected a finite number",
      ['"INSERT INTO t (s) VALUES (?)", {}'] = "a table fills :named parameters only",
      ['"INSERT INTO t (y) VALUES (?)", 7'] = "expected a string",
      ['"INSERT INTO t (d) VALUES (?)", 20240101'] = "ISO 8601",
      ['"INSERT INTO t (d) VALUES (?)", "2024-01-01T23:30-05:00"'] = "would drop the time",
      ['"INSERT INTO t (wall) VALUES (?)", "2024-01-01T10:00+02:00"'] = "would drop the offset",
      ['"INSERT INTO t (jb) VALUES (?)", { print }'] = "function",
      ['"SELECT ?::text[]", { "a\\0" }'] = "NUL",
      ['"SELECT ?::int[]", { 1, nil, 3 }'] = "a list with no other keys",
      ['"SELECT ?::int[]", { 1, x = 2 }'] = "a list with no other keys",
      ['"SELECT ?::int[]", { { 1 }, { { 2 } } }'] = "alike in shape",
      ['"SELECT ?::int[]", { { 1 }, { 2, 3 } }'] = "malformed array",
      ['"SELECT ?::int[]", { {}, {} }'] = "not empty",
      ['"SELECT \'[0:1]={1,2}\'::int[] AS a"'] = "does not start at 1",
    }) do
      local problem = refusal(call)
      assert.equal("MISMATCH", problem.code, call)
      assert.matches(text, problem.message, 1, true)
    end
    assert.equal(0, db:value("SELECT count(*) FROM t"))
  end)

  it("converts to the database's encoding, or refuses", function()
    assert.same({ "é", 1, "22P05" }, listeners.run(host, "latin", [[local db = ctx.db
      return { db:value("SELECT ?", "é"), db:value("SELECT octet_length(?::text)", "é"),
        select(2, pcall(db.value, db, "SELECT ?", "€")).sqlstate }]]))
  end)

  for seed = 1, 3 do
    it("gives back random values unchanged, with seed " .. seed, function()
      assert.equal(400, run(("return require('properties').values(db, json, %d, 400)"):format(seed)))
    end)

    it("finds the placeholders in random SQL, and nothing else, with seed " .. seed, function()
      assert.equal(300, run(("return require('properties').placeholders(db, %d, 300)"):format(seed)))
    end)
  end

  it("numbers placeholders as SQLite does, and as PostgreSQL does", function()
    assert.same({ "bab", "bac", "aab" }, run([[return { db:value("SELECT $2 || $1 || $2", "a", "b"),
      db:value("SELECT ?2 || ?1 || ?", "a", "b", "c"), db:value("SELECT :x || :x || :y", "a", "b") }]]))
    assert.matches("numbered from 1", refusal('"SELECT ?0"').message)
  end)

  it("gives errors their sqlstate", function()
    assert.same({ "ERROR", "42P01" }, { refusal('"TABLE nowhere"').code, refusal('"TABLE nowhere"').sqlstate })
    assert.equal("22012", run([[return select(2, pcall(db.peek, db, "SELECT 1 / 0")).sqlstate]]))
    db:query("CREATE TABLE late (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    local problem = listeners.run(host, "apart", [[
      return select(2, pcall(ctx.db.exec, ctx.db, "INSERT INTO late VALUES (1), (1)"))]])
    assert.same({ "CONSTRAINT_UNIQUE", "23505" }, { problem.code, problem.sqlstate })
  end)

  it("refuses by name what would end the transaction, outlive it or touch our tables", function()
    for sql, name in pairs({
      ["/* x */ cOmMit"] = "COMMIT", ["END"] = "COMMIT", ["ABORT"] = "ROLLBACK", ["SAVEPOINT a"] = "SAVEPOINT",
      ["SELECT 1; COMMIT"] = "COMMIT", ["PREPARE TRANSACTION 'a'"] = "COMMIT",
      ["SET TRANSACTION READ ONLY"] = "isolation",
      ["SET search_path = a"] = "SET LOCAL", ["SET ROLE postgres"] = "SET LOCAL", ["RESET ALL"] = "RESET",
      ["SET LOCAL synchronous_commit = off"] = "synchronous_commit", ["DISCARD ALL"] = "DISCARD",
      ["LISTEN a"] = "LISTEN",
      ["SELECT set_config('a.b', lower('true'), false)"] = "set_config", ["PREPARE a AS SELECT 1"] = "PREPARE",
      ["SELECT set_config('DateStyle', 'SQL', true)"] = "DateStyle", ["DEALLOCATE ALL"] = "DEALLOCATE",
      ['SELECT pg_catalog."pg_advisory_lock" (1)'] = "pg_advisory_xact_lock", ["COPY t FROM STDIN"] = "COPY",
      ["DECLARE a CURSOR WITH HOLD FOR SELECT 1"] = "WITH HOLD", ["CREATE TEMP TABLE a (n int)"] = "migrations",
      ["SELECT 1 INTO TEMP a"] = "SELECT INTO", ["EXPLAIN ANALYZE CREATE TABLE a AS SELECT 1"] = "CREATE",
      ["DO 'BEGIN END'"] = "DO", ["DELETE FROM moonbean.inbox"] = "moonbean",
      ['TABLE "moonbean" . messages'] = "moonbean",
    }) do
      local problem = refusal(("%q"):format(sql))
      assert.equal("AUTH", problem.code, sql)
      assert.matches(name, problem.message, 1, true)
    end
  end)

  it("allows what only looks like that, and what ends with the handler", function()
    assert.equal("acme", run([[
      db:exec("SELECT 'COMMIT; moonbean.inbox' AS moonbean, 1 AS \"into\" -- ; COMMIT")
      db:exec("SELECT moonbean.send('elsewhere', 'x'), pg_advisory_xact_lock(1)")
      db:exec("SET CONSTRAINTS ALL IMMEDIATE")
      db:exec("SET LOCAL work_mem = '5MB'")
      db:exec("SELECT set_config('app.tenant', ?, true)", "acme")
      return db:value("SELECT current_setting('app.tenant')")]]))
    assert.equal("", run([[return db:value("SELECT coalesce(current_setting('app.tenant', true), '')")]]))
  end)

  it("does not gather a row that is far past memoryLimit", function()
    local reason = listeners.fail(host, "small", [[ctx.db:value("SELECT repeat('x', 100000000)")]])
    assert.matches("a row is larger than memoryLimit", reason)
  end)

  it("keeps few statements prepared, and few writes outstanding", function()
    assert.is_true(run([[for n = 1, 700 do db:write("INSERT INTO t (i) VALUES (" .. n .. ")") end
      for n = 1, 30000 do db:write("INSERT INTO t (i) VALUES (?)", n) end
      return db:value("SELECT count(*) <= 260 FROM pg_prepared_statements")]]))
    assert.equal(30700, db:value("SELECT count(*) FROM t"))
  end)

  it("follows a table that another program changes, at no cost in attempts", function()
    db:query("CREATE TABLE changing (a text)")
    local code = [[db:write("INSERT INTO changing (a) VALUES (?)", "\\x41")
      return db:query("SELECT * FROM changing")]]
    assert.same({ { a = "\\x41" } }, run(code))
    db:query("TRUNCATE changing; ALTER TABLE changing ALTER a TYPE bytea USING NULL")
    assert.same({ { a = "\\x41" } }, run(code))
    db:query("TRUNCATE changing; ALTER TABLE changing ADD b int DEFAULT 1")
    assert.same({ { a = "\\x41", b = 1 } }, run(code))
  end)
end)
