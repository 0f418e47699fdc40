//! The native methods of `threadbox.Threadbox`.

use jni_sys::{JNIEnv, jboolean, jbyteArray, jclass, jint, jstring};

use crate::{status, threadbox_last_error, threadbox_mechanism, threadbox_prepare};

/// Calls a function of the JVM's table.
macro_rules! jni {
    ($jvm:ident . $function:ident($($argument:expr),*)) => {
        (**$jvm).$function.expect("every JVM has it")($jvm, $($argument),*)
    };
}

#[unsafe(no_mangle)]
extern "system" fn Java_threadbox_Threadbox_prepare(_: *mut JNIEnv, _: jclass) -> jint {
    threadbox_prepare()
}

#[unsafe(no_mangle)]
unsafe extern "system" fn Java_threadbox_Threadbox_declare(
    jvm: *mut JNIEnv,
    _: jclass,
    promises: jbyteArray,
    name: jbyteArray,
    complain: jboolean,
) -> jint {
    // SAFETY: the JVM passes its own table and two byte arrays, and each buffer is as long as its array.
    let [promises, name] = [promises, name].map(|array| unsafe {
        let mut bytes = vec![0u8; jni!(jvm.GetArrayLength(array)) as usize];
        jni!(jvm.GetByteArrayRegion(array, 0, bytes.len() as jint, bytes.as_mut_ptr().cast()));
        bytes
    });
    status(tb_threadbox::permissions(&String::from_utf8_lossy(&promises), name, complain != 0))
}

#[unsafe(no_mangle)]
unsafe extern "system" fn Java_threadbox_Threadbox_describe(
    jvm: *mut JNIEnv,
    _: jclass,
    has_failed: jboolean,
) -> jstring {
    let text = if has_failed == 0 { threadbox_mechanism() } else { threadbox_last_error() };
    // SAFETY: the JVM passes its own table, and the text is null or a string.
    unsafe { jni!(jvm.NewStringUTF(text)) }
}
