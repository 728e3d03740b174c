/* A FUSE file system that shows another folder, and takes its time over each open and each read request.
 *
 *     slow_mount FOLDER MOUNT_POINT LATENCY_US NS_A_BYTE
 *
 * Requests wait side by side, as on a distant server. The kernel caches and reads ahead as for any network mount, and
 * drops a file's pages when it is opened.
 */

#define FUSE_USE_VERSION 312
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

static int root;
static long latency_ns;
static double ns_a_byte;

static const char *inside(const char *path) { return path[1] ? path + 1 : "."; }

static int outcome(long result) { return result < 0 ? -errno : (int)result; }

static void delay(size_t bytes) {
    long ns = latency_ns + (long)(bytes * ns_a_byte);
    nanosleep(&(struct timespec){ns / 1000000000, ns % 1000000000}, NULL);
}

static int on_getattr(const char *path, struct stat *status, struct fuse_file_info *file) {
    return outcome(file ? fstat(file->fh, status) : fstatat(root, inside(path), status, AT_SYMLINK_NOFOLLOW));
}

static int on_readdir(const char *path, void *out, fuse_fill_dir_t fill, off_t offset, struct fuse_file_info *file,
                      enum fuse_readdir_flags flags) {
    DIR *folder = fdopendir(openat(root, inside(path), O_RDONLY | O_DIRECTORY));
    if (!folder) return -errno;
    for (struct dirent *entry; (entry = readdir(folder));) fill(out, entry->d_name, NULL, 0, 0);
    return closedir(folder);
}

static int on_create(const char *path, mode_t mode, struct fuse_file_info *file) {
    int fd = openat(root, inside(path), file->flags & ~O_DIRECT, mode);
    if (fd < 0) return -errno;
    file->fh = fd;
    delay(0);
    return 0;
}

static int on_open(const char *path, struct fuse_file_info *file) { return on_create(path, 0, file); }

static int on_read(const char *path, char *out, size_t size, off_t offset, struct fuse_file_info *file) {
    int got = outcome(pread(file->fh, out, size, offset));
    delay(got > 0 ? got : 0);
    return got;
}

static int on_write(const char *path, const char *data, size_t size, off_t offset, struct fuse_file_info *file) {
    return outcome(pwrite(file->fh, data, size, offset));
}

static int on_release(const char *path, struct fuse_file_info *file) { return outcome(close(file->fh)); }

static int on_mkdir(const char *path, mode_t mode) { return outcome(mkdirat(root, inside(path), mode)); }

static int on_rmdir(const char *path) { return outcome(unlinkat(root, inside(path), AT_REMOVEDIR)); }

static int on_unlink(const char *path) { return outcome(unlinkat(root, inside(path), 0)); }

static int on_statfs(const char *path, struct statvfs *status) { return outcome(fstatvfs(root, status)); }

static const struct fuse_operations operations = {
    .getattr = on_getattr, .readdir = on_readdir, .create = on_create, .open = on_open,
    .read = on_read,       .write = on_write,     .release = on_release, .mkdir = on_mkdir,
    .rmdir = on_rmdir,     .unlink = on_unlink,   .statfs = on_statfs,
};

int main(int count, char **words) {
    if (count != 5 || (root = open(words[1], O_RDONLY | O_DIRECTORY)) < 0) {
        fputs("usage: slow_mount FOLDER MOUNT_POINT LATENCY_US NS_A_BYTE\n", stderr);
        return 2;
    }
    latency_ns = 1000 * atol(words[3]);
    ns_a_byte = atof(words[4]);
    char *arguments[] = {words[0], words[2], "-f", "-o", "max_threads=64,max_idle_threads=64"};
    return fuse_main(5, arguments, &operations, NULL);
}
