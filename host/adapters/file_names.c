#include "adapters/file_names.h"

#include "base/memory.h"

#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>

// clang-format off
static const char *const not_messages[] = {
    // Systems' own.
    ".*", "Thumbs.db", "Thumbs.db:*", "ehthumbs*.db", "desktop.ini", "Icon\r", "*Zone.Identifier",
    "*@SynoEAStream", "*@SynoResource",
    // Editors' locks, backups and unsaved work.
    "*~", "~$*", "#*#", "*.sw[nopx]", "*.bak", "*.save", "*.save.[0-9]", "*.kate-swp", "*.crswap",
    "*___jb_???___",
    // Transfers under way.
    "*.tmp", "*.temp", "*.part", "*.partial", "*.filepart", "*.crdownload", "*.opdownload",
    "*.download", "*.inprogress", "*._COPYING_", "*.aria2",
};
// clang-format on

static bool matches(const char *pattern, const char *name) {
    return fnmatch(pattern, name, FNM_CASEFOLD) == 0;
}

// `*.csv` leaves out Excel's `~$a.csv`, but `*.bak` asks for backups.
static bool admits(const char *pattern, const char *name) {
    if (!matches(pattern, name))
        return false;
    for (size_t i = 0; i < COUNT_OF(not_messages); i++)
        if (matches(not_messages[i], name) && !matches(not_messages[i], pattern))
            return false;
    return true;
}

bool file_names_wanted(const char *name, const char *include) {
    char pattern[NAME_MAX + 1];
    for (const char *rest = include ? include : "*"; *rest; rest += *rest == '/') {
        int length = (int)strcspn(rest, "/");
        snprintf(pattern, sizeof pattern, "%.*s", length, rest);
        if (admits(pattern, name))
            return true;
        rest += length;
    }
    return false;
}
