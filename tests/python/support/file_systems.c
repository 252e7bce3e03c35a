// For LD_PRELOAD. Makes folders behave as the file systems that their names give.
//
// Under "/bucket": a mounted object store, as strict as Mountpoint for Amazon S3. Only new files
// can be written, from start to end, and not once they are synced. There is no renaming, linking,
// allocating, locking or syncing of folders.
//
// Under "/nfs": each descriptor is a client of its own. So a lock on a folder excludes nobody, and
// a file must be open for writing to be locked.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

// Tests set this. It is called before each change in either kind of folder.
void (*before_change)(const char* call);

static int fail(int cause) {
  errno = cause;
  return -1;
}

static int is_under(const char* folder, int descriptor) {
  char link[32];
  char path[4096] = {0};
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  return readlink(link, path, sizeof path - 1) > 0 && strstr(path, folder) != NULL;
}

static int in_bucket(int descriptor) { return is_under("/bucket", descriptor); }

static struct stat status_of(int descriptor) {
  struct stat status = {0};
  fstat(descriptor, &status);
  return status;
}

static void announce(const char* call, const char* path) {
  if (before_change && (strstr(path, "/bucket") || strstr(path, "/nfs"))) before_change(call);
}

int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int mode = flags & (O_CREAT | __O_TMPFILE) ? va_arg(rest, int) : 0;
  va_end(rest);
  if ((flags & O_ACCMODE) != O_RDONLY) {
    announce("open", path);
    if (strstr(path, "/bucket") && access(path, F_OK) == 0) return fail(EPERM);
  }
  return REAL(open)(path, flags, mode);
}

int open64(const char* path, int flags, ...) __attribute__((alias("open")));

// A file that has been synced is marked by its mode.
static int refuses_write(int descriptor, off_t offset) {
  if (!in_bucket(descriptor)) return 0;
  announce("write", "/bucket");
  const struct stat status = status_of(descriptor);
  return offset != status.st_size || !(status.st_mode & S_IWUSR);
}

ssize_t pwrite(int descriptor, const void* bytes, size_t count, off_t offset) {
  if (refuses_write(descriptor, offset)) return fail(EINVAL);
  return REAL(pwrite)(descriptor, bytes, count, offset);
}

ssize_t pwrite64(int, const void*, size_t, off_t) __attribute__((alias("pwrite")));

ssize_t write(int descriptor, const void* bytes, size_t count) {
  if (refuses_write(descriptor, lseek(descriptor, 0, SEEK_CUR))) return fail(EINVAL);
  return REAL(write)(descriptor, bytes, count);
}

int fsync(int descriptor) {
  if (!in_bucket(descriptor)) return REAL(fsync)(descriptor);
  return S_ISDIR(status_of(descriptor).st_mode) ? fail(ENOSYS) : fchmod(descriptor, 0444);
}

int fallocate(int descriptor, int mode, off_t offset, off_t bytes) {
  if (in_bucket(descriptor)) return fail(EOPNOTSUPP);
  return REAL(fallocate)(descriptor, mode, offset, bytes);
}

int posix_fallocate64(int descriptor, off_t offset, off_t bytes) {
  return in_bucket(descriptor) ? EINVAL : REAL(posix_fallocate64)(descriptor, offset, bytes);
}

int rename(const char* from, const char* to) {
  announce("rename", to);
  return strstr(to, "/bucket") ? fail(ENOSYS) : REAL(rename)(from, to);
}

int link(const char* from, const char* to) {
  return strstr(to, "/bucket") ? fail(EPERM) : REAL(link)(from, to);
}

int unlink(const char* path) {
  announce("unlink", path);
  return REAL(unlink)(path);
}

int flock(int descriptor, int operation) {
  if (in_bucket(descriptor)) return fail(ENOSYS);
  if (is_under("/nfs", descriptor)) {
    if (S_ISDIR(status_of(descriptor).st_mode)) return 0;
    if ((fcntl(descriptor, F_GETFL) & O_ACCMODE) == O_RDONLY) return fail(EBADF);
  }
  return REAL(flock)(descriptor, operation);
}
