#include "base/dynamic.h"

#include "base/lock.h"

#include <dlfcn.h>
#include <string.h>

// Protects every library's `loaded` and the filling of its table.
static ranked_lock mutex = RANKED_LOCK(LOCK_LEAF);

static bool fill_table(const dynamic_library *library, fault *f) {
    void *handle = dlopen(library->file, RTLD_NOW | RTLD_LOCAL);
    if (!handle)
        return fault_set(f, FAULT_SYSTEM, "cannot load a library: %s", dlerror());
    for (size_t i = 0; library->names[i]; i++) {
        void *function = dlsym(handle, library->names[i]);
        if (!function) {
            dlclose(handle);
            return fault_set(f, FAULT_SYSTEM, "%s is too old: it has no %s", library->file,
                             library->names[i]);
        }
        memcpy((char *)library->table + i * sizeof function, &function, sizeof function);
    }
    return true;
}

bool dynamic_load(dynamic_library *library, fault *f) {
    lock_take(&mutex);
    bool loaded = library->loaded = library->loaded || fill_table(library, f);
    lock_drop(&mutex);
    return loaded;
}
