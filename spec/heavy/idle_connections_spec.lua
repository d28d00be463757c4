local Host = require("spec.support.host")
local certificates = require("spec.support.certificates")
local nng = require("spec.support.nng")
local resource = require("posix.sys.resource")
local stomp = require("spec.support.stomp")
local system = require("spec.support.system")

local COUNT, LIMIT_KIB = 2000, 100 * 1000 * 1000 / 1024

local TLS_CLIENTS = [[
import socket, ssl, sys, time
context, kept = ssl.create_default_context(cafile=sys.argv[1]), []
for _ in range(int(sys.argv[3])):
    kept.append(context.wrap_socket(socket.create_connection(("127.0.0.1", sys.argv[2])), server_hostname="localhost"))
    kept[-1].sendall(b"CONNECT\n\n\0")
    assert kept[-1].recv(999).startswith(b"CONNECTED")
print("open", flush=True)
time.sleep(600)
]]

describe("2,000 idle connections #resources", function()
  setup(function()
    local limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit.rlim_cur = limit.rlim_max
    resource.setrlimit(resource.RLIMIT_NOFILE, limit)
  end)

  local function assert_cheap(host, connect_all)
    local before = host.process:figure("VmRSS")
    connect_all()
    local grown, busy = host.process:figure("VmRSS") - before, host.process:cpu_seconds()
    assert(grown < LIMIT_KIB, grown .. " KiB more")
    system.sleep(1)
    assert.is_true(host.process:cpu_seconds() - busy < 0.05)
    assert.is_true(host.process:descriptors() > COUNT)
  end

  it("cost under 100 MB and no processor time over STOMP, after each has been busy", function()
    local host, body = Host.start(), ("x"):rep(100000)
    assert_cheap(host, function()
      for index = 1, COUNT do
        local client = stomp.connect(host):subscribe("/topic/idle." .. index)
        client:send("/topic/idle." .. index, body)
        client:message()
      end
    end)
  end)

  it("cost as little over NNG", function()
    local host = Host.start()
    assert_cheap(host, function()
      for _ = 1, COUNT do
        assert(nng.connect(host):request("SEND\ndestination:/topic/idle\n\n").command == "RECEIPT")
      end
    end)
  end)

  it("cost as little over STOMP with TLS", function()
    local pair = certificates.new()
    local host = Host.start({ schemes = { stomp = "tls+tcp" }, config = { tls = pair } })
    assert_cheap(host, function()
      local clients = system.spawn({
        "/usr/bin/python3", "-c", TLS_CLIENTS, pair.certificate, tostring(host.stomp_port), tostring(COUNT),
      })
      host:eventually(function() assert.equal("open\n", clients:stdout(), clients:stderr()) end, 200)
    end)
  end)
end)
