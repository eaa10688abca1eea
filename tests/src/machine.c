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
#include <sys/uio.h>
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

static int describe(int file, struct statx *status) {
    return statx(file, "", AT_EMPTY_PATH, STATX_BASIC_STATS | STATX_BTIME, status) == 0 && S_ISREG(status->stx_mode);
}

// A file's notes in synced/ are named after its inode and birth, so they follow a rename.
static int open_note(const struct statx *status, const char *suffix, int flags) {
    char name[96];
    snprintf(name, sizeof name, "synced/%llu-%lld-%u%s", (unsigned long long)status->stx_ino,
             (long long)status->stx_btime.tv_sec, status->stx_btime.tv_nsec, suffix);
    return open(name, O_WRONLY | O_CLOEXEC | flags, 0666);
}

// Syncs a file, then grows its note to the length that is now safe, and forgets what its writes replaced.
static int sync_and_note(long call, int file) {
    struct statx before;
    int is_known = describe(file, &before);
    if (syscall(call, file) != 0) return -1;
    if (is_known && before.stx_size > 0) {
        int note = open_note(&before, "", O_CREAT);
        // Syncs of one file may overlap, and its note must never shrink.
        if (note < 0 || flock(note, LOCK_EX) != 0) abort();
        if (lseek(note, 0, SEEK_END) < (off_t)before.stx_size && ftruncate(note, before.stx_size) != 0) abort();
        close(note);
        int undo = open_note(&before, ".undo", O_TRUNC);
        if (undo >= 0) close(undo);
    }
    return 0;
}

// Before a write in place, appends its offset, its length and the bytes that it replaces to the file's other note.
static void note_replaced(int file, const struct statx *status, off_t offset, size_t count) {
    if (offset < 0 || (uint64_t)offset >= status->stx_size) return;
    char path[32], *replaced = malloc(count);
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    int readable = open(path, O_RDONLY | O_CLOEXEC), undo = open_note(status, ".undo", O_CREAT | O_APPEND);
    int64_t head[2] = {offset, pread(readable, replaced, count, offset)};
    struct iovec record[2] = {{head, sizeof head}, {replaced, head[1]}};
    if (head[1] < 0 || writev(undo, record, 2) < 0) abort();
    close(readable), close(undo), free(replaced);
}

int fsync(int file) { return sync_and_note(SYS_fsync, file); }

int fdatasync(int file) { return sync_and_note(SYS_fdatasync, file); }

// Returns how much of a write gets through, or -1. A disk fills in the middle of one, so half of the first does,
// unless it only overwrites, which a full disk refuses whole. The process's log still takes writes, so that its last
// words can be read.
static ssize_t admit(int file, off_t offset, size_t count) {
    static _Thread_local int was_cut_short;
    struct statx status;
    if (!describe(file, &status)) return count;
    if (controls->disk_is_full && file > STDERR_FILENO) {
        errno = ENOSPC;
        if (count < 2 || (offset >= 0 && offset + count <= status.stx_size) || was_cut_short++) return -1;
        count /= 2;
    }
    if (!(fcntl(file, F_GETFL) & O_APPEND)) note_replaced(file, &status, offset < 0 ? lseek(file, 0, SEEK_CUR) : offset, count);
    return count;
}

ssize_t write(int file, const void *bytes, size_t count) {
    ssize_t admitted = admit(file, -1, count);
    return admitted < 0 ? -1 : syscall(SYS_write, file, bytes, admitted);
}

ssize_t pwrite64(int file, const void *bytes, size_t count, off64_t offset) {
    ssize_t admitted = admit(file, offset, count);
    return admitted < 0 ? -1 : syscall(SYS_pwrite64, file, bytes, admitted, offset);
}

ssize_t pwrite(int file, const void *bytes, size_t count, off_t offset) { return pwrite64(file, bytes, count, offset); }

int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = real_clock_gettime ? real_clock_gettime(clock, time) : syscall(SYS_clock_gettime, clock, time);
    if (result == 0 && clock == CLOCK_REALTIME) time->tv_sec += controls->clock_skew_seconds;
    return result;
}
