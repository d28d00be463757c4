-- A build with the wrong LuaJIT.
local Host = require("spec.support.host")
local system = require("spec.support.system")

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
end)
