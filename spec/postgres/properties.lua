-- Seeded property tests that run inside a handler. Each returns how many cases it has checked.
local ffi = require("ffi")

local properties = {}

local function pick(list)
  return list[math.random(#list)]
end

local function repeated(most, make)
  local parts = {}
  for index = 1, math.random(0, most) do
    parts[index] = make()
  end
  return parts
end

local function random_bits(ctype)
  local bytes = ffi.new("uint8_t[8]")
  for index = 0, 7 do
    bytes[index] = math.random(0, 255)
  end
  local value = ffi.new(ctype .. "[1]")
  ffi.copy(value, bytes, 8)
  return value[0]
end

local PIECES = { "a", "NULL", " ", ",", "{", "}", '"', "'", "\\", "\\x", "\n", "\r", "\t", "é", "€", "😀", "?",
  ":a", "$1" }

local function text()
  return table.concat(repeated(5, function() return pick(PIECES) end))
end

local function digits(least, most)
  return (("."):rep(math.random(least, most)):gsub(".", function() return math.random(1, 9) end))
end

local MAKERS = {
  { "text", text },
  { "bytea", function() return string.char(unpack(repeated(40, function() return math.random(0, 255) end))) end },
  { "boolean", function() return math.random(2) == 1 end },
  { "int", function() return math.random(-2 ^ 31, 2 ^ 31 - 1) end },
  { "bigint", function() return pick({ random_bits("int64_t"), 2 ^ 53, -9223372036854775807LL - 1, 0 }) end },
  { "float8",
    function() return pick({ random_bits("double"), math.random(), 5e-324, -1 / math.huge, 1 / 0, 0 / 0 }) end },
  { "real", function() return tonumber(("%.5e"):format(math.random() * 10 ^ math.random(-30, 7))) end },
  { "numeric", function() return pick({ "", "-" }) .. digits(1, 40) .. "." .. digits(1, 40) .. "00" end },
  { "uuid", function() return (("xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx"):gsub("x", function()
    return ("%x"):format(math.random(0, 15))
  end)) end },
  { "timestamptz",
    function() return os.date("!%Y-%m-%dT%H:%M:%S.", math.random(-4e9, 4e9)) .. digits(1, 6) .. "Z" end },
  { "json", function() return ('{ "n": %s.%s0 }'):format(digits(1, 30), digits(1, 30)) end },
}

local function same(a, b)
  if type(a) == "table" and type(b) == "table" then
    for index = 1, math.max(#a, #b) do
      if not same(a[index], b[index]) then return false end
    end
    return true
  end
  if type(a) == "number" and type(b) == "number" then return a == b and 1 / a == 1 / b or a ~= a and b ~= b end
  return a == b
end

local function array(sizes, depth, make)
  local list = {}
  for index = 1, sizes[depth] do
    if sizes[depth + 1] then list[index] = array(sizes, depth + 1, make) else list[index] = make() end
  end
  return list
end

--- Each value, or array of them, comes back as it went.
function properties.values(db, json, seed, count)
  math.randomseed(seed)
  for case = 1, count do
    local name, make = unpack(pick(MAKERS))
    -- A table inside a list for json[] is JSON, not another dimension.
    local sizes, value = repeated(name == "json" and 1 or 3, function() return math.random(1, 3) end), make()
    if sizes[1] then
      value = array(sizes, 1, function()
        if math.random(6) == 1 then return json.null end
        return make()
      end)
    end
    local sql = ("SELECT :v::%s%s AS v"):format(name, sizes[1] and "[]" or "")
    local back = db[pick({ "query", "peek" })](db, sql, { v = value })[1].v
    assert(same(value, back), ("case %d: %s changed %s into %s"):format(case, sql, tostring(value), tostring(back)))
  end
  return count
end

local function gap()
  local noise = text():gsub("[\r\n]", "")
  return pick({ "", " ", "\r\n", " --" .. noise .. "\n", " /*" .. noise .. "/* ? */ :a */" })
end

-- Each gives an expression and its value, and may use `bind` for a placeholder.
local TERMS = {
  function(_, value) return "'" .. value:gsub("'", "''") .. "'", value end,
  function(_, value) return "E'" .. value:gsub("['\\]", "\\%0") .. "'", value end,
  function(_, value) return "e'\\''\n'" .. value:gsub("['\\]", "\\%0") .. "'", "'" .. value end,
  function(_, value) return "$q$$$ " .. value .. "$q$", "$$ " .. value end,
  function(_, value) return "$$" .. value .. "$$", value end,
  function(_, value) return ('(SELECT "?""%s" FROM (SELECT 1) AS t("?""%s"))::text'):gsub("%%s", function()
    return (value:gsub('"', '""'))
  end), "1" end,
  function(bind, value) return bind(value) .. "::text", value end,
  function(bind, value) return "(SELECT" .. bind(value) .. "::text AS a$1)", value end,
  function(bind, value) return "(ARRAY['x'," .. gap() .. bind(value) .. "])[2]", value end,
  function(bind) return ("(ARRAY['x','y'])[%s]"):format(bind(2)), "y" end,
  function(bind) return ("(ARRAY['x','y'])[CASE WHEN true THEN %s::int END]"):format(bind(1)), "x" end,
  function(bind) return ("(ARRAY[1,2,3])[%s: %s]::text"):format(bind(2), bind(3)), "{2,3}" end,
  function() return "(SELECT a[lo:hi]::text || a[1 :lo]::text || a[(lo):hi]::text || a[: lo]::text"
    .. " FROM (SELECT ARRAY[1,2,3], 2, 3) AS t(a, lo, hi))", "{2,3}{1,2}{2,3}{1,2}" end,
  function(bind) return ([[('{"k":1}'::jsonb ?? %s AND '{}'::jsonb ??| '{a}' IS FALSE)::text]]):format(bind("k")),
    "true" end,
  function() return "make_interval(days:=2)::text", "2 days" end,
}

--- Text that looks like a placeholder is left alone, and every real one gets its own value.
function properties.placeholders(db, seed, count)
  math.randomseed(seed)
  for case = 1, count do
    local named, values, bound = math.random(2) == 1, {}, 0
    local function bind(value)
      bound = bound + 1
      values[named and "p" .. bound or bound] = value
      return named and ":p" .. bound or "?"
    end
    local sql, expected = "SELECT ''", ""
    for _ = 1, math.random(6) do
      local term, value = pick(TERMS)(bind, text())
      sql, expected = sql .. gap() .. "|| " .. gap() .. term, expected .. value
    end
    local ok, got = pcall(db.value, db, sql, unpack(named and { values } or values))
    assert(ok and got == expected, ("case %d: %s gave %s"):format(case, sql, tostring(got)))
  end
  return count
end

return properties
