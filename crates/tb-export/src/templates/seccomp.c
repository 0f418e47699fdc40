// Link with -lseccomp.
#include <seccomp.h>
#include <stddef.h>

#ifndef __x86_64__
#error "These syscall numbers are x86-64's."
#endif

int tb_seccomp(void);

// Call this first in main. It covers every thread, and returns 0 or a negative errno.
int tb_seccomp(void) {
    static const struct {
        int call;
        uint32_t action;
        unsigned count;
        struct scmp_arg_cmp tests[3];
    } rules[] = {
        @RULES@
    };
    scmp_filter_ctx filter = seccomp_init(SCMP_ACT_KILL_PROCESS);
    if (filter == NULL) return -1;
    int status = seccomp_attr_set(filter, SCMP_FLTATR_CTL_TSYNC, 1);
    if (status == 0) status = seccomp_attr_set(filter, SCMP_FLTATR_ACT_BADARCH, SCMP_ACT_KILL_PROCESS);
    for (size_t index = 0; status == 0 && index < sizeof rules / sizeof *rules; index++)
        status = seccomp_rule_add_array(filter, rules[index].action, rules[index].call, rules[index].count,
                                        rules[index].tests);
    if (status == 0) status = seccomp_load(filter);
    seccomp_release(filter);
    return status;
}
