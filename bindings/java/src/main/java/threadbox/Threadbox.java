package threadbox;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;

/** A sandbox for one thread. It needs no root and no special kernel. */
public final class Threadbox {
    private static final int EINVAL = 22;

    static {
        try (InputStream bundled = Threadbox.class.getResourceAsStream("libthreadbox.so")) {
            Path library = Files.createTempFile("threadbox", ".so");
            try {
                try (OutputStream copy = Files.newOutputStream(library)) {
                    bundled.transferTo(copy);
                }
                System.load(library.toString());
            } finally {
                Files.delete(library);
            }
        } catch (IOException error) {
            throw new UncheckedIOException("cannot unpack Threadbox; set java.io.tmpdir", error);
        }
    }

    private Threadbox() {}

    /** Gets the process ready for sandboxed threads. It is optional, and costs least when called early. */
    public static void sandbox_ps() {
        check(prepare());
    }

    /**
     * Limits the calling thread, for good. Threads and processes that it starts are not limited. A
     * violation kills the process, with a line that names the promise, the label and the call.
     *
     * @param promises words from "proc rpath wpath net id ipc threading"
     * @param name the thread's label
     * @param complain whether to refuse nothing, and log each promise when it is first used
     * @return what enforces it: "lsm", "seccomp", "seccomp+supervisor", or "learning" under tb learn
     * @throws IllegalArgumentException for an unknown word, or a name over 96 bytes
     * @throws IllegalStateException if the thread cannot be sandboxed, or has declared before
     */
    public static String permissions(String promises, String name, boolean complain) {
        // Its carrier would be sandboxed in its place.
        if (Thread.currentThread().getClass().getName().equals("java.lang.VirtualThread")) {
            throw new IllegalStateException("a virtual thread cannot be sandboxed; use a platform thread");
        }
        check(declare(promises.getBytes(UTF_8), (name == null ? "" : name).getBytes(UTF_8), complain));
        return describe(false);
    }

    private static void check(int status) {
        if (status != 0) {
            String message = describe(true);
            throw status == EINVAL ? new IllegalArgumentException(message) : new IllegalStateException(message);
        }
    }

    private static native int prepare();

    private static native int declare(byte[] promises, byte[] name, boolean complain);

    /** The calling thread's latest error, or its mechanism. */
    private static native String describe(boolean hasFailed);
}
