-- For hosts that keep nothing: their queues, their tables and their dead letters are in PostgreSQL.
return {
  listenersDirectory = "listeners",
  -- What is sent to a host stays on that host's disk, so producers call moonbean.send in SQL instead.
  nng = "off",
  stomp = "off",
  connections = {
    shop = {
      adapter = "postgres",
      url = os.getenv("SHOP_URL"),
      password = os.getenv("SHOP_PASSWORD"),
      lease = "5s", -- after which the others take over what a dead host held
    },
  },
}
