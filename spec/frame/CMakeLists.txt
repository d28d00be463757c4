add_executable(frame-properties properties.c)
target_link_libraries(frame-properties PRIVATE host)
add_dependencies(test-tools frame-properties)
