//! Advice to the allocator and the kernel.

/// Keeps glibc from holding on to freed memory: by default it makes an arena for each thread, and after
/// the first large table is freed it stops giving such tables back to the kernel.
pub fn tune_allocator() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` takes plain numbers, and is called before any other thread exists.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 2);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
    }
}

/// Gives the heap's free pages back to the kernel. Unasked, glibc gives back only those at its end.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` takes the allocator's locks, and touches only free memory.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Unmaps the program's code and constants, most of which only a start or a reload uses. What is still needed
/// comes back from the page cache when it is next touched.
pub fn unmap_used_code() {
    unsafe extern "C" {
        static __executable_start: u8;
        static etext: u8;
    }
    let (start, end) = (&raw const __executable_start, &raw const etext);
    let size =
        (end.addr() - start.addr()) / rustix::param::page_size() * rustix::param::page_size();
    // SAFETY: the linker puts only read-only parts of the file between these two, so no content can be lost.
    unsafe { libc::madvise(start.cast_mut().cast(), size, libc::MADV_DONTNEED) };
}

/// Asks for huge pages under a large vector that is yet to be filled. It is only advice.
pub fn prefer_huge_pages<T>(vector: &Vec<T>) {
    const HUGE_PAGE: usize = 2 << 20;
    let size = vector.capacity() * size_of::<T>();
    if size >= 4 * HUGE_PAGE {
        // From the start of the allocator's own mapping, which would be split by advice on a part.
        let offset = vector.as_ptr().addr() % rustix::param::page_size();
        let start = vector.as_ptr().cast::<u8>().wrapping_sub(offset);
        // SAFETY: this advice changes neither the contents of memory nor what is mapped.
        unsafe { libc::madvise(start.cast_mut().cast(), offset + size, libc::MADV_HUGEPAGE) };
    }
}
