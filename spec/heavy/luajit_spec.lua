-- The ways of building LuaJIT that an ordinary build does not try.
local Host = require("spec.support.host")
local system = require("spec.support.system")
local uv = require("luv")

local BUILD_SECONDS = 900

local function succeed(argv, options)
  options = options or {}
  options.seconds = BUILD_SECONDS
  local result = system.run(argv, options)
  assert(result.status == 0, table.concat(argv, " ") .. ":\n" .. (result.stdout .. result.stderr):sub(-4000))
  return result.stdout
end

describe("LuaJIT", function()
  it("from the distribution gives a host that refuses to run", function()
    local build = Host.executable:match("(.*)/")
    succeed({ "cmake", "--build", build, "--target", "moonbean-stock-luajit" })
    for _, command in ipairs({ "run", "check", "test" }) do
      local result = system.run({ build .. "/spec/stock_luajit/moonbean-stock-luajit", command },
        { cwd = system.temporary_directory() })
      assert.equal(1, result.status)
      assert.matches("lacks Moonbean's patches", result.stderr)
    end
  end)

  it("from Debian 13's source package takes the patches, and keeps every digit", function()
    local directory = system.temporary_directory()
    succeed({ uv.cwd() .. "/scripts/trixie-apt", "source", "luajit" }, { cwd = directory })
    local source = succeed({ "find", directory, "-maxdepth", "1", "-type", "d", "-name", "luajit-*" }):match("[^\n]+")
    local build = directory .. "/build"
    succeed({ "cmake", "-B", build, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Debug", "-DMOONBEAN_SHARED=ON",
      "-DMOONBEAN_LUAJIT_SOURCE=" .. source })
    succeed({ "cmake", "--build", build })
    assert.matches("[1-9]%d* successes / 0 failures / 0 errors",
      succeed({ build .. "/moonbean", "test", "spec/inside/numbers_spec.lua" }))
  end)
end)
