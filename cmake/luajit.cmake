# Every build links Moonbean's own LuaJIT, since any other rounds long ids: see patches/luajit.
set(MOONBEAN_LUAJIT_SOURCE "" CACHE PATH "An unpacked LuaJIT 2.1, in place of Debian's source package")

file(GLOB luajit_recipe CONFIGURE_DEPENDS patches/luajit/*.patch scripts/luajit-prefix)
execute_process(COMMAND ${CMAKE_SOURCE_DIR}/scripts/luajit-prefix ${MOONBEAN_LUAJIT_SOURCE}
  OUTPUT_VARIABLE LUAJIT_PREFIX OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
# With the archive among these, emptying the cache makes the next build fill it again.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
  ${luajit_recipe} ${LUAJIT_PREFIX}/libluajit.a)

add_library(luajit STATIC IMPORTED)
set_target_properties(luajit PROPERTIES
  IMPORTED_LOCATION ${LUAJIT_PREFIX}/libluajit.a
  INTERFACE_INCLUDE_DIRECTORIES ${LUAJIT_PREFIX}/include)
