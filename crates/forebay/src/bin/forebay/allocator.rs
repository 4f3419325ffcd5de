//! Tunes the C library's allocator.
#![allow(unsafe_code)]

#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub fn tune() {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let settings = [
        // glibc gives threads up to eight arenas a core, and each keeps what was freed in it. Work
        // here moves between threads, so two a core save a fifth of the peak at the same CPU.
        ("MALLOC_ARENA_MAX", libc::M_ARENA_MAX, (2 * cores).try_into().unwrap_or(0)),
        // Left to itself, it raises this to 32 MiB, and each arena then keeps large messages' buffers.
        ("MALLOC_MMAP_THRESHOLD_", libc::M_MMAP_THRESHOLD, 6 << 20),
        ("MALLOC_TRIM_THRESHOLD_", libc::M_TRIM_THRESHOLD, 12 << 20),
    ];
    for (_, key, value) in settings.into_iter().filter(|it| std::env::var_os(it.0).is_none()) {
        // SAFETY: it takes two numbers, and no other thread runs yet.
        unsafe { libc::mallopt(key, value) };
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn tune() {}
