{
    static const struct {
        unsigned short code;
        unsigned char if_true, if_false;
        unsigned value;
    } tb_filter[] = {
        @FILTER@
    };
    const struct {
        unsigned short length;
        const void *filter;
    } tb_program = {sizeof tb_filter / sizeof *tb_filter, tb_filter};
    extern long syscall(long, ...);
    // prctl(PR_SET_NO_NEW_PRIVS), and then seccomp(SET_MODE_FILTER, TSYNC) for every thread.
    if (syscall(157, 38L, 1L, 0L, 0L, 0L) != 0 || syscall(317, 1L, 1L, &tb_program) != 0) __builtin_abort();
}
