//! How two policies differ, and reports of it.
