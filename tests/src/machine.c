// Preloaded into each process of a chaos run, to give it a disk and a clock of its own without root. machine.rs is the
// other half. Paths are relative to the folder that the process runs in.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

struct controls {
    int64_t disk_is_full;
    int64_t clock_skew_seconds;
};

static const struct controls at_rest;
static const volatile struct controls *controls = &at_rest;
static int (*real_clock_gettime)(clockid_t, struct timespec *);

__attribute__((constructor)) static void attach(void) {
    real_clock_gettime = dlsym(RTLD_NEXT, "clock_gettime");
    mkdir("synced", 0777);
    int file = open("controls", O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (file < 0 || ftruncate(file, sizeof at_rest) != 0) abort();
    void *shared = mmap(NULL, sizeof at_rest, PROT_READ, MAP_SHARED, file, 0);
    if (shared == MAP_FAILED) abort();
    controls = shared;
    close(file);
}

// Syncs a file, then grows its note in synced/ to the length that is now safe. The note is named after the file's inode
// and birth, so it follows a rename.
static int sync_and_note(long call, int file) {
    struct statx before;
    int is_known = statx(file, "", AT_EMPTY_PATH, STATX_BASIC_STATS | STATX_BTIME, &before) == 0;
    if (syscall(call, file) != 0) return -1;
    if (is_known && S_ISREG(before.stx_mode) && before.stx_size > 0) {
        char name[96];
        snprintf(name, sizeof name, "synced/%llu-%lld-%u", (unsigned long long)before.stx_ino,
                 (long long)before.stx_btime.tv_sec, before.stx_btime.tv_nsec);
        int note = open(name, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
        if (note < 0) abort();
        // Syncs of one file may overlap, and its note must never shrink.
        if (flock(note, LOCK_EX) != 0) abort();
        if (lseek(note, 0, SEEK_END) < (off_t)before.stx_size && ftruncate(note, before.stx_size) != 0) abort();
        close(note);
    }
    return 0;
}

int fsync(int file) { return sync_and_note(SYS_fsync, file); }

int fdatasync(int file) { return sync_and_note(SYS_fdatasync, file); }

// The process's log still takes writes, so that its last words can be read.
static int lacks_space(int file) {
    struct stat status;
    int is_refused = controls->disk_is_full && file > STDERR_FILENO && fstat(file, &status) == 0 && S_ISREG(status.st_mode);
    if (is_refused) errno = ENOSPC;
    return is_refused;
}

// A disk fills in the middle of a write: half of it gets through.
ssize_t write(int file, const void *bytes, size_t count) {
    static _Thread_local int was_cut_short;
    if (!lacks_space(file)) return syscall(SYS_write, file, bytes, count);
    if (count < 2 || was_cut_short++) return -1;
    return syscall(SYS_write, file, bytes, count / 2);
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = real_clock_gettime ? real_clock_gettime(clock, time) : syscall(SYS_clock_gettime, clock, time);
    if (result == 0 && clock == CLOCK_REALTIME) time->tv_sec += controls->clock_skew_seconds;
    return result;
}
