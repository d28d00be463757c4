# Preloaded into the host and into other programs, so they are built without sanitizers.
foreach(library slow_checkpoint small_disk)
  add_library(${library} MODULE ${library}.c)
  target_compile_options(${library} PRIVATE -fno-sanitize=all)
  set_target_properties(${library} PROPERTIES LINK_OPTIONS "")
  add_dependencies(test-tools ${library})
endforeach()
target_link_libraries(slow_checkpoint PRIVATE sqlite3)
