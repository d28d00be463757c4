# Preloaded into the real executable, so they are built without sanitizers whatever that has.
foreach(library faulty_disk faulty_read)
  add_library(${library} MODULE ${library}.c)
  target_compile_options(${library} PRIVATE -fno-sanitize=all)
  set_target_properties(${library} PROPERTIES LINK_OPTIONS "")
  target_link_libraries(${library} PRIVATE ${CMAKE_DL_LIBS})
  add_dependencies(test-tools ${library})
endforeach()
target_link_libraries(faulty_disk PRIVATE sqlite3 Threads::Threads)

add_executable(dedup_model dedup_model.c)
target_link_libraries(dedup_model PRIVATE host)
add_dependencies(test-tools dedup_model)
