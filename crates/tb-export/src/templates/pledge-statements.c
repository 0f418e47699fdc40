// This needs <errno.h>, <limits.h>, <stdio.h>, <stdlib.h> and <unistd.h>.
{
@UNVEIL@
    if (pledge("@PROMISES@", NULL) == -1) abort();
}
