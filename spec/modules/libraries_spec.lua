-- Other people's modules in lib/. They come from Debian's packages, and the host is kept from finding them there.
local Host = require("spec.support.host")
local system = require("spec.support.system")
local uv = require("luv")

local ONLY_LIB = { LUA_PATH = "/nowhere/?.lua", LUA_CPATH = "/nowhere/?.so" }

local function succeed(argv, options)
  local result = system.run(argv, options)
  assert(result.status == 0, result.stdout .. result.stderr)
  return result.stdout
end

local function debian(module, version)
  return system.read((assert(package.searchpath(module, package.cpath)):gsub("5%.1", version or "5.1")))
end

-- Stores what an expression gives for each message. It is also evaluated as the script loads.
local function evaluator(expression, queue)
  return ([[local function value() return %s end
  value()
  return {
    activationConfig = { destinationLookup = %q },
    migrations = { one = "CREATE TABLE IF NOT EXISTS answers (value TEXT)" },
    onMessage = function(_, ctx) ctx.db:exec("INSERT INTO answers VALUES (?)", value()) end,
  }]]):format(expression, queue or "ask")
end

local function ask(host)
  local before = #host:column("SELECT value FROM answers")
  host:send("ask", "")
  return host:eventually(function() return host:column("SELECT value FROM answers")[before + 1] end)
end

-- A C module whose value is the text.
local function compile(entry, text, ...)
  local path = system.temporary_directory() .. "/module.so"
  succeed({ "gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", path, ... }, { stdin = ([[
    void lua_pushstring(void *, const char *);
    int %s(void *L) { lua_pushstring(L, %s); return 1; }]]):format(entry, text) })
  return system.read(path)
end

describe("third-party modules", function()
  local EXPRESSION = [[require("cjson.safe").encode({ require("lpeg").match(require("lpeg").R("09") ^ 1, "42x"),
    require("pl.stringx").title("new order"), require("shop.tax"), require("cjson").decode("[7]")[1] })]]
  local ANSWER = '[3,"New Order",20,7]'

  for layout, places in pairs({
    ["directly in lib/"] = { lua = "lib/", c = "lib/" },
    ["in a LuaRocks tree at lib/"] = { lua = "lib/share/lua/5.1/", c = "lib/lib/lua/5.1/" },
    ["in a tree below lib/"] = { lua = "lib/lua_modules/share/lua/5.1/", c = "lib/lua_modules/lib/lua/5.1/" },
  }) do
    it("load in run, check and test, " .. layout, function()
      local host = Host.new({ env = ONLY_LIB, listeners = {
        answer = evaluator(EXPRESSION),
        [places.lua .. "shop/tax/init"] = "return 20",
        answer_spec = ([[it("works", function()
          local host = require("moonbean.testing").start("answer")
          host:send("ask", "")
          assert.same({ %q, %q }, { host:value("SELECT value FROM answers"), %s })
        end)]]):format(ANSWER, ANSWER, EXPRESSION),
      } })
      host:write("listeners/" .. places.c .. "lpeg.so", debian("lpeg"))
      host:write("listeners/" .. places.c .. "cjson.so", debian("cjson"))
      succeed({ "cp", "-rL", "/usr/share/lua/5.1/pl", host.listeners_dir .. "/" .. places.lua })
      assert.equal(ANSWER, ask(host:restart()))
      succeed({ Host.executable, "check" }, { cwd = host.dir, env = ONLY_LIB })
      -- Busted needs C modules of its own.
      local needed = host.dir .. "/needed"
      succeed({ "cp", "-rL", package.searchpath("lpeg", package.cpath):match("(.*)/"), needed })
      succeed({ "rm", needed .. "/lpeg.so", needed .. "/cjson.so" })
      assert.matches("1 success / 0 failures / 0 errors",
        succeed({ Host.executable, "test" }, { cwd = host.dir, env = { LUA_CPATH = needed .. "/?.so" } }))
    end)
  end

  it("are found where Debian installs them, unless lib/ has its own", function()
    local host = Host.start({ listeners = {
      answer = evaluator([[require("cjson").encode({ require("lpeg"), require("version") })]]),
      ["lib/lpeg"] = "return 'mine'",
      ["lib/version"] = "return 'outside the tree'",
      ["lib/share/lua/5.1/version"] = "return 'in the tree'",
      ["lib/share/lua/5.4/cjson"] = "return 1 // 0",
    } })
    assert.equal('["mine","outside the tree"]', ask(host))
  end)

  it("have the entry points that Lua gives nested and versioned names", function()
    local host = Host.new({ listeners = { answer = evaluator([[require("shop.core") .. require("v2-money")]]) } })
    host:write("listeners/lib/shop/core.so", compile("luaopen_shop_core", '"nested, "'))
    host:write("listeners/lib/v2-money.so", compile("luaopen_money", '"versioned"'))
    assert.equal("nested, versioned", ask(host:restart()))
  end)

  it("change at a reload and not before, however the library is replaced #concurrent", function()
    local function version(number)
      return compile("luaopen_word", ('"v%d"'):format(number), "-Wl,-soname,libword.so.1", "-Wl,-z,nodelete")
    end
    local host = Host.new({ listeners = { answer = evaluator([[require("word")]]) } })
    local path = host:write("listeners/lib/word.so", version(1))
    assert.equal("v1", ask(host:restart()))

    system.write(path, version(2):sub(1, 5000))
    assert.matches("word.so is cut short", host:reload())
    system.write(path, version(2))
    assert.equal(0, host:command({ "restart", "answer" }).status)
    assert.equal("v1", ask(host))
    host:reload()
    assert.equal("v2", ask(host))

    for number = 3, 4 do
      system.write(path .. "." .. number, version(number))
      assert(os.remove(path) and uv.fs_symlink("word.so." .. number, path))
      host:reload()
      assert.equal("v" .. number, ask(host))
    end
    for _ = 1, 5 do
      assert.equal(0, host:command({ "restart", "answer" }).status)
    end
    local open = succeed({ "ls", "-l", ("/proc/%d/fd"):format(host.process.pid) })
    assert.equal(4, select(2, open:gsub("lua%-module", "")))
  end)

  it("take their room once, however many listeners there are #resources", function()
    local host = Host.new()
    for number = 1, 40 do
      host:write_listener("answer" .. number, evaluator("1", "ask" .. number))
    end
    host:write_listener("lib/large", "--" .. ("x"):rep(4e6))
    assert.is_true(host:restart().process:figure("VmRSS") < 60000)
  end)
end)

