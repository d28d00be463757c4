# libnats and librdkafka are loaded on first use, so the build needs only their headers. Without
# them the adapter is left out, and a configuration that names it is refused.
option(MOONBEAN_NATS "Build the nats adapter if libnats is found" ON)
option(MOONBEAN_KAFKA "Build the kafka adapter if librdkafka is found" ON)

function(moonbean_optional_adapter name package)
  if(MOONBEAN_${name})
    pkg_check_modules(${name} ${package})
  endif()
  if(MOONBEAN_${name} AND ${name}_FOUND)
    target_compile_definitions(host PRIVATE MOONBEAN_HAS_${name})
    target_include_directories(host PRIVATE ${${name}_INCLUDE_DIRS})
  endif()
endfunction()

moonbean_optional_adapter(NATS libnats)
moonbean_optional_adapter(KAFKA rdkafka)
