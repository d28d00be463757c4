-- Whole numbers as text, interpreted and compiled. The C library's printf is the oracle.
local buffer = require("string.buffer")
local ffi = require("ffi")
local json = require("moonbean.json")

ffi.cdef("int snprintf(char *, size_t, const char *, ...);")

local function printf(format, value)
  local out = ffi.new("char[400]")
  return ffi.string(out, ffi.C.snprintf(out, 400, format, value))
end

local file = io.tmpfile()
local function written(value)
  file:seek("set")
  file:write(value, "\n")
  file:seek("set")
  return file:read("*l")
end

-- Each turns x into its text. They are source, so that each run compiles a loop of its own.
local CONVERSIONS = {
  "tostring(x)", "x .. ''", "'' .. x", "('<' .. x .. '>'):sub(2, -2)", "(7 .. x):sub(2)",
  "(x .. x):sub(#tostring(x) + 1)",
  "('%s'):format(x)", "('%d'):format(x)", "('%i'):format(x)", "('%q'):format(x):sub(2, -2)",
  "('%30d'):format(x):match('%S+')", "('%-30s'):format(x):match('%S+')", "string.format(x)",
  "table.concat({ x })", "table.concat({ 'a', x, 'b' }, ','):sub(3, -3)", "table.concat({ '', '' }, x)",
  "string.rep(x, 1)", "string.sub(x, 1)", "string.upper(x)", "string.reverse(x):reverse()", "string.match(x, '.*')",
  "('a'):gsub('a', x)", "('a'):gsub('a', { a = x })", "('a'):gsub('a', function() return x end)",
  "select(2, pcall(function() error(x) end)):match('%S+$')", "select(2, pcall(assert, false, x)):match('%S+$')",
  "buffer.new():put(x):get()", "buffer.new():putf('%d', x):get()", "written(x)",
}

local function draw(count, make)
  local cell, values = ffi.new("union { double real; int64_t integer; uint16_t parts[4]; }"), {}
  for index = 1, count do
    for part = 0, 3 do
      cell.parts[part] = math.random(0, 0xFFFF)
    end
    values[index] = make(cell)
  end
  return values
end

local function shortened(cell)
  return bit.arshift(cell.integer, math.random(0, 1) * math.random(0, 62))
end

local KINDS = {
  { name = "numbers", format = "%.0f", make = function(cell) return tonumber(shortened(cell)) end,
    edges = { 0, 1, -1, 2 ^ 31, 1e14 - 1, 1e14, -1e14, 1e15, 4104766822976631, 2 ^ 52, 2 ^ 53, 2 ^ 53 + 2, 2 ^ 63,
      -2 ^ 63, 2 ^ 64, 1e21, 1e100, -1.7976931348623157e308 } },
  { name = "huge numbers", format = "%.0f", edges = {},
    make = function(cell) return tonumber(cell.integer) * 2 ^ math.random(0, 960) end },
  { name = "int64_t", format = "%lld", make = shortened,
    edges = { 0LL, -1LL, 9007199254740993LL, 9223372036854775807LL, -9223372036854775807LL - 1 } },
  { name = "uint64_t", format = "%llu", make = function(cell) return shortened(cell) + 0ULL end,
    edges = { 0ULL, 9223372036854775808ULL, 18446744073709551615ULL } },
}

local function convert_all(conversion, values)
  return assert(load(([[
    local values, buffer, written = ...
    local texts = {}
    for index = 1, #values do
      local x = values[index]
      texts[index] = %s
    end
    return texts]]):format(conversion)))(values, buffer, written)
end

for _, mode in ipairs({ "off", "on" }) do
  describe("with the compiler " .. mode, function()
    setup(function() jit[mode]() end)
    teardown(function() jit.on() end)

    for _, kind in ipairs(KINDS) do
      it("every conversion of " .. kind.name .. " gives all the digits", function()
        jit.flush()
        math.randomseed(11)
        local values, wanted = draw(400, kind.make), {}
        table.move(kind.edges, 1, #kind.edges, #values + 1, values)
        for index, value in ipairs(values) do
          wanted[index] = printf(kind.format, value)
        end
        for _, conversion in ipairs(CONVERSIONS) do
          for index, text in ipairs(convert_all(conversion, values)) do
            if text ~= wanted[index] then error(("%s gave %s for %s"):format(conversion, text, wanted[index])) end
          end
        end
      end)
    end

    it("a constant has all its digits too", function()
      for _ = 1, 200 do
        assert("pay-" .. 4104766822976631 == "pay-4104766822976631")
        assert(("%d %u"):format(-1ULL, 2 ^ 64) == "18446744073709551615 18446744073709551616")
      end
    end)

    it("a fraction has 14 digits, and an explicit format means what it does in C", function()
      math.randomseed(12)
      local fractions = draw(400, function(cell) return tonumber(cell.integer) / 2 ^ math.random(14, 80) end)
      for index, text in ipairs(convert_all("x .. ''", fractions)) do
        assert.are.equal(printf(fractions[index] % 1 == 0 and "%.0f" or "%.14g", fractions[index]), text)
      end
      assert.are.equal("0.3 inf -inf nan -0", table.concat({ 0.1 + 0.2, 1 / 0, -1 / 0, 0 / 0, tonumber("-0.0") }, " "))
      assert.are.equal("4.1047668229766e+15 1e+15", ("%.14g %g"):format(4104766822976631, 1e15))
      assert.are.equal("+0018446744073709551616 ffffffffffffffff", ("%+023d %x"):format(2 ^ 64, -1LL))
    end)
  end)
end

describe("a 64-bit integer", function()
  it("is the only cdata that becomes text", function()
    for _, other in ipairs({ ffi.new("int[2]"), ffi.new("double", 1), ffi.cast("void *", 1), ffi.typeof("int64_t") }) do
      assert.has_error(function() return "" .. other end)
      assert.has_error(function() return table.concat({ other }) end)
      assert.has_error(function() return string.rep(other, 1) end)
    end
    assert.has_error(function() return 1LL .. {} end)
    assert.are.equal("5 6", ffi.new("long", 5) .. " " .. ffi.new("size_t", 6))
  end)

  it("is one table key however often it is decoded", function()
    local ids = "[9007199254740993,9007199254740994,9223372036854775806,9223372036854775807,-9223372036854775808,"
      .. "9223372036854775808,-9007199254740993,18437736874454810623,18446744073709551614,18446744073709551615]"
    local places = {}
    for place, id in ipairs(json.decode(ids)) do
      places[id] = place
    end
    collectgarbage()
    local again = json.decode(ids)
    assert.are.equal(ids, json.encode(again))
    for place, id in ipairs(again) do
      assert.are.equal(place, places[id])
    end
  end)

  it("is forgotten when nothing holds it", function()
    local held = setmetatable({ json.decode("9007199254740995") }, { __mode = "v" })
    collectgarbage()
    assert.is_nil(held[1])
  end)
end)

describe("JSON", function()
  it("has all the digits of a whole number below 10^21, which reads back as it was", function()
    math.randomseed(13)
    for _, number in ipairs(draw(2000, function(cell) return tonumber(shortened(cell)) * math.random(100) end)) do
      local text = json.encode(number)
      assert.are.equal(printf("%.0f", number), (text:gsub("%.0$", "")))
      assert.is_true(rawequal(number, json.decode(text)))
    end
  end)
end)
