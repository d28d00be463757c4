-- Moonbean's configuration: `moonbean run --conf conf/moonbean.lua`.
--
-- Every key is optional. Those that are not commented out show their defaults. A flag beats its
-- MOONBEAN_* variable, which beats this file. A relative path counts from this file's directory.
-- Durations are milliseconds or text such as "250ms", "5s" and "24h"; sizes are bytes or "64MiB".
-- SIGHUP reads the file again, and keys marked "restart" then keep their old values.
return {
  -- The SQLite file that holds the queues and the listeners' tables. Restart.
  -- By default it is moonbean.db in the working directory.
  -- db = "/var/lib/moonbean/moonbean.db",

  -- Each *.lua file in this directory is a listener. By default it is ./listeners.
  -- listenersDirectory = "/etc/moonbean/listeners",

  -- Reload when a listener, this file or the certificate changes. Restart.
  watch = false,

  -- The ways in; "off" closes one. An address beyond loopback needs users or a token. Restart.
  nng = "tcp://127.0.0.1:7470", -- also ipc:///path and tls+tcp://
  stomp = "tcp://127.0.0.1:61613", -- also tls+tcp://
  http = "http://127.0.0.1:7480", -- also https://

  -- A POST to one of these paths becomes a message. They need no user's token, so they have a
  -- port of their own, which opens with the first of them. Changing the port takes a restart.
  -- Anybody may post to an unverified path, so maxBytes bounds what it has on disk: 256MiB by default.
  webhookUrl = "http://127.0.0.1:7481",
  webhooks = {
    -- ["/github"] = { destination = "github.events", verify = "github", secret = "long and random" },
    -- ["/forms"] = { destination = "forms", maxBytes = "64MiB" },
  },

  -- With any user, every client needs a token, on loopback too. MOONBEAN_TOKEN adds one admin.
  -- The roles are producer, consumer and admin. `destinations` confines a user to those patterns.
  users = {
    -- shop = { token = os.getenv("SHOP_TOKEN"), role = "producer", destinations = { "orders.#" } },
  },

  -- A file that holds an admin's token. It is generated if it is missing and there is no other user.
  -- tokenFile = "/var/lib/moonbean/token",

  -- PEM files, for the tls+tcp:// and https:// addresses.
  -- tls = { certificate = "host.crt", key = "host.key" },

  -- Destinations are made on first use. Declare one to bound it, or to keep what expires in it.
  destinations = {
    -- orders = { maxDepth = 1000000, expiryQueue = "orders.expired" },
    -- ["/topic/prices"] = { maxDepth = 10000 }, -- for each of its subscriptions
  },

  -- By listener's name: `settings` is its ctx.settings, and `activationConfig` overrides its script's.
  listeners = {
    -- orders = { settings = { currency = "EUR" }, activationConfig = { maxSession = 8 } },
  },

  -- Outside systems, for connectionFactoryLookup and ctx:send's `connection`. See docs/adapters.md.
  connections = {
    -- events = { adapter = "nats", url = "nats://127.0.0.1:4222" },
  },

  -- Messages sent on a timetable, in UTC unless there is a timezone.
  schedules = {
    -- nightly = { cron = "0 3 * * *", timezone = "Europe/Paris", destination = "cleanup" },
  },

  -- How long a dedup-id is remembered. Restart.
  dedupWindow = "24h",

  -- With less free disk than this, producers are refused, so that handlers can still drain. Restart.
  diskReserve = "64MiB",

  -- Restart.
  limits = {
    body = "16MiB",
    headers = "64KiB", -- all of one message's
    batch = "64MiB", -- one request or STOMP transaction, or the sends of one handler call
    selector = "64KiB",
    nesting = 200, -- of selectors and JSON
    connections = 10000, -- on each port
    stallTimeout = "30s", -- for a peer that stops in mid-request, or stops reading
  },

  logLevel = "info", -- debug, info, warn or error
  logFormat = "text", -- or json
}
