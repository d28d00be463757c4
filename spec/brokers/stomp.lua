-- ActiveMQ, RabbitMQ and a stand-in for Artemis, reached with python3-stomp. See common.lua.
local common = require("spec.brokers.common")
local json = require("dkjson")
local socket = require("socket")
local system = require("spec.support.system")

local Stomp = {}
Stomp.__index = Stomp

local USER, PASSWORD = "shop", "open-sesame"

local function new()
  local self = setmetatable({ port = system.free_port(), directory = system.temporary_directory() }, Stomp)
  self.connection = { adapter = "stomp", url = "tcp://127.0.0.1:" .. self.port, user = USER, password = PASSWORD }
  self.spawn = common.keeper()
  return self
end

local ACTIVEMQ = [[
<beans xmlns="http://www.springframework.org/schema/beans" xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"
  xsi:schemaLocation="http://www.springframework.org/schema/beans
    http://www.springframework.org/schema/beans/spring-beans-2.0.xsd
    http://activemq.apache.org/schema/core http://activemq.apache.org/schema/core/activemq-core.xsd">
  <broker xmlns="http://activemq.apache.org/schema/core" useJmx="false" dataDirectory="data">
    <plugins><simpleAuthenticationPlugin><users>
      <authenticationUser username="%s" password="%s" groups="users"/>
    </users></simpleAuthenticationPlugin></plugins>
    <transportConnectors>
      <transportConnector uri="stomp://127.0.0.1:%d"/>
      <transportConnector uri="tcp://127.0.0.1:%d"/>
    </transportConnectors>
  </broker>
</beans>]]

--- Apache's distribution has XStream and Jettison, which Debian's leaves off the class path, as `bare` does.
function Stomp.activemq(bare)
  local self = new()
  self.jms_port = system.free_port()
  system.write(self.directory .. "/activemq.xml", ACTIVEMQ:format(USER, PASSWORD, self.port, self.jms_port))
  self.command = { "java", "-Xmx256m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC",
    "-Dactivemq.home=/usr/share/activemq", "-Dactivemq.base=" .. self.directory,
    "-Dactivemq.classpath=" .. (bare and self.directory or "/usr/share/java/xstream.jar:/usr/share/java/jettison.jar"),
    "-jar", "/usr/share/activemq/bin/activemq.jar", "start", "xbean:file:activemq.xml" }
  return self
end

--- Sends messages to ActiveMQ from Java, and returns the lines that stomp_jms.java prints.
function Stomp:jms(destination, kinds)
  local output = common.run({ "java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", "/usr/share/activemq/lib/*",
    "spec/brokers/stomp_jms.java", "tcp://127.0.0.1:" .. self.jms_port, USER, PASSWORD, destination, unpack(kinds) })
  return require("pl.stringx").splitlines(output)
end

--- It listens on every address as it boots, so it gets a network of its own, behind a Unix socket.
local function rabbitmq(programs)
  local self = new()
  local directory = self.directory
  system.write(directory .. "/plugins", "[rabbitmq_stomp].")
  system.write(directory .. "/rabbitmq.conf", ("default_user = %s\ndefault_pass = %s\n"):format(USER, PASSWORD))
  self.names_messages = true
  self.env = {
    HOME = directory,
    PATH = programs .. ":" .. os.getenv("PATH"),
    RABBITMQ_NODENAME = "rabbit@localhost",
    RABBITMQ_CONFIG_FILE = directory .. "/rabbitmq.conf",
    RABBITMQ_ENABLED_PLUGINS_FILE = directory .. "/plugins",
    RABBITMQ_MNESIA_BASE = directory .. "/data",
    RABBITMQ_LOG_BASE = directory .. "/log",
    RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS = "+S 1 +sbwt none +sbwtdcpu none +sbwtdio none",
  }
  self.command = common.isolated(
    "socat UNIX-LISTEN:stomp,unlink-early,fork TCP:127.0.0.1:61613,nodelay & rabbitmq-server")
  common.relay(self.port, "UNIX-CONNECT:" .. directory .. "/stomp")
  return self
end

function Stomp.rabbitmq()
  return rabbitmq("/usr/lib/rabbitmq/bin")
end

function Stomp.rabbitmq4()
  local result = system.run({ "scripts/conda-prefix", "rabbitmq-server", "4.2" }, { seconds = 900 })
  assert(result.status == 0, result.stderr)
  local prefix = result.stdout:match("[^\n]+")
  return rabbitmq(prefix .. "/lib/rabbitmq/sbin:" .. prefix .. "/bin")
end

function Stomp.artemis()
  local self = new()
  self.typed = true
  self.command = { "/usr/bin/python3", require("pl.path").abspath("spec/brokers/stomp_artemis.py"),
    tostring(self.port), USER, PASSWORD }
  return self
end

function Stomp:start()
  self.process = self.spawn(self.command, { cwd = self.directory, env = self.env })
  system.eventually(function()
    system.sleep(0.2)
    local connection = assert(socket.connect("127.0.0.1", self.port))
    connection:settimeout(10)
    connection:send(("CONNECT\nlogin:%s\npasscode:%s\n\n\0"):format(USER, PASSWORD))
    local line = connection:receive("*l")
    connection:close()
    return line == "CONNECTED" or not self.process:running()
  end, 180)
  assert(self.process:running(), self.process:stdout():sub(-3000) .. self.process:stderr():sub(-3000))
  return self
end

function Stomp:stop()
  self.process:kill()
end

function Stomp.create() end

--- A client from spec/support/stomp.lua.
function Stomp:client()
  return require("spec.support.stomp").connect(self.port, { login = USER, passcode = PASSWORD, host = "/" })
end

function Stomp:tool(name, stdin, count)
  local destination, routing = name:find("^/") and name or "/queue/" .. name, ""
  if self.typed then
    routing = destination:find("^/topic/") and "MULTICAST" or "ANYCAST"
    destination = destination:gsub("^/%a+/", "")
  end
  return common.run({ "/usr/bin/python3", "spec/brokers/stomp_tool.py", tostring(self.port), USER, PASSWORD,
    destination, routing, count and tostring(count) }, stdin)
end

local serial = 0

function Stomp:publish(name, messages)
  local list = {}
  for index, message in ipairs(messages) do
    serial = serial + 1
    local headers = { persistent = "true", ["amqp-message-id"] = self.names_messages and "m" .. serial }
    for header, value in pairs(message[2] or {}) do
      headers[header] = value or nil
    end
    list[index] = { body = message[1], headers = headers }
  end
  self:tool(name, json.encode(list))
end

function Stomp:read(name, count)
  return (json.decode(self:tool(name, nil, count)))
end

return Stomp
