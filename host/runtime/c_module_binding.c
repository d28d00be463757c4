// moonbean.native.c_module: gives the dynamic loader a file that holds a snapshot's C module.
// The loader maps its file, and knows it by name. With the one in lib/, copying a new version over
// it would crash the host, and a reload would keep the old code.
#include "base/lock.h"
#include "base/memory.h"
#include "runtime/runtime.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>
#include <xxhash.h>

// The linker's name for this executable's own header.
extern const ElfW(Ehdr) __ehdr_start; // NOLINT(bugprone-reserved-identifier,cert-dcl*)

typedef struct {
    XXH128_hash_t content;
    int descriptor; // never closed: its number is the name under which the loader may keep it
} copy;

static ranked_lock mutex = RANKED_LOCK(LOCK_LEAF); // protects `copies`
static ARRAY(copy) copies;

static bool holds(bytes file, uint64_t offset, uint64_t size) {
    return offset <= file.len && size <= file.len - offset;
}

static bool read_at(bytes file, uint64_t offset, void *out, size_t size) {
    if (!holds(file, offset, size))
        return false;
    memcpy(out, file.ptr + offset, size);
    return true;
}

static bool read_section(bytes file, const ElfW(Ehdr) * header, size_t index, ElfW(Shdr) * out) {
    return read_at(file, header->e_shoff + index * sizeof *out, out, sizeof *out) &&
           (out->sh_type == SHT_NOBITS || holds(file, out->sh_offset, out->sh_size));
}

// The first function of Lua's API that the module needs and LuaJIT lacks. The loader would not
// object if the module brought another Lua's library along.
static const char *foreign_function(bytes file, const ElfW(Shdr) * symbols, bytes names) {
    for (size_t i = 0; i < symbols->sh_size / sizeof(ElfW(Sym)); i++) {
        ElfW(Sym) symbol;
        memcpy(&symbol, file.ptr + symbols->sh_offset + i * sizeof symbol, sizeof symbol);
        if (symbol.st_shndx != SHN_UNDEF || ELF64_ST_BIND(symbol.st_info) != STB_GLOBAL ||
            symbol.st_name >= names.len)
            continue;
        // The file is a Lua string, which ends with a NUL.
        const char *name = names.ptr + symbol.st_name;
        bool of_lua = strncmp(name, "lua_", 4) == 0 || strncmp(name, "luaL_", 5) == 0;
        if (of_lua && !dlsym(RTLD_DEFAULT, name))
            return name;
    }
    return NULL;
}

// The loader would crash on a file that is cut short.
static bool is_whole(bytes file, const ElfW(Ehdr) * header) {
    for (size_t i = 0; i < header->e_phnum; i++) {
        ElfW(Phdr) segment;
        if (!read_at(file, header->e_phoff + i * sizeof segment, &segment, sizeof segment) ||
            !holds(file, segment.p_offset, segment.p_filesz))
            return false;
    }
    return holds(file, header->e_shoff, header->e_shnum * sizeof(ElfW(Shdr)));
}

static bool check(bytes file, fault *f) {
    ElfW(Ehdr) header;
    if (!bytes_start_with(file, BYTES(ELFMAG)))
        return fault_set(f, FAULT_INVALID, "is not a shared library for Linux");
    bool has_header = read_at(file, 0, &header, sizeof header);
    if (has_header && (header.e_machine != __ehdr_start.e_machine ||
                       header.e_ident[EI_CLASS] != __ehdr_start.e_ident[EI_CLASS]))
        return fault_set(f, FAULT_INVALID, "was built for another kind of processor");
    if (!has_header || !is_whole(file, &header))
        return fault_set(f, FAULT_INVALID, "is cut short");
    for (size_t i = 0; i < header.e_shnum; i++) {
        ElfW(Shdr) symbols, names;
        if (!read_section(file, &header, i, &symbols) || symbols.sh_type != SHT_DYNSYM ||
            !read_section(file, &header, symbols.sh_link, &names) || names.sh_type != SHT_STRTAB)
            continue;
        const char *name =
            foreign_function(file, &symbols, (bytes){file.ptr + names.sh_offset, names.sh_size});
        if (name)
            return fault_set(f, FAULT_INVALID,
                             "was built for another Lua, since it calls %s; build it for Lua 5.1",
                             name);
    }
    return true;
}

static int make_copy(bytes file) {
    int descriptor = memfd_create("lua-module", MFD_CLOEXEC);
    if (descriptor < 0)
        return -1;
    errno = ENOMEM; // which a short write does not set
    if (write(descriptor, file.ptr, file.len) == (ssize_t)file.len)
        return descriptor;
    close(descriptor);
    return -1;
}

// Every state shares one copy of each version.
static int find_or_make_copy(bytes file, fault *f) {
    copy wanted = {XXH3_128bits(file.ptr, file.len), -1};
    lock_take(&mutex);
    for (size_t i = 0; i < copies.count; i++)
        if (XXH128_isEqual(copies.items[i].content, wanted.content))
            wanted = copies.items[i];
    if (wanted.descriptor < 0) {
        wanted.descriptor = make_copy(file);
        if (wanted.descriptor < 0)
            fault_set(f, FAULT_SYSTEM, "cannot be copied to memory: %m");
        else
            ARRAY_PUSH(copies, wanted);
    }
    lock_drop(&mutex);
    return wanted.descriptor;
}

static int place(lua_State *L) {
    bytes file = runtime_check_bytes(L, 1);
    fault f;
    int descriptor = check(file, &f) ? find_or_make_copy(file, &f) : -1;
    if (descriptor < 0)
        return runtime_push_fault(L, &f);
    lua_pushfstring(L, "/proc/self/fd/%d", descriptor);
    return 1;
}

int luaopen_c_module(lua_State *L) {
    static const luaL_Reg functions[] = {{"place", place}, {NULL, NULL}};
    luaL_newlib(L, functions);
    return 1;
}
