// Preloaded, this makes /dev/zero a V4L2 camera with one mode: 256×128 YUYV, all red.
// After WEBCAM_FRAMES frames it is unplugged, and it is back when it is next opened.
#define _GNU_SOURCE
#include <errno.h>
#include <linux/videodev2.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

enum { WIDTH = 256, HEIGHT = 128, BYTES = 2 * WIDTH * HEIGHT, BUFFERS = 32 };
static unsigned given, queued;

static int is_camera(int file) {
    struct stat status;
    return file >= 0 && !fstat(file, &status) && S_ISCHR(status.st_mode) && status.st_rdev == makedev(1, 5);
}

static int fail(int code) {
    errno = code;
    return -1;
}

void *mmap64(void *at, size_t size, int protection, int flags, int file, off64_t offset) {
    if (!is_camera(file)) return (void *)syscall(SYS_mmap, at, size, protection, flags, file, offset);
    unsigned char *memory = mmap64(at, size, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (size_t place = 0; place < size; place++) memory[place] = (unsigned char[]){81, 90, 81, 240}[place % 4];
    return memory;
}

int ioctl(int file, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    void *data = va_arg(rest, void *);
    va_end(rest);
    if (!is_camera(file)) return syscall(SYS_ioctl, file, request, data);
    struct v4l2_buffer *buffer = data;
    switch ((unsigned)request) {
    case VIDIOC_QUERYCAP:
        given = queued = 0;
        ((struct v4l2_capability *)data)->capabilities = V4L2_CAP_VIDEO_CAPTURE | V4L2_CAP_STREAMING;
        return 0;
    case VIDIOC_G_FMT:
    case VIDIOC_S_FMT:
        ((struct v4l2_format *)data)->fmt.pix = (struct v4l2_pix_format){WIDTH, HEIGHT, V4L2_PIX_FMT_YUYV};
        return 0;
    case VIDIOC_G_PARM:
        ((struct v4l2_streamparm *)data)->parm.capture.timeperframe = (struct v4l2_fract){1, 50};
        return 0;
    case VIDIOC_REQBUFS:
        ((struct v4l2_requestbuffers *)data)->count = BUFFERS;
        return 0;
    case VIDIOC_QUERYBUF:
        buffer->length = BYTES;
        return 0;
    case VIDIOC_QBUF:
        queued |= 1u << buffer->index;
        return 0;
    case VIDIOC_DQBUF:
        usleep(20000);
        if (!queued || given++ >= (unsigned)atoi(getenv("WEBCAM_FRAMES"))) return fail(ENODEV);
        *buffer = (struct v4l2_buffer){.index = __builtin_ctz(queued), .bytesused = BYTES};
        buffer->timestamp = (struct timeval){given / 50, given % 50 * 20000};
        queued &= queued - 1;
        return 0;
    case VIDIOC_G_INPUT:
    case VIDIOC_S_INPUT:
    case VIDIOC_ENUMINPUT:
    case VIDIOC_STREAMON:
    case VIDIOC_STREAMOFF:
        return 0;
    }
    return fail(EINVAL);
}
