local data_sources = require("spec.flow.data_sources")
local listeners = require("spec.support.listeners")
local system = require("spec.support.system")
local uv = require("luv")

local run, fail = listeners.run, listeners.fail

local MIB = 1024 * 1024
local TABLES = [[migrations = { t = [=[
  CREATE TABLE t (n INTEGER PRIMARY KEY, name TEXT, half DOUBLE PRECISION);
  WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c WHERE n < 20000)
  INSERT INTO t SELECT n, CASE WHEN n > 1 THEN 'row ' || n END, n / 2.0 FROM c;
  CREATE TABLE copies (n INTEGER);
  CREATE TABLE blobs (n INTEGER PRIMARY KEY, content TEXT);
]=] }]]
local ENDLESS = "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c) SELECT n FROM c"
local SUM = 20000 * 20001 / 2

describe("ctx.db:each #concurrent", function()
  data_sources.each(function(source)
    local host

    setup(function()
      host = source.start({
        read = listeners.probe({ destinationLookup = "read", memoryLimit = "8MiB", timeout = "90s" }, TABLES),
        write = listeners.probe({ destinationLookup = "write" }),
        none = listeners.probe({ destinationLookup = "none", transactionAttribute = "NOT_SUPPORTED" }),
        brief = listeners.probe({ destinationLookup = "brief", timeout = "200ms", maxSession = 1 }),
      })
    end)

    it("gives the rows that peek gives", function()
      assert.equal(1000, run(host, "read", [[
        local all, count = ctx.db:peek("SELECT * FROM t WHERE n <= 1000 ORDER BY n"), 0
        for row in ctx.db:each("SELECT * FROM t WHERE n <= :n AND :s = 'x' ORDER BY n", { n = 1000, s = "x" }) do
          count = count + 1
          assert(row.n == count and row.name == all[count].name and row.half == count / 2)
        end
        for _ in ctx.db:each("SELECT * FROM t WHERE n < 0") do error("there is no such row") end
        return count]]))
    end)

    it("keeps its parameters while it runs", function()
      assert.equal(19998, run(host, "read", [[
        local count = 0
        for _ in ctx.db:each("SELECT n FROM t WHERE name <> ?", ("row %d"):format(19999)) do
          count = count + 1
          if count % 1000 == 0 then collectgarbage() end
          local _ = ("wor %d"):format(count)
        end
        return count]]))
    end)

    it("takes little memory for many rows, read straight through or around a wait #resources", function()
      for _, wait in ipairs({ "", "if bytes == 0 then ctx:sleep(1) end" }) do
        local function peak()
          return system.read(("/proc/%d/status"):format(host.process.pid)):match("VmHWM:%s*(%d+)") * 1024
        end
        local before = peak()
        assert.equal(20000 * 5000, run(host, "read", ([[
          local bytes = 0
          for row in ctx.db:each("SELECT n, CAST(? AS TEXT) AS wide FROM t", ("x"):rep(5000)) do
            %s
            bytes = bytes + #row.wide
          end
          return bytes]]):format(wait)))
        assert.is_true(peak() - before < 25 * MIB)
      end
    end)

    it("sees one committed state, while its loop writes", function()
      for _, queue in ipairs({ "write", "none" }) do
        assert.equal(100, run(host, queue, [[
          ctx.db:exec("INSERT INTO copies SELECT n FROM t WHERE n <= 100")
          local count = 0
          for row in ctx.db:each("SELECT n FROM t WHERE n <= 100 UNION ALL SELECT n FROM copies WHERE n < 0") do
            ctx.db:exec("INSERT INTO copies VALUES (?)", -row.n)
            count = count + 1
          end
          ctx.db:exec("DELETE FROM copies")
          return count]]))
      end
    end)

    it("nests, with peeks and blocking calls inside, and runs side by side", function()
      assert.same({ SUM, 200, SUM }, run(host, "read", [[
        local sum, inner, paired = 0, 0, 0
        for row in ctx.db:each("SELECT n FROM t") do
          sum = sum + row.n
          if row.n % 100 == 0 then
            for other in ctx.db:each("SELECT n FROM t WHERE n >= ? AND n < ? ORDER BY n", row.n, row.n + 100) do
              inner = inner + ctx.db:peek("SELECT count(*) AS n FROM t WHERE n = ?", other.n)[1].n
              break
            end
          end
          if row.n == 7 then ctx:sleep(1) end
        end
        local left = ctx.db:each("SELECT n FROM t ORDER BY n")
        local right = coroutine.wrap(function()
          for row in ctx.db:each("SELECT n FROM t ORDER BY n") do coroutine.yield(row) end
        end)
        for row in left do paired = paired + (right().n == row.n and row.n) end
        assert(left() == nil and right() == nil)
        return { sum, inner, paired }]]))
    end)

    it("raises a statement's errors with their codes", function()
      assert.same({ "READONLY", "ERROR" }, run(host, "read", [[
        return { select(2, pcall(ctx.db.each, ctx.db, "DELETE FROM t")).code,
          select(2, pcall(ctx.db.each, ctx.db, "SELECT * FROM missing")).code }]]))
      assert.matches("two columns are named 'n'",
        (fail(host, "read", "for _ in ctx.db:each('SELECT n, n FROM t') do end")))
      local count = run(host, "read", [[
        local count = 0
        local _, problem = pcall(function()
          for _ in ctx.db:each("SELECT abs(-9223372036854775308 - n) AS n FROM t ORDER BY t.n") do count = count + 1 end
        end)
        return problem.code and count]])
      assert.is_true(count < 500)
    end)

    it("ends with its call", function()
      run(host, "brief", "kept = ctx.db:each('SELECT n FROM t WHERE n < 99'); kept()")
      assert.matches("valid only during the call", (fail(host, "brief", "kept()")))
      assert.matches("ran past its timeout", (fail(host, "brief", ("for _ in ctx.db:each(%q) do end"):format(ENDLESS))))
      assert.matches("32 loops open", (fail(host, "read",
        "local all = {}; for n = 1, 33 do all[n] = ctx.db:each('SELECT 1') end")))
    end)

    it("reads no further once its loop is left", function()
      assert.equal(300, run(host, "read", ([[
        local count = 0
        local function first() for row in ctx.db:each(%q) do return row.n end end
        for _ = 1, 100 do
          for _ in ctx.db:each(%q) do count = count + 1; break end
          count = count + first()
          pcall(function() for _ in ctx.db:each(%q) do count = count + 1; error("out") end end)
        end
        ctx:sleep(1)
        return count]]):format(ENDLESS, ENDLESS, ENDLESS)))
    end)

    if source.postgres then return end

    for way, wait in pairs({
      dawdles = "if not done() then os.execute('sleep 0.01') end",
      blocks = "while not done() do ctx:sleep(5) end",
    }) do
      it("lets the WAL be emptied while its loop " .. way, function()
        host:send("read", ([[
          local way, sum = %q, 0
          local function done() return os.rename(way, way) end
          for row in ctx.db:each("SELECT n FROM t") do
            if sum == 0 then io.open(way .. ".reached", "w"):close() end
            %s
            sum = sum + row.n
          end
          ctx:send(way, tostring(sum))]]):format(way, wait))
        host:eventually(function() return uv.fs_stat(("%s/%s.reached"):format(host.dir, way)) ~= nil end)
        for _ = 1, 30 do
          run(host, "write", "ctx.db:exec('REPLACE INTO blobs VALUES (1, randomblob(4000000))')")
          assert.is_true(uv.fs_stat(host.db .. "-wal").size < 80 * MIB)
        end
        host:write(way, "")
        assert.equal(tostring(SUM), listeners.await(host, way, 1)[1].body)
      end)
    end
  end)
end)
