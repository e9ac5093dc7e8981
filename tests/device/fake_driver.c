/* An OpenCL driver with one GPU, and one fault chosen with -DFAULT=... */
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { ABORT_LISTING, HANG_LISTING, ABORT_BUILD, HANG_BUILD, REFUSE_BUILD, WRONG_ANSWER, JEALOUS };

static void *table[128];
static struct { void **dispatch; } object = {table};

static int answer(const void *value, size_t length, void *out, size_t *out_length) {
    if (out) memcpy(out, value, length);
    if (out_length) *out_length = length;
    return 0;
}

static int platform_info(void *platform, unsigned question, size_t room, void *out, size_t *length) {
    const char *text = question == 0x0904 ? "cl_khr_icd" : "Faulty";
    return answer(text, strlen(text) + 1, out, length);
}

static int device_info(void *device, unsigned question, size_t room, void *out, size_t *length) {
    uint64_t gpu = 4;
    if (question == 0x1000) return answer(&gpu, sizeof gpu, out, length);
    if (question == 0x102B) return answer("Faulty GPU", 11, out, length);
    return -30;
}

static int list_devices(void *platform, uint64_t type, unsigned room, void **out, unsigned *count) {
    if (out) *out = &object;
    if (count) *count = 1;
    return 0;
}

static int build(void) {
    if (FAULT == ABORT_BUILD) abort();
    while (FAULT == HANG_BUILD) pause();
    return FAULT == REFUSE_BUILD ? -11 : 0;
}

static int build_log(void *program, void *device, unsigned question, size_t room, void *out, size_t *length) {
    return answer("unknown target", 15, out, length);
}

static void *create(void) { return &object; }
static int succeed(void) { return 0; }

static int list_platforms(unsigned room, void **out, unsigned *count) {
    if (FAULT == ABORT_LISTING) abort();
    while (FAULT == HANG_LISTING) pause();
    if (FAULT == JEALOUS && count) {
        if (getenv("JEALOUS_DRIVER_LOADED")) abort();
        setenv("JEALOUS_DRIVER_LOADED", "1", 1);
    }
    table[1] = platform_info, table[2] = list_devices, table[3] = device_info;
    table[4] = table[9] = table[14] = table[26] = table[34] = create;
    table[30] = build, table[33] = build_log;
    table[29] = table[37] = table[38] = table[48] = table[59] = succeed;
    return list_devices(0, 0, room, out, count);
}

#ifndef FORWARD_TO
void *clGetExtensionFunctionAddress(const char *name) {
    return strcmp(name, "clIcdGetPlatformIDsKHR") ? (void *)platform_info : (void *)list_platforms;
}
#else
/* A sound library that offers another driver's platform under its own file name, as a loader does. */
int clGetPlatformIDs(unsigned room, void **out, unsigned *count) {
    void *(*lookup)(const char *) = dlsym(dlopen(FORWARD_TO, RTLD_NOW), "clGetExtensionFunctionAddress");
    int (*list)(unsigned, void **, unsigned *) = lookup("clIcdGetPlatformIDsKHR");
    return list(room, out, count);
}
#endif
