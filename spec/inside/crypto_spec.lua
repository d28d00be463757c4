local crypto = require("moonbean.crypto")

local function openssl(arguments, data)
  local path = os.tmpname()
  local file = assert(io.open(path, "wb"))
  file:write(data)
  file:close()
  local pipe = assert(io.popen(("openssl %s < %s"):format(arguments, path)))
  local output = pipe:read("*a")
  pipe:close()
  os.remove(path)
  return output
end

describe("moonbean.crypto", function()
  local data = "\0\xFF caf\u{E9} \r\n" .. ("x"):rep(200)

  it("computes SHA-256", function()
    assert.are.equal("ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
      crypto.hex(crypto.sha256("abc")))
    assert.are.equal(openssl("dgst -sha256 -binary", data), crypto.sha256(data))
  end)

  it("computes the HMACs that the openssl program does", function()
    for _, algorithm in ipairs({ "sha1", "sha256", "sha384", "sha512" }) do
      local wanted = openssl(("dgst -%s -binary -mac HMAC -macopt hexkey:6b0079"):format(algorithm), data)
      assert.are.equal(wanted, crypto.hmac("k\0y", data, algorithm))
    end
    assert.are.equal(crypto.hmac("\0", "", "sha256"), crypto.hmac("", ""))
  end)

  it("compares whole strings", function()
    assert.is_true(crypto.equal("a\0b", "a\0b"))
    assert.is_false(crypto.equal("a\0b", "a\0c"))
    assert.is_false(crypto.equal("a", "ab"))
  end)

  it("brings random bytes back through hex and base64", function()
    assert.are.equal(openssl("base64 -A", data), crypto.base64(data))
    math.randomseed(1)
    local bytes = ""
    for _ = 0, 300 do
      assert.are.equal(bytes, crypto.fromHex(crypto.hex(bytes):upper()))
      assert.are.equal(bytes, crypto.fromBase64(crypto.base64(bytes)))
      bytes = bytes .. string.char(math.random(0, 255))
    end
  end)

  it("reads base64 as it is really written", function()
    for _, text in ipairs({ "+/8=", "-_8", "+/\r\n8=\r\n" }) do
      assert.are.equal("\xFB\xFF", crypto.fromBase64(text))
    end
  end)

  it("says why text is not hex or base64", function()
    assert.matches("byte 3", select(2, crypto.fromHex("00g0")))
    assert.matches("odd number", select(2, crypto.fromHex("000")))
    assert.matches("byte 2", select(2, crypto.fromBase64("a*==")))
    for _, text in ipairs({ "a", "YQ=", "YQ==YQ==", "====" }) do
      assert.matches("length or padding", select(2, crypto.fromBase64(text)))
    end
  end)

  it("makes distinct version 4 UUIDs and random bytes", function()
    local seen = {}
    for _ = 1, 200 do
      local id = crypto.uuid()
      assert.matches("^........%-....%-4...%-[89ab]...%-............$", id)
      assert.is_nil(seen[id])
      seen[id] = true
    end
    assert.are.equal(32, #crypto.random(32))
    assert.are_not.equal(crypto.random(32), crypto.random(32))
  end)

  it("raises for anything but strings", function()
    for _, name in ipairs({ "sha256", "hmac", "equal", "hex", "fromHex", "base64", "fromBase64" }) do
      assert.error_matches(function() crypto[name](1, 1) end, "string expected")
    end
    assert.error_matches(function() crypto.hmac("k", "", "md5") end, "invalid option")
    assert.error_matches(function() crypto.random(-1) end, "whole number")
  end)
end)
