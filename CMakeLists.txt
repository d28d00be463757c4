cmake_minimum_required(VERSION 3.20)
project(moonbean VERSION 0.1.0 LANGUAGES C)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Assertions stay on: stopping is safer than going on from a broken invariant.
set(CMAKE_C_FLAGS_RELWITHDEBINFO "-O2 -g")
set(CMAKE_C_FLAGS_RELEASE "-O2")

option(MOONBEAN_WERROR "Treat compiler warnings as errors" OFF)
option(MOONBEAN_SHARED "Link SQLite and yajl as shared libraries, at some cost in speed" OFF)
set(MOONBEAN_SANITIZE "" CACHE STRING "Sanitizers: address,undefined or thread")

add_compile_definitions(_GNU_SOURCE)
# Messages are read in place from blocks of bytes.
add_compile_options(-fno-strict-aliasing)
add_compile_options(-fno-plt -Wall -Wextra $<$<BOOL:${MOONBEAN_WERROR}>:-Werror>)
if(MOONBEAN_SANITIZE OR CMAKE_BUILD_TYPE STREQUAL Debug)
  add_compile_definitions(MOONBEAN_CHECK_LOCKS)
endif()
if(MOONBEAN_SANITIZE)
  add_compile_options(-fsanitize=${MOONBEAN_SANITIZE} -fno-sanitize-recover=all
    -fno-omit-frame-pointer)
  # Lua's errors unwind C frames, and ThreadSanitizer must see those frames end.
  add_compile_options(-fexceptions)
  add_link_options(-fsanitize=${MOONBEAN_SANITIZE})
elseif(NOT CMAKE_BUILD_TYPE STREQUAL Debug)
  # A message passes through many small functions in many files.
  include(CheckIPOSupported)
  check_ipo_supported(RESULT CMAKE_INTERPROCEDURAL_OPTIMIZATION)
endif()

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
find_package(nng REQUIRED)
find_program(LUAJIT luajit REQUIRED)
pkg_check_modules(LIBRARIES REQUIRED IMPORTED_TARGET libxxhash openssl libevent)
include(cmake/luajit.cmake)
# Every message runs through these two, and their archives are faster than their shared libraries.
# Sanitizers' suppressions go by the name of a shared library.
pkg_check_modules(HOT REQUIRED sqlite3 yajl)
if(NOT MOONBEAN_SHARED AND NOT MOONBEAN_SANITIZE)
  set(HOT_LINK_LIBRARIES -l:libsqlite3.a -l:libyajl_s.a)
endif()
find_library(HTTP_PARSER http_parser REQUIRED)
# Loaded on first use, so only the headers are needed here.
pkg_check_modules(ON_DEMAND REQUIRED libcurl libpq)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS host/*.c)
file(GLOB_RECURSE bindings CONFIGURE_DEPENDS RELATIVE ${CMAKE_SOURCE_DIR} host/*_binding.c)
file(GLOB_RECURSE embedded CONFIGURE_DEPENDS RELATIVE ${CMAKE_SOURCE_DIR} lua/* console/*
  host/postgres/schema/*.sql)
list(FILTER sources EXCLUDE REGEX "/main\\.c$")
# These only describe the C bindings to editors and the type checker.
list(FILTER embedded EXCLUDE REGEX "^lua/moonbean/native/")

add_custom_command(OUTPUT embedded.c
  COMMAND ${LUAJIT} cmake/embed.lua ${CMAKE_BINARY_DIR}/embedded.c ${embedded} ${bindings}
  DEPENDS cmake/embed.lua ${embedded} ${bindings}
  WORKING_DIRECTORY ${CMAKE_SOURCE_DIR} VERBATIM)

# Its cleanup must run when a Lua error unwinds through it.
set_source_files_properties(host/pool/containment/fence.c PROPERTIES COMPILE_OPTIONS -fexceptions)
add_library(host STATIC ${sources} embedded.c)
target_include_directories(host PUBLIC host ${HOT_INCLUDE_DIRS} ${ON_DEMAND_INCLUDE_DIRS})
target_compile_definitions(host PUBLIC MOONBEAN_VERSION="${PROJECT_VERSION}")
target_link_libraries(host PUBLIC luajit ${HOT_LINK_LIBRARIES} PkgConfig::LIBRARIES nng::nng
  ${HTTP_PARSER} Threads::Threads m ${CMAKE_DL_LIBS})

add_executable(moonbean host/program/main.c)
target_link_libraries(moonbean PRIVATE host)
# Lua's C modules need the first. The second keeps the process to one SQLite, whose file locks a
# second copy would break.
target_link_options(moonbean PRIVATE
  "LINKER:--export-dynamic-symbol=lua*" "LINKER:--export-dynamic-symbol=sqlite3_*")

include(cmake/adapters.cmake)
include(cmake/package.cmake)

# Programs that only the specs and the benchmark use. They hang on these two targets, and stay out
# of the default build.
add_custom_target(test-tools)
add_custom_target(bench-tools)
file(GLOB tools CONFIGURE_DEPENDS spec/*/CMakeLists.txt bench/CMakeLists.txt)
foreach(tool ${tools})
  get_filename_component(directory ${tool} DIRECTORY)
  add_subdirectory(${directory} EXCLUDE_FROM_ALL)
endforeach()
