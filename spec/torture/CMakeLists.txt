# Preloaded into the real executable, so it is built without sanitizers whatever that has.
add_library(faulty_disk MODULE faulty_disk.c)
target_compile_options(faulty_disk PRIVATE -fno-sanitize=all)
set_target_properties(faulty_disk PROPERTIES LINK_OPTIONS "")
target_link_libraries(faulty_disk PRIVATE sqlite3 Threads::Threads ${CMAKE_DL_LIBS})
add_dependencies(test-tools faulty_disk)

add_executable(dedup_model dedup_model.c)
target_link_libraries(dedup_model PRIVATE host)
add_dependencies(test-tools dedup_model)
