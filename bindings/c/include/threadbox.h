/* Threadbox: a sandbox for one thread. Link with -lthreadbox. */
#ifndef THREADBOX_H
#define THREADBOX_H

#ifdef __cplusplus
extern "C" {
#endif

/* Gets the process ready for sandboxed threads. It is optional, and costs least when called early.
 * Returns as permissions does. */
int sandbox_ps(void);

/* Limits the calling thread, for good, to `promises`: words from
 * "proc rpath wpath net id ipc threading". Threads and processes that it starts are not limited.
 *
 * A violation kills the process, with a line that names the promise, `name` and the call. `name` may
 * be NULL. With `complain`, nothing is refused, and each promise is logged when it is first used.
 *
 * Returns 0. Otherwise it says why on stderr, sets errno and returns -1: EINVAL for an unknown word
 * or a name over 96 bytes, EALREADY if the thread has declared before, EBUSY under another seccomp
 * listener. */
int permissions(const char *promises, const char *name, int complain);

/* What enforces the calling thread's promises: "lsm", "seccomp", "seccomp+supervisor", or
 * "learning" under `tb learn`. NULL if it has declared none. */
const char *threadbox_mechanism(void);

#ifdef __cplusplus
}
#endif
#endif
