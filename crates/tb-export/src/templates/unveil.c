    static const struct {
        int is_in_home;
        const char *path, *permissions;
    } paths[] = {
        @PATHS@
        {0, NULL, NULL},
    };
    for (size_t index = 0; paths[index].path != NULL; index++) {
        char path[PATH_MAX];
        const char *start = paths[index].is_in_home ? getenv("HOME") : "";
        if (start == NULL) continue;
        if (snprintf(path, sizeof path, "%s%s", start, paths[index].path) >= (int)sizeof path) {
            errno = ENAMETOOLONG;
            @FAIL@;
        }
        // What is not on this machine stays hidden.
        if (unveil(path, paths[index].permissions) == -1 && errno != ENOENT) @FAIL@;
    }
