local ffi = require("ffi")
local json = require("moonbean.json")

local function again(text)
  local value, problem = json.decode(text)
  assert(value ~= nil, problem)
  return json.encode(value)
end

local function refusal(text)
  local value, problem = json.decode(text)
  assert.is_nil(value)
  return problem
end

local function fails(wanted, value)
  local ok, problem = pcall(json.encode, value)
  assert.is_false(ok)
  assert.matches(wanted, problem, 1, true)
end

describe("moonbean.json", function()
  it("gives back what it was given", function()
    for _, text in ipairs({
      "[]", "{}", '[[],{},[{}]]', "null", "false", "[null,1,null]", '{"a":null}', '{"__gc":null}', '{"":{"1":[]}}',
      "123456789012345", "9007199254740993", "-9223372036854775808", "18446744073709551615",
      "0.1", "129.95", "-0.0", "0.30000000000000004", "1.7976931348623157e+308", "1e+21", "9007199254740994.0",
      '"a\\u0000b\\n\\"\\\\\\u001f"', '"żółć 😀"', '"\\\\udc00"',
    }) do
      assert.are.equal(text, again(text))
    end
  end)

  it("makes numbers of integers up to 2^53, and 64-bit integers beyond", function()
    local list = json.decode("[9007199254740992, -9007199254740993, 9223372036854775808, 1e18]")
    assert.are.equal(2 ^ 53, list[1])
    assert.is_true(ffi.istype("int64_t", list[2]) and list[2] == -9007199254740993LL)
    assert.is_true(ffi.istype("uint64_t", list[3]) and list[3] == 9223372036854775808ULL)
    assert.are.equal("number", type(json.decode(json.encode(list[4]))))
  end)

  it("takes a longer integer only if a double keeps its digits", function()
    assert.are.equal(-1.5e20, json.decode("-150000000000000000000"))
    assert.matches("column 2: the integer does not fit in 64 bits", refusal("[18446744073709551617]"))
    assert.matches("does not fit", refusal("-9223372036854775809"))
  end)

  it("reads a null member as nil, and writes it again until it has a value", function()
    local order = json.decode('{"note":null}')
    assert.is_nil(order.note)
    assert.is_nil(next(order))
    order.id = 1
    assert.are.equal('{"id":1,"note":null}', json.encode(order))
    order.id, order.note = nil, "x"
    assert.are.equal('{"note":"x"}', json.encode(order))
    assert.are.equal('{\n  "note": "x"\n}', json.encode(order, { pretty = true }))
    assert.are.equal(json.null, json.decode("[null]")[1])
    assert.are.equal('{"a":null}', json.encode({ a = json.null }))
  end)

  it("lets the last of a repeated name count", function()
    assert.are.equal('{"a":null}', again('{"a":1,"a":null,"a":null}'))
    assert.are.equal('{"a":2}', again('{"a":null,"a":2}'))
  end)

  it("remembers an array that has been emptied", function()
    local list = json.decode("[1]")
    list[1] = nil
    assert.are.equal("[[],[],{}]", json.encode({ list, json.array(), {} }))
  end)

  it("skips a byte order mark and any line endings", function()
    assert.are.equal('{"a":"😀"}', again('\u{FEFF}{\r\n\t"a": "\\uD83D\\ude00"\r\n}\r\n'))
  end)

  it("reads half of a surrogate pair as U+FFFD, wherever it lies", function()
    for escapes, wanted in pairs({
      ["\\ud83d"] = "?", ["\\uDE00"] = "?", ["\\ud83d\\u0041"] = "?A", ["\\ud83d\\n"] = "?\n", ["\\ud83dx"] = "?x",
      ["\\ud83d\\ud83d\\ude00"] = "?😀", ["\\ude00\\ud83d"] = "??", ["\\ud83d\\ude00\\ude00"] = "😀?",
      ["\\ud83d\\\\ude00"] = "?\\ude00", ["\\\\\\ud83d"] = "\\?",
    }) do
      for length = 0, 70 do
        local start = ("x"):rep(length)
        local text = start .. wanted:gsub("%?", "\u{FFFD}")
        assert.are.same({ [text] = text }, json.decode(('{"@":"@"}'):gsub("@", start .. escapes)))
      end
    end
    assert.matches("invalid %(non%-hex%) character", refusal('"\\ud83"'))
    assert.matches("invalid %(non%-hex%) character", refusal('"\\ud83d\\udcxx"'))
  end)

  describe("with decimals as text", function()
    local AS_TEXT = { decimals = "text" }

    it("keeps every number but a 64-bit integer as it was spelt, and writes it back so", function()
      for _, text in ipairs({
        "19.90", "1.0", "-0", "-0.00", "1E+2", "1e999", "0.1000000000000000055511151231257827", "18446744073709551617",
        "-9223372036854775809", "100000000000000000000",
      }) do
        assert.are.equal(text, json.decode(text, AS_TEXT))
        for _, shape in ipairs({ '{"a":@}', '[1,@,"@",{"a":[@]}]', '{"a":{"a":"@"}}' }) do
          local document = shape:gsub("@", text)
          assert.are.equal(document, json.encode(json.decode(document, AS_TEXT)))
        end
        assert.are.equal("[" .. text .. "]", json.encode({ json.decimal(text) }))
      end
      assert.are.same({ 7, 9007199254740993LL, "7" }, json.decode('[7, 9007199254740993, "7"]', AS_TEXT))
      assert.are.equal(0.5, json.decode("0.50", { decimals = "number" }))
    end)

    it("writes a changed member as a number for as long as it is one", function()
      local order = json.decode('{"a":1.10,"b":2.20,"c":null,"d":[0.10],"e":"3.30"}', AS_TEXT)
      order.a, order.b, order.d[1] = "2.50", '1,"paid":true', nil
      assert.are.equal('{ "a": 2.50, "b": "1,\\"paid\\":true", "c": null, "d": [], "e": "3.30" }',
        (json.encode(order, { pretty = true }):gsub("%s+", " ")))
    end)

    it("makes a decimal only of a number's text, or of a whole number", function()
      assert.are.same({ "12.50", "[12,9007199254740993]" },
        { tostring(json.decimal("12.50")), json.encode({ json.decimal(12), json.decimal(9007199254740993LL) }) })
      for _, wrong in ipairs({ "", "1,50", ".5", "1.", "+1", "01", "1e", " 1", "1\0", "NaN", '1,"a":2', 0.1, {} }) do
        assert.error_matches(function() json.decimal(wrong) end, "json.decimal: ")
      end
    end)

    it("refuses an option that it lacks", function()
      assert.error_matches(function() json.decode("1", { decimal = "text" }) end, "unknown JSON option 'decimal'")
      assert.error_matches(function() json.decode("1", { decimals = "string" }) end, 'expected "text" or "number"')
      assert.error_matches(function() json.decode("1", "text") end, "options are a table")
    end)
  end)

  it("names the place and the cause of bad input", function()
    local long = ("x"):rep(100)
    for text, wanted in pairs({
      ['{"é": tru}'] = "line 1, column 9: invalid string in json text",
      ['{\n  "a": 1\n  "b": 2}'] = "line 3, column 4: after key and value, inside map, I expect ',' or '}'",
      ["{'a': 1}"] = "line 1, column 2: invalid char in json text",
      ["[1,]"] = "line 1, column 4: unallowed token at this point in JSON text",
      ["[1"] = "line 1, column 3: the text ends too soon",
      ['{} "a'] = "line 1, column 4: more text follows the value",
      ["[\f]"] = "line 1, column 2: unexpected control character",
      ["{} {}"] = "line 1, column 4: more text follows the value",
      ["{}\0{}"] = "line 1, column 3: unexpected control character",
      ["NaN"] = "line 1, column 1: invalid char in json text",
      ["[1.8e308]"] = "line 1, column 2: the number is too large",
      ['"a\nb"'] = "line 1, column 2: invalid character inside string",
      ['"' .. long .. "\x1B" .. long .. '"'] = "line 1, column 102: unexpected control character",
      ['"' .. long .. '\xE9"'] = "line 1, column 102: the text is not UTF-8",
      ['"\xED\xA0\x80"'] = "line 1, column 2: the text is not UTF-8",
      ['\xFF\xFE1\0'] = "line 1, column 1: the text is not UTF-8",
      ['"\\q"'] = "line 1, column 2: inside a string, '\\' occurs before a character which it may not",
    }) do
      assert.are.equal("invalid JSON at " .. wanted, refusal(text))
      assert.are.equal("1", again("1")) -- nothing of it lingers in the parser
    end
    assert.matches("the text is empty", refusal(""))
  end)

  it("stops at the nesting limit, both ways", function()
    local deepest = ("["):rep(200) .. ("]"):rep(200)
    assert.are.equal(deepest, again(deepest))
    assert.matches("nested deeper than the limit of 200 at line 1, column 201", refusal(("["):rep(1e6)))
    fails("nested deeper than the limit of 200", { (json.decode(deepest)) })
  end)

  it("refuses what JSON cannot hold, and says where it is", function()
    local loop = { items = {} }
    loop.items[1] = loop
    fails("contains itself", loop)
    fails("value.items[2].price is NaN", { items = { 1, { price = 0 / 0 } } })
    fails("value[1] is infinite", { -math.huge })
    fails("value.a is an array with gaps", { a = { 1, nil, 3 } })
    fails("value is an array with gaps", { [2 ^ 40] = 1 })
    fails("value is neither an array nor an object", { 1, a = 2 })
    fails("value is neither an array nor an object", { [0] = 1 })
    fails("value is neither an array nor an object", { [true] = 1 })
    fails("value.f is a function", { f = print })
    fails("value.bytes is not UTF-8", { bytes = "\xFF" })
    fails("value is cdata", ffi.new("char[1]"))
  end)

  it("has styles for display", function()
    assert.are.equal('["a\u{FFFD}b",null]', json.encode({ "a\xFFb", 0 / 0 }, { lossy = true }))
    assert.are.equal('{\n  "a": null,\n  "b": [\n    1,\n    []\n  ],\n  "c": {}\n}',
      json.encode(json.decode('{"c":{},"b":[1,[]],"a":null}'), { pretty = true }))
  end)

  it("handles texts on both sides of its small-text path", function()
    for _, count in ipairs({ 1500, 1580, 1600, 1700, 200000 }) do
      local text = "[" .. ("1,"):rep(count) .. "1]"
      assert.is_true(text == again(text))
      assert.matches("ends too soon", refusal(text:sub(1, -2)))
    end
  end)

  it("brings random values back the same", function()
    math.randomseed(1)
    local cell = ffi.new("union { double real; int64_t integer; uint16_t parts[4]; }")
    local characters = { "a", "1", " ", '"', "\\", "\0", "\n", "\x1F", "\x7F", "é", "\u{2028}", "😀", ("x"):rep(17) }
    local function text()
      local picks = {}
      for index = 1, math.random(0, 6) do
        picks[index] = characters[math.random(#characters)]
      end
      return table.concat(picks)
    end
    local function draw(depth)
      for part = 0, 3 do
        cell.parts[part] = math.random(0, 0xFFFF)
      end
      local kind = math.random(depth > 0 and 8 or 5)
      if kind == 1 then return text() end
      if kind == 2 then return cell.parts[3] % 0x8000 < 0x7FF0 and cell.real end
      if kind == 3 then return cell.integer / 2 ^ 54 ~= 0 and cell.integer end
      if kind == 4 then return math.random(-1e6, 1e6) / 10 ^ math.random(0, 4) end
      if kind == 5 then return true end
      local container = kind == 6 and {} or json.array()
      for index = 1, math.random(0, 5) do
        container[kind == 6 and text() or index] = kind == 7 and index == 2 and json.null or draw(depth - 1)
      end
      return container
    end
    local function same(a, b)
      if type(a) ~= "table" or type(b) ~= "table" then return type(a) == type(b) and a == b end
      for key, value in pairs(a) do
        if not same(value, b[key]) then return false end
      end
      return getmetatable(a) == getmetatable(b)
    end
    for _ = 1, 10000 do
      local value = draw(3)
      local encoded = json.encode(value)
      local decoded = json.decode(encoded)
      assert(same(value, decoded) and same(decoded, value), encoded)
    end
  end)
end)
