#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int tb_pledge(void);
int tb_pledge_after_start_up(void);

// Call this first in main. It returns 0, or -1 with errno set.
int tb_pledge(void) {
@UNVEIL@
    return pledge("@PROMISES@", NULL);
}

// @WHEN@.
int tb_pledge_after_start_up(void) { return pledge("@NARROWED@", NULL); }
