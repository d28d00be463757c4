-- The service's configuration. conf/moonbean.lua, in the documentation directory
-- (/usr/share/doc/moonbean for the package), explains every key.
return {
  db = "/var/lib/moonbean/moonbean.db",
  listenersDirectory = "/etc/moonbean/listeners",
}
