# What `cmake --install` installs, and the Debian package of it.
include(GNUInstallDirs)
set(CMAKE_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)

# The executable writes its own manual page. That happens at installation, so that a build never
# has to run what it built.
install(CODE "
  execute_process(COMMAND \"$<TARGET_FILE:moonbean>\" help --man COMMAND gzip -9n
    OUTPUT_FILE \"${CMAKE_BINARY_DIR}/moonbean.1.gz\" COMMAND_ERROR_IS_FATAL ANY)")
install(FILES ${CMAKE_BINARY_DIR}/moonbean.1.gz DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)

file(READ LICENSE licence)
file(READ ${LUAJIT_PREFIX}/COPYRIGHT luajit_licence)
configure_file(packaging/copyright.in copyright @ONLY)

install(TARGETS moonbean)
install(FILES packaging/moonbean.service DESTINATION lib/systemd/system)
install(FILES packaging/moonbean.lua DESTINATION ${CMAKE_INSTALL_DATADIR}/moonbean)
install(PROGRAMS packaging/prepare-service DESTINATION ${CMAKE_INSTALL_DATADIR}/moonbean)
install(FILES ${CMAKE_BINARY_DIR}/copyright TYPE DOC)
install(FILES /usr/share/doc/libyajl-dev/copyright TYPE DOC RENAME copyright.yajl OPTIONAL)
install(FILES README.md CHANGELOG.md TYPE DOC OPTIONAL)
install(DIRECTORY conf docs listeners TYPE DOC)

set(CPACK_GENERATOR DEB)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The Moonbean authors")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "message-driven Lua listeners on durable queues")
set(CPACK_PACKAGE_DESCRIPTION
  "Moonbean takes messages over NNG, STOMP and HTTP, keeps them in SQLite, and
hands each to a Lua listener. A listener's SQL, its sends and the message's
acknowledgement commit together.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION net)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# dpkg-shlibdeps cannot see what is loaded on first use.
set(CPACK_DEBIAN_PACKAGE_DEPENDS
  "ca-certificates, libcurl4t64 | libcurl4, libpq5, librdkafka1, passwd, tzdata, zlib1g")
# Each minor version of libnats is a library and a package of its own.
if(NATS_VERSION MATCHES "^[0-9]+\\.[0-9]+")
  string(APPEND CPACK_DEBIAN_PACKAGE_DEPENDS ", libnats${CMAKE_MATCH_0}")
endif()
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "lua-busted")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "sqlite3")
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
foreach(script postinst prerm postrm)
  list(APPEND CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${CMAKE_SOURCE_DIR}/packaging/${script})
endforeach()
include(CPack)