describe("a module that cannot work", function()
  local function with_byte(text, position, byte)
    return text:sub(1, position - 1) .. string.char(byte) .. text:sub(position + 1)
  end

  local function refusal(file, content, module)
    local host = Host.new({ listeners = { user = evaluator(("require(%q)"):format(module or file:match("(%w+)%.%a+$"))),
      neighbour = evaluator("1", "other") } })
    host:write("listeners/lib/" .. file, content)
    local result = host:command({ "check", "--json" }, { env = ONLY_LIB })
    assert.equal(1, result.status)
    local listeners = require("dkjson").decode(result.stdout).listeners
    assert.same({ "ok", "failed" }, { listeners[1].result, listeners[2].result })
    return listeners[2].error
  end

  for _, version in ipairs({ "5.2", "5.3", "5.4" }) do
    it("is named if it was built for Lua " .. version, function()
      for _, module in ipairs({ "lpeg", "cjson" }) do
        assert.matches("lib/" .. module .. ".so was built for another Lua, since it calls luaL?_[%a_]+; build it for",
          refusal(module .. ".so", debian(module, version)))
      end
    end)
  end

  for expected, case in pairs({
    ["lib/lpeg.so was built for another kind of processor"] = { "lpeg.so", with_byte(debian("lpeg"), 19, 20) },
    ["lib/lpeg.so is not a shared library for Linux"] = { "lpeg.so", "\207\250\237\254 as on a Mac" },
    ["lib/other.so has no function luaopen_other"] = { "other.so", debian("lpeg") },
    ["module 'lpeg.missing' not found"] = { "lpeg.so", debian("lpeg"), "lpeg.missing" },
    ["5.4/lpeg.so is for Lua 5.4: install it with luarocks --lua-version 5.1"] = { "lib/lua/5.4/lpeg.so", "" },
    ["(the language is Lua 5.1, which has no //)"] = { "half.lua", "local url = 'http://a'\r\nreturn 7 // 2\r\n" },
    ["(the language is Lua 5.1, which has no <const>)"] = { "half.lua", "local half <const> = 0.5" },
    ["lib/half.lua is compiled bytecode"] = { "half.lua", "\27LuaT\0" },
  }) do
    it("fails only its users, with: " .. expected, function()
      assert.matches(expected, refusal(unpack(case)), 1, true)
    end)
  end

  it("names a library that it needs and the machine lacks", function()
    local directory = system.temporary_directory()
    system.write(directory .. "/libgone.so", compile("unused", "0"))
    assert.matches("cannot load listeners/lib/word.so: libgone.so: cannot open",
      refusal("word.so", compile("luaopen_word", "0", "-Wl,--no-as-needed", "-L" .. directory, "-lgone")))
  end)

  it("is refused wherever its file was cut", function()
    local whole = debian("lpeg")
    math.randomseed(13)
    for _, size in ipairs({ 4, 63, 64, #whole - 1, math.random(500), math.random(#whole), math.random(#whole) }) do
      assert.matches("lpeg.so is cut short", refusal("lpeg.so", whole:sub(1, size)))
    end
  end)
end)
