# The host as a packager might link it, with the distribution's LuaJIT ahead of ours. It must refuse
# to run. Only spec/heavy/luajit_spec.lua builds it.
add_executable(moonbean-stock-luajit ${CMAKE_SOURCE_DIR}/host/program/main.c)
target_link_libraries(moonbean-stock-luajit PRIVATE -l:libluajit-5.1.so.2 host)
