#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int tb_pledge(void);
int tb_pledge_after_start_up(void);

// Call this first in main. It returns 0, or -1 with errno set.
int tb_pledge(void) {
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
            return -1;
        }
        // What is not on this machine stays hidden.
        if (unveil(path, paths[index].permissions) == -1 && errno != ENOENT) return -1;
    }
    return pledge("@PROMISES@", NULL);
}

// @WHEN@.
int tb_pledge_after_start_up(void) { return pledge("@NARROWED@", NULL); }
