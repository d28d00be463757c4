local json = require("moonbean.json")
local selector = require("moonbean.native.selector")

local function matches(text, properties, headers, delivery_count)
  local result, problem = selector.matches(text, { properties = properties, headers = headers }, delivery_count)
  assert(result ~= nil, problem)
  return result
end

--- "true", "false" or "unknown", which a selector and its negation tell apart.
local function truth(text, ...)
  return matches(text, ...) and "true" or matches("NOT (" .. text .. ")", ...) and "false" or "unknown"
end

local function expect(cases, ...)
  for text, wanted in pairs(cases) do
    assert.are.equal(wanted, truth(text, ...), text)
  end
end

local function refusal(text)
  local ok, problem, code = selector.check(text)
  assert.is_nil(ok, text)
  return problem, code
end

local function repeated(count, format, joint)
  local parts = {}
  for index = 1, count do
    parts[index] = format:format(index)
  end
  return table.concat(parts, joint)
end

describe("a selector", function()
  -- Model-written cases. Each answer is ActiveMQ 5.17.2's, where it agrees with Jakarta Messaging 3.1.
  it("gives the recorded answer in every case", function()
    local count = 0
    for line in io.lines("spec/inside/selector_cases.jsonl") do
      local case = assert(json.decode(line))
      local given = case.headers or {}
      local result = selector.matches(case.selector, {
        properties = case.properties,
        type = given.type,
        priority = given.priority,
        headers = { ["correlation-id"] = given.correlationId },
      })
      local answer = result == nil and "invalid" or result and "match" or "no-match"
      assert.are.equal(case.expect, answer, line)
      count = count + 1
    end
    assert.is_true(count > 300)
  end)

  it("follows the specification where brokers differ", function()
    expect({
      ["NOT a = 3"] = "true",
      ["missing = 1"] = "unknown",
      ["missing <> 1"] = "unknown",
      ["a = missing"] = "unknown",
      ["s = 1"] = "false",
      ["s <> 1"] = "false",
      ["s < t"] = "false",
      ["yes > no"] = "false",
      ["s + 1 > 0"] = "false",
      ["s + 1 = s + 1"] = "false",
      ["s + missing > 0"] = "unknown",
      ["größe = 2 AND 価格 = 3 AND €uro = 4"] = "true",
    }, { a = 4, s = "x", t = "y", yes = true, no = false, ["größe"] = 2, ["価格"] = 3, ["€uro"] = 4 })
  end)

  it("reads Java's literals", function()
    for _, text in ipairs({
      "2.5f = 2.5", "0.1f <> 0.1", "3D = 3", "0x2AL = 42", "0b101 = 5", "1_000_000 = 1e6", "0x1.8p1 = 3",
      "0xFFFFFFFFFFFFFFFFL = -1", "-9223372036854775808 < -9223372036854775807",
    }) do
      assert.is_true(matches(text), text)
    end
    for _, text in ipairs({ "9223372036854775808", "1e999", "1e39f", "0x", "0x1.8", "1_", "0b2" }) do
      refusal("a = " .. text)
    end
  end)

  it("keeps 64-bit integers exact, divides really and never wraps", function()
    expect({
      ["id = 9007199254740993"] = "true",
      ["id = 9007199254740992"] = "false",
      ["id + 2 - 1 = 9007199254740994"] = "true",
      ["7 / 2 = 3.5"] = "true",
      ["1 / 0 > 1e308"] = "true",
      ["0 / 0 = 0 / 0"] = "false",
      ["id * id > 0"] = "true",
      ["-(-9223372036854775808) > 0"] = "true",
    }, { id = 9007199254740993LL })
  end)

  it("reads header text as a number or a boolean when it is compared with one", function()
    expect({
      ["amount > 100"] = "true",
      ["amount * 2 = 301"] = "true",
      ["amount BETWEEN 150 AND 151"] = "true",
      ["amount = '150.50'"] = "true",
      ["amount = '150.5'"] = "false",
      ["amount LIKE '150.%'"] = "true",
      ["amount > count"] = "true",
      ["count = 10"] = "true",
      ["count IN ('010')"] = "true",
      ["signed = 7"] = "true",
      ["big = 9007199254740992"] = "false",
      ["paid"] = "true",
      ["paid <> FALSE"] = "true",
      ["paid = 1"] = "false",
      ["region"] = "unknown",
      ["region > 0"] = "false",
      ["region <> 0"] = "false",
      ["word > 0"] = "false",
      ["empty = 0"] = "false",
    }, {}, {
      amount = "150.50", count = "010", signed = "+7", big = "9007199254740993", paid = "True",
      region = "EU", word = "inf", empty = "",
    })
  end)

  it("sees the JMS headers", function()
    expect({
      ["JMSXGroupID = 'g' AND JMSType = 't' AND JMSCorrelationID = 'c' AND JMSPriority = 7"] = "true",
      ["JMSXDeliveryCount = 3 AND JMSRedelivered"] = "true",
      ["JMSDeliveryMode = 'NON_PERSISTENT'"] = "true",
      ["JMSMessageID LIKE 'ID:%' AND JMSTimestamp > 1600000000000"] = "true",
      ["JMSExpiration - JMSTimestamp = 5000 AND JMSDeliveryTime - JMSTimestamp = 1000"] = "true",
      ["JMSDestination = '/queue/trial' AND JMSReplyTo = '/queue/answers'"] = "true",
      ["priority > 4 AND type = 't'"] = "true",
    }, {}, {
      JMSXGroupID = "g", type = "t", ["correlation-id"] = "c", priority = "7", persistent = "false",
      ttl = "5000", delay = "1000", ["reply-to"] = "/queue/answers",
    }, 3)
    assert.is_true(matches("JMSXGroupID IS NULL AND NOT JMSRedelivered AND JMSPriority = 4"))
  end)

  it("takes any name in double quotes", function()
    local properties = { ["x-github-event"] = "push", ["a.b"] = 2, ["and"] = true, ['say "hi"'] = 1, n = 2, total = 5,
      paid = 3, xpath = 1 }
    for _, text in ipairs({
      [["x-github-event" = 'push']], [['push' = "x-github-event"]], [["x-github-event" IN ('push', 'ping')]],
      [["x-github-event" LIKE 'p%']], [["X-GitHub-Event" IS NULL]], [["a.b" * 2 BETWEEN 4 AND 5]], [["and"]],
      [["say ""hi""" = 1]], [["n" = 2]], [[n = ("a.b")]], [[("n") = ("a.b")]], [["a.b" >= n]], [["JMSPriority" = 4]],
      [[total-paid = 2]], [[xpath = 1]], [[AMQPriority = 4 AND AMQExpiration = 0 AND AMQUserID = JMSMessageID]],
    }) do
      assert.is_true(matches(text, properties), text)
      assert.is_false(matches("NOT (" .. text .. ")", properties), text)
    end
    local headers = { ["correlation-id"] = "c", ["content-type"] = "a/b", JMSXGroupID = "g" }
    assert.is_true(selector.matches([["correlation-id" = 'c' AND "content-type" = 'a/b' AND AMQGroupID = 'g']],
      { headers = headers }))
  end)

  it("names the column and the cause of an error", function()
    local QUOTES = "strings take single quotes; to compare two properties, put quoted names in parentheses"
    local HYPHEN = "a name with a hyphen takes double quotes, or it is a subtraction"
    for text, wanted in pairs({
      ["region = "] = "column 10: expected a property name or a value, found the end",
      ["é = 'é' AMD b"] = "column 9: expected an operator or the end, found AMD",
      ["a = 1 AND\r\n  b == 2"] = "line 2, column 5: write = in place of ==",
      ['region = "EU"'] = "column 10: " .. QUOTES,
      ['"eu-west" <> region'] = "column 1: " .. QUOTES,
      ['"x-event" = "push"'] = "column 13: " .. QUOTES,
      ['region = ""'] = "column 10: strings take single quotes",
      ['region IN ("EU")'] = 'column 12: expected a string in single quotes, found "EU"',
      ['"x-event = 1'] = "column 1: the name has no closing quote",
      ["`x-event` = 1"] = "column 1: a name takes double quotes",
      ["a AND x-github-event = 'push'"] = "column 7: " .. HYPHEN,
      ["x-draft = TRUE"] = "column 1: " .. HYPHEN,
      ["x-event LIKE 'p%'"] = "column 1: " .. HYPHEN,
      ["x-event IS NULL"] = "column 1: " .. HYPHEN,
      ["hyphenated_props:a-b = 1"] = "column 1: leave out hyphenated_props:, and put the name in double quotes",
      ["convert_string_expressions:a > 1"] =
        "column 1: leave out convert_string_expressions:, as header text is converted anyway",
      ["XPATH '//a'"] = "column 1: XPATH is not supported, as a selector cannot see the body",
      ["REGEX('a+', b)"] = "column 1: REGEX is not supported: use LIKE",
      ["AMQSize > 1"] = "column 1: AMQSize is not supported: send the size as a property",
      ["region = ‘EU’"] = "column 10: strings take straight single quotes",
      ["region\u{A0}= 1"] = "column 7: a no-break space is not white space",
      ["city = 'Orl\xE9ans'"] = "column 12: the text is not UTF-8",
      ["a = NULL"] = "column 5: NULL is not a value: write IS NULL or IS NOT NULL",
      ["a > 'b'"] = "column 5: expected a number, found a string",
      ["a = 1\0 OR b"] = "column 6: unexpected character",
    }) do
      assert.are.equal("invalid selector at " .. wanted, (refusal(text)))
    end
    assert.is_true(matches("\u{FEFF}a = 1\r\n", { a = 1 }))
  end)

  it("refuses what is past its limits", function()
    assert.is_true(matches(("("):rep(200) .. "TRUE" .. (")"):rep(200)))
    for _, opening in ipairs({ "(", "NOT ", "-" }) do
      local problem, code = refusal(opening:rep(10000) .. "a")
      assert.matches("nested deeper than the limit of 200", problem)
      assert.are.equal("too_large", code)
    end
    assert.matches("over the limit of 65536", (refusal((" "):rep(65537))))
  end)

  it("takes long chains and lists", function()
    local properties = {}
    for index = 1, 3000 do
      properties["p" .. index] = index
    end
    assert.is_true(matches(repeated(3000, "p%d>0", " AND "), properties))
    assert.is_true(matches(repeated(5000, "a=%d", " OR "), { a = 5000 }))
    assert.is_true(matches(repeated(10000, "%d", "+") .. "=50005000"))
    assert.is_true(matches("a IN (" .. repeated(9000, "'%d'", ",") .. ")", { a = "9000" }))
    assert.is_false(matches("a IN (" .. repeated(9000, "'%d'", ",") .. ")", { a = "0" }))
  end)

  it("does not backtrack in LIKE", function()
    assert.is_false(matches("a LIKE '" .. ("%a_"):rep(10000) .. "%b'", { a = ("a"):rep(60000) }))
  end)

  it("agrees with Lua's patterns on random LIKEs", function()
    math.randomseed(1)
    local function draw(choices, most)
      local picks = {}
      for index = 1, math.random(0, most) do
        picks[index] = choices[math.random(#choices)]
      end
      return table.concat(picks)
    end
    local in_lua = { ["%"] = ".*", _ = ".", ["!"] = "%%" }
    local spelled = { e = "é", ["!"] = "#%" }
    for _ = 1, 20000 do
      local pattern, text = draw({ "a", "e", "%", "%", "_", "!" }, 7), draw({ "a", "a", "e", "%" }, 7)
      local wanted = text:find("^" .. pattern:gsub(".", in_lua) .. "$") ~= nil
      local like = ("a LIKE '%s' ESCAPE '#'"):format(pattern:gsub(".", spelled))
      assert(wanted == matches(like, { a = text:gsub("e", "é") }), like .. " on " .. text)
    end
  end)

  it("agrees with a model of three-valued logic on random expressions", function()
    math.randomseed(2)
    local properties = { x = 1, y = 2, z = -3 }
    -- These return text and a value: nil for a missing number; 0, 0.5 or 1 for false, unknown or true.
    local function number(depth)
      if depth == 0 then
        local name = ({ "x", "y", "z", "x", "y", "z", "missing", "2", "0" })[math.random(9)]
        return name, properties[name] or tonumber(name)
      end
      local left, a = number(depth - 1)
      local right, b = number(0)
      local sign = ({ "+", "-", "*" })[math.random(3)]
      local result = a and b and ({ ["+"] = a + b, ["-"] = a - b, ["*"] = a * b })[sign]
      return ("(%s %s %s)"):format(left, sign, right), result
    end
    local function condition(depth)
      if depth == 0 then
        local left, a = number(math.random(0, 2))
        local right, b = number(0)
        local sign = ({ "=", "<>", "<", ">=" })[math.random(4)]
        local holds = a and b and ({ ["="] = a == b, ["<>"] = a ~= b, ["<"] = a < b, [">="] = a >= b })[sign]
        return left .. sign .. right, holds == nil and 0.5 or holds and 1 or 0
      end
      local first, a = condition(depth - 1)
      local second, b = condition(math.random(0, depth - 1))
      local third, c = condition(0)
      if math.random(2) == 1 then
        return ("(%s OR NOT %s AND %s)"):format(first, second, third), math.max(a, math.min(1 - b, c))
      end
      return ("(%s AND %s AND %s)"):format(first, second, third), math.min(a, b, c)
    end
    for _ = 1, 3000 do
      local text, value = condition(math.random(0, 3))
      assert(({ [0] = "false", [0.5] = "unknown", "true" })[value] == truth(text, properties), text)
    end
  end)
end)
