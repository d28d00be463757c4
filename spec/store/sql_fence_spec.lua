local Host = require("spec.support.host")

-- Records what becomes of the statement in each message's body.
local LISTENER = [[return {
  activationConfig = { destinationLookup = "in", maxSession = 1, writerTimeout = "20s" },
  migrations = {
    fence = [=[CREATE TABLE results (code, text); CREATE TABLE t (x UNIQUE CHECK (x <> 'bad'));
      CREATE VIRTUAL TABLE words USING fts5(text); CREATE VIRTUAL TABLE boxes USING rtree(id, low, high);
      CREATE TABLE sly (x); CREATE TRIGGER sly AFTER INSERT ON sly BEGIN DELETE FROM moonbean_once; END]=],
  },
  onMessage = function(message, ctx)
    if message.type == "many" then
      for n = 1, 12000 do
        assert(ctx.db:value("SELECT " .. n % 6000 .. " + ?", 1) == n % 6000 + 1)
      end
    end
    local ok, problem = pcall(ctx.db[message.properties.call or "query"], ctx.db, message.body)
    ctx.db:exec("INSERT INTO results VALUES (?, ?)", ok and "OK" or problem.code, ok and "" or tostring(problem))
  end,
}]]

describe("a handler's SQL", function()
  local host, sent
  setup(function()
    host, sent = Host.start({ listeners = { fence = LISTENER } }), 0
  end)

  local function try(sql, headers)
    host:send("in", sql, headers)
    sent = sent + 1
    return host:eventually(function() return host:query("SELECT * FROM results WHERE rowid = " .. sent)[1] end)
  end

  for _, case in ipairs({
    { "COMMIT", "AUTH", "ctx:transaction" },
    { "ROLLBACK TO unit", "AUTH", "setRollbackOnly" },
    { "CREATE TABLE IF NOT EXISTS t (x)", "AUTH", "migrations" },
    { "CREATE TEMP TABLE moonbean_outbox (x)", "AUTH", "migrations" },
    { "DROP TABLE t", "AUTH", "migrations" },
    { "ANALYZE", "AUTH", "migrations" },
    { "ATTACH ':memory:' AS other", "AUTH", "keep the tables in this database" },
    { "PRAGMA synchronous = OFF", "AUTH", "only pragmas that read" },
    { "PRAGMA defer_foreign_keys = ON", "AUTH", "only pragmas that read" },
    { "PRAGMA wal_checkpoint", "AUTH", "only pragmas that read" },
    { "SELECT * FROM pragma_optimize", "AUTH", "only pragmas that read" },
    { "SELECT count(*) FROM main.MOONBEAN_once", "AUTH", "belongs to the host" },
    { "INSERT INTO sly VALUES (1)", "AUTH", "moonbean_once belongs to the host" },
    { "DELETE FROM moonbean_outbox", "AUTH", "may not be updated or deleted" },
    { "REPLACE INTO moonbean_outbox (rowid, destination) VALUES (1, 'x')", "CONSTRAINT_TRIGGER", "leave out the id" },
    { "SELECT fts3_tokenizer('simple')", "AUTH", "not allowed" },
    { "UPDATE sqlite_schema SET sql = ''", "ERROR", "may not be modified" },
    { "VACUUM", "ERROR", "VACUUM" },
    { "SELECT zeroblob(900000000)", "TOOBIG", "longer than" },
    { "INSERT INTO t VALUES (1); COMMIT", "ERROR", "more than one statement" },
    { "DELETE FROM results\0 WHERE 0", "ERROR", "NUL" },
    { " -- nothing", "ERROR", "no statement" },
    { "INSERT INTO t VALUES (1), (1)", "CONSTRAINT_UNIQUE", "t.x" },
    { "INSERT INTO t VALUES ('bad')", "CONSTRAINT_CHECK", "CHECK" },
    { "INSERT INTO t VALUES (1)", "READONLY", "peek only reads", "peek" },
    { "VACUUM INTO 'copy.db'", "READONLY", "peek only reads", "peek" },
    { "BEGIN", "AUTH", "not allowed", "peek" },
  }) do
    it(("is refused: %s %q"):format(case[4] or "query", case[1]), function()
      local result = try(case[1], { call = case[4] })
      assert.equal(case[2], result.code, result.text)
      assert.matches(case[3], result.text, 1, true)
      assert.equal(0, host:value("SELECT count(*) FROM t"))
    end)
  end

  for _, sql in ipairs({
    "\239\187\191SELECT 1;;\r\n -- the end",
    "PRAGMA TABLE_INFO(t)",
    "SELECT count(*) FROM pragma_table_info('t'), json_each('[1]'), sqlite_schema",
    "INSERT INTO words VALUES ('moon')",
    "SELECT * FROM words('moon')",
    "INSERT INTO boxes VALUES (1, 2, 3)",
    "INSERT INTO moonbean_outbox (destination, body) VALUES ('out', 'x') RETURNING id",
  }) do
    it(("is allowed: %q"):format(sql), function() assert.same({ code = "OK", text = "" }, try(sql)) end)
  end

  it("gives right answers with more statements than the cache holds", function()
    assert.equal("OK", try("SELECT 1", { type = "many" }).code)
  end)
end)
